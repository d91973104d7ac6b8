//! The agent beside the real kube-proxy: observing it, and giving the node back to it.

mod leaving;
mod observing;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy};

fn main() -> ExitCode {
    let beside = |cni, kube_proxy| Config {
        zones: vec!["zone-a".into(), "zone-b".into()],
        ..Config::new(cni, kube_proxy)
    };
    let configs = [
        beside(Cni::Routed, Proxy::Iptables),
        beside(Cni::Bridge, Proxy::Nftables).extra(),
    ];
    let scenarios = [observing::scenarios(), leaving::scenarios()];
    lab::suite::run(&configs, &scenarios.concat())
}
