//! Sealed Kubernetes clusters made of network namespaces, for tests, the demo and the benchmark.
//!
//! A [`Cluster`] has [`Node`]s that run this proxy or the real kube-proxy, beside a real etcd and
//! kube-apiserver. Nodes, pods and outside clients are all [`Host`]s: places where a closure can
//! open ordinary sockets, or a program can run.
//!
//! ```no_run
//! use lab::{Cluster, Config};
//!
//! fn main() -> anyhow::Result<()> {
//!     lab::seal();
//!     let cluster = Cluster::start(Config::default())?;
//!     let client = cluster.node(0).pod("client")?;
//!     let a = cluster.node(0).backend("a")?;
//!     let b = cluster.node(1).backend("b")?;
//!
//!     let mut web = cluster.service("web", |s| s.backends([&a, &b]))?;
//!     client.reaches(web.cluster_ip(80), [&a, &b])?.seen_as(&client)?;
//!
//!     web.change(|s| s.backends([]))?;
//!     client.is_refused(web.cluster_ip(80))
//! }
//! ```

pub mod addresses;
mod ailments;
mod backend;
mod cgroup;
mod cluster;
mod cni;
mod config;
mod control_plane;
mod endpoint;
mod expect;
pub mod faults;
mod filler;
pub mod fixtures;
mod host;
mod inspect;
mod node;
mod objects;
mod observer;
mod probe;
mod process;
mod proxy;
mod publisher;
mod seal;
mod service;
mod site;
mod spec;
mod store;
pub mod suite;
mod sync_marker;
pub mod sys;
pub mod table;
mod target;
mod wait;

pub use addresses::{Family, Ips};
pub use backend::{BACKEND_PORT, Backend, await_backends};
pub use cluster::Cluster;
pub use cni::Cni;
pub use config::{Config, Source};
pub use control_plane::ControlPlane;
pub use endpoint::Endpoint;
pub use expect::Answers;
pub use host::Host;
pub use inspect::Usage;
pub use node::Node;
pub use observer::Observer;
pub use probe::{Answer, Connection, Outcome};
pub use process::{Process, program};
pub use proxy::{Launch, Proxy, SocketLb};
pub use seal::{preflight, seal};
pub use service::Service;
pub use spec::{Kind, Policy, Port, Spec, sctp, tcp, udp};
pub use target::{Protocol, Target, Targets};
pub use wait::{PATIENCE, SILENCE, eventually, in_parallel, meanwhile, within};

/// Locks a mutex even if a failed scenario poisoned it: the others still have to run.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
