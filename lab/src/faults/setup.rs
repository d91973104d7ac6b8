//! How hard a fault is run, and beside whom.

use std::time::Duration;

use crate::Proxy;

pub struct Setup {
    /// The modes of kube-proxy that suffer the fault too, where it applies to them.
    pub peers: Vec<Proxy>,
    /// The time between a client's new connections, over each of TCP and UDP.
    pub pace: Duration,
    /// The heavy loads keep their rates, and have this percentage of their length and flows.
    /// `restarts` has this percentage of its 50 kills, and at least ten.
    pub scale_percent: usize,
}

/// Whether `EBPF_PROXY_LAB_FULL=1` asks tests for the cases that the default run leaves out.
pub fn is_full_run() -> bool {
    std::env::var_os("EBPF_PROXY_LAB_FULL").is_some_and(|value| value == "1")
}
