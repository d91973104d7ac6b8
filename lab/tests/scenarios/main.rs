//! Every scenario, on every shape of pod network, under this proxy and under the real kube-proxy.

mod affinity;
mod balancer;
mod clients;
mod clusterip;
mod distribution;
mod edits;
mod endpoints;
mod external_policy;
mod internal_policy;
mod manifests;
mod nodeport;
mod programs;
mod restarts;
mod tcp;
mod udp;
mod ways;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb, Source};

fn main() -> ExitCode {
    let [all, tc, conntrack] = Proxy::PATHS;
    // The usual run has each path and each common pod network once.
    let usual = [
        (Cni::Routed, all),
        (Cni::Bridge, tc),
        (Cni::Vxlan, conntrack),
    ];
    let mut configs = Vec::new();
    for cni in Cni::ALL {
        // Like kube-proxy, conntrack alone can't serve a bridge without br_netfilter.
        let can_serve = |proxy: &Proxy| (cni, *proxy) != (Cni::BridgeNoNetfilter, conntrack);
        configs.extend(
            Proxy::PATHS
                .into_iter()
                .filter(can_serve)
                .map(|proxy| Config {
                    is_extra: !usual.contains(&(cni, proxy)),
                    ..Config::new(cni, proxy)
                }),
        );
    }
    configs.push(Config {
        source: Source::Manifests,
        ..Config::new(Cni::Routed, Proxy::Ours(SocketLb::Host))
    });
    configs.push(Config::new(Cni::Routed, Proxy::Nftables).extra());
    configs.push(Config::new(Cni::Vxlan, Proxy::Iptables).extra());

    // The topics with the longest stories come first, so that the short ones fill in around them.
    let scenarios = [
        balancer::scenarios(),
        udp::scenarios(),
        external_policy::scenarios(),
        programs::scenarios(),
        edits::scenarios(),
        endpoints::scenarios(),
        affinity::scenarios(),
        clusterip::scenarios(),
        nodeport::scenarios(),
        distribution::scenarios(),
        internal_policy::scenarios(),
        tcp::scenarios(),
        clients::scenarios(),
        manifests::scenarios(),
        restarts::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
