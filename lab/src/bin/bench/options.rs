//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum, value_parser};
use lab::Cni;

use crate::testbed::Contender;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// connect() among few Services and among many
    Connect,
    /// Request and response, bulk, NodePort connections, and traffic that isn't a Service's
    Traffic,
    /// Request and response between two nodes that have a NetworkPolicy firewall
    TwoNodes,
    /// nginx, Redis, CoreDNS and iperf3 between those two nodes
    Applications,
    /// One outside packet on its way to another node
    Forwarding,
    /// Nanoseconds per packet and verifier instructions
    Programs,
    /// From start to serving
    Start,
    /// From an API write to the first connection at the new backend
    Change,
    /// Memory and idle CPU
    Footprint,
    /// This proxy alone, at a tenth of its largest size and at that size
    Scaling,
    /// One endpoint changing in a small Service and in a large one
    LargeService,
    /// The next Service after a burst of consistently hashed ones
    Hashing,
    /// Changes while the metrics of many used Services are scraped
    Scrape,
}

/// Measures ebpf-proxy beside no proxy and kube-proxy, on nodes side by side.
#[derive(Parser)]
#[command(name = "cargo xtask bench")]
pub struct Options {
    /// What to measure [default: everything]
    parts: Vec<Part>,
    /// A tenth of the Services and fewer rounds: about a minute
    #[arg(long)]
    quick: bool,
    /// kube-proxy's modes to run beside. Among 10,000 Services, each takes minutes to start
    #[arg(long, value_delimiter = ',', default_value = "nftables,iptables")]
    #[arg(value_parser = ["nftables", "iptables", "none"])]
    kube_proxy: Vec<String>,
    /// Services in the large cluster [default: 10000]
    #[arg(long, value_parser = value_parser!(u32).range(500..=60_000))]
    services: Option<u32>,
    /// Services at the top of `scaling` [default: 50000]
    #[arg(long, value_parser = value_parser!(u32).range(1000..=60_000))]
    scale_to: Option<u32>,
    /// Interleaved rounds of each traffic measurement [default: 60]
    #[arg(long, value_parser = value_parser!(u32).range(3..=10_000))]
    rounds: Option<u32>,
    /// The shape of the pod network
    #[arg(long, default_value = "routed", value_parser = ["routed", "bridge"])]
    cni: String,
    /// The folder for JSON, Markdown and charts
    #[arg(long, default_value = "target/bench")]
    pub out: PathBuf,
}

impl Options {
    pub fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }

    pub fn contenders(&self) -> Vec<Contender> {
        let modes = [
            ("nftables", Contender::Nftables),
            ("iptables", Contender::Iptables),
        ];
        let chosen = (modes.into_iter())
            .filter(|(name, _)| self.kube_proxy.iter().any(|mode| mode == name))
            .map(|(_, contender)| contender);
        [
            Contender::NoProxy,
            Contender::NatRule,
            Contender::Ours,
            Contender::NoAccounting,
            Contender::NoRetries,
            Contender::TcPath,
            Contender::ConntrackPath,
            Contender::FastPath,
        ]
        .into_iter()
        .chain(chosen)
        .collect()
    }

    /// Those of `wanted` that take part.
    pub fn among(&self, wanted: &[Contender]) -> Vec<Contender> {
        let takes_part = |one: &Contender| !one.is_kube_proxy() || self.contenders().contains(one);
        wanted.iter().copied().filter(takes_part).collect()
    }

    pub fn cni(&self) -> Cni {
        if self.cni == "bridge" {
            Cni::Bridge
        } else {
            Cni::Routed
        }
    }

    pub fn services(&self) -> usize {
        self.size(self.services, 10_000, 1000)
    }

    pub fn scale_to(&self) -> usize {
        self.size(self.scale_to, 50_000, 5000)
    }

    pub fn rounds(&self) -> usize {
        self.size(self.rounds, 60, 15)
    }

    /// How many times this proxy is started, for the median.
    pub fn starts(&self) -> usize {
        self.size(None, 3, 1)
    }

    /// How many times this proxy is started to time its changes. Each start is followed by an audit.
    pub fn change_batches(&self) -> usize {
        self.size(None, 8, 1)
    }

    /// How many endpoint changes a proxy is timed on in a row.
    pub fn changes(&self) -> usize {
        self.size(None, 40, 30)
    }

    /// How many seconds each application is loaded for, one at a time.
    pub fn loads(&self) -> usize {
        self.size(None, 7, 1)
    }

    pub fn idle_time(&self) -> Duration {
        Duration::from_secs(if self.quick { 2 } else { 10 })
    }

    fn size(&self, chosen: Option<u32>, full: usize, quick: usize) -> usize {
        chosen.map_or(if self.quick { quick } else { full }, |size| size as usize)
    }
}
