//! Proving the datapath with real connections, through a Service that exists
//! for a moment and only on loopback.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, Socket, Type};

use super::kernel::{Fit, Kernel};
use crate::config::{Config, SocketLb};
use crate::datapath::writer::ServiceRows;
use crate::model::{Family, Name, ServiceKey};
use crate::plan::{
    Backend, Frontend, FrontendKind, Policy, PortPlan, Protocol, Scheduler, ServicePlan,
};

const FRONTEND: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 235, 159, 1)), 1);
const LOCALHOST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// Loopback connects at once, or not at all.
const PATIENCE: Duration = Duration::from_millis(100);

pub fn prove(kernel: &mut Kernel, config: &Config) -> Result<()> {
    if let Some(error) = &kernel.cgroup_error {
        bail!("the socket hooks have no cgroup: {error}");
    }
    let listener = TcpListener::bind(LOCALHOST).context("can't listen on loopback")?;
    listener.set_nonblocking(true)?;
    // No object can have this name.
    let key = ServiceKey::new("ebpf-proxy", "(readiness probe)");
    let rows = ServiceRows::new(&key, &plan(listener.local_addr()?), None);
    ensure!(
        kernel.wait_for_fit(&rows) == Fit::Now,
        "the tables have no capacity for the probe's Service"
    );

    let takes_socket_path = config.socket_lb != SocketLb::Off && !config.masquerade_all;
    let proof = kernel.writer.write(&key, &rows).map_err(Into::into).and_then(|()| {
        connect(&listener, true).context("a connection did not get through the conntrack path")?;
        let took_conntrack = takes_socket_path && connect(&listener, false).context("a connection did not get through the socket path")?;
        ensure!(!took_conntrack, "the socket hooks don't see this process: check that --cgroup-root is the node's root cgroup");
        Ok(())
    });
    kernel.writer.remove(&key)?;
    proof
}

/// Returns whether conntrack translated the connection. A bound socket never takes the
/// socket path.
fn connect(listener: &TcpListener, is_bound: bool) -> Result<bool> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // A reset at the end leaves the least behind.
    socket.set_linger(Some(Duration::ZERO))?;
    if is_bound {
        socket.bind(&LOCALHOST.into())?;
    }
    socket.connect_timeout(&FRONTEND.into(), PATIENCE)?;
    let deadline = std::time::Instant::now() + PATIENCE;
    let (accepted, _) = loop {
        match listener.accept() {
            Err(error)
                if error.kind() == std::io::ErrorKind::WouldBlock
                    && std::time::Instant::now() < deadline =>
            {
                std::thread::yield_now()
            }
            other => break other?,
        }
    };
    let original = Socket::from(accepted).original_dst_v4().ok();
    Ok(original.and_then(|address| address.as_socket()) == Some(FRONTEND))
}

fn plan(backend: SocketAddr) -> ServicePlan {
    let port = PortPlan {
        name: Name::new(""),
        protocol: Protocol::Tcp,
        family: Family::V4,
        frontends: vec![Frontend {
            kind: FrontendKind::ClusterIp,
            address: FRONTEND,
            policy: Policy::Cluster,
            source_ranges: None,
            is_direct_return: false,
        }],
        backends: vec![Backend {
            address: backend,
            node: None,
            local: true,
            in_cluster_set: true,
            in_local_set: true,
            serving: true,
        }],
        has_endpoints: true,
        affinity_seconds: None,
        scheduler: Scheduler::Random,
        conntrack_only: false,
        care: Default::default(),
        split: Vec::new(),
    };
    ServicePlan {
        ports: vec![port],
        ..ServicePlan::default()
    }
}
