//! The tc path: a pod's own TCP and UDP to a ClusterIP, where only the destination changes.
//!
//! Both programs run on the node's end of the pod's device. A packet that they leave
//! alone goes on to the conntrack path.

mod egress;
mod fragments;
pub mod frame;
mod icmp;
mod ingress;
mod open;
mod prefilter;
mod rewrite;

pub use self::egress::to_pod;
pub use self::ingress::from_pod;
pub use self::prefilter::read;
