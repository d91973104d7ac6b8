//! What one fault did to one proxy's clients.

use std::time::Duration;

use anyhow::Result;

use super::load::{Attempts, Failure, Traffic};
use crate::{Proxy, SocketLb};

#[derive(Debug)]
pub struct Finding {
    pub case: String,
    pub proxy: String,
    /// kube-proxy's findings are for comparison, and never fail a run.
    pub is_ours: bool,
    pub attempts: Attempts,
    pub deadlines: Vec<Deadline>,
    /// The promises that were broken, however slow the machine.
    pub broken: Vec<String>,
    pub notes: Vec<String>,
}

/// Something that must happen, and should be quick. Tests ask only that it happens.
#[derive(Debug)]
pub struct Deadline {
    pub what: &'static str,
    /// How long it took, or how long it was waited for in vain.
    pub took: Result<Duration, Duration>,
    pub limit: Duration,
}

impl Deadline {
    pub fn is_met(&self) -> bool {
        self.took.is_ok_and(|took| took <= self.limit)
    }
}

impl Finding {
    pub(super) fn new(case: &str, proxy: Proxy, attempts: Attempts) -> Self {
        Self {
            case: case.into(),
            proxy: label(proxy).into(),
            is_ours: proxy.is_ours(),
            attempts,
            deadlines: Vec::new(),
            broken: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub(super) fn require(&mut self, outcome: Result<()>) {
        self.broken
            .extend(outcome.err().map(|error| format!("{error:#}")));
    }

    pub(super) fn require_no_failure(&mut self) {
        self.forbid(|_| true);
    }

    /// For a fault that has only this kind of traffic.
    pub(super) fn require_none_of(&mut self, traffic: Traffic) {
        self.broken
            .extend(self.attempts.problem_with(traffic, |_| true));
    }

    /// For a Service whose backends keep leaving. A reply that is on its way as its conntrack entry
    /// is removed gets lost, as under kube-proxy. So that path may lose `percent` of its datagrams.
    pub(super) fn require_no_failure_but_replies_in_flight(&mut self, percent: usize) {
        let is_conntrack = self.proxy == label(Proxy::Conntrack);
        self.require_no_failure_but_datagrams(if is_conntrack { percent } else { 0 });
    }

    pub(super) fn require_no_failure_but_datagrams(&mut self, percent: usize) {
        let is_excused = |traffic| {
            let (failed, tried) = (self.attempts.failed(traffic), self.attempts.tried(traffic));
            failed * 100 <= tried * percent
        };
        let excused = [Traffic::NewUdp, Traffic::OpenUdp]
            .into_iter()
            .filter(|traffic| is_excused(*traffic));
        let excused: Vec<_> = excused.collect();
        self.forbid(|failure| !excused.contains(&failure.traffic));
    }

    pub(super) fn forbid(&mut self, is_forbidden: impl Fn(&Failure) -> bool) {
        self.broken
            .extend(self.attempts.problems_among(is_forbidden));
    }

    pub(super) fn deadline(
        &mut self,
        what: &'static str,
        took: Result<Duration, Duration>,
        seconds: u64,
    ) {
        if let Err(waited) = took {
            self.broken.push(format!("not {what} after {waited:.0?}"));
        }
        let limit = Duration::from_secs(seconds);
        self.deadlines.push(Deadline { what, took, limit });
    }
}

pub fn label(proxy: Proxy) -> &'static str {
    match proxy {
        Proxy::Ours(SocketLb::Off) => "ebpf-proxy, tc path",
        Proxy::Conntrack => "ebpf-proxy, conntrack path",
        Proxy::Ours(_) => "ebpf-proxy",
        Proxy::Nftables => "kube-proxy nftables",
        Proxy::Iptables => "kube-proxy iptables",
        Proxy::None => "no proxy",
    }
}
