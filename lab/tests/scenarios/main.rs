//! Every scenario, on every shape of pod network, under this proxy and under the real kube-proxy.

mod clusterip;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb};

fn main() -> ExitCode {
    let mut configs = Vec::new();
    for cni in Cni::ALL {
        configs
            .extend([SocketLb::All, SocketLb::Off].map(|mode| Config::new(cni, Proxy::Ours(mode))));
    }
    configs.extend(
        [Cni::Routed, Cni::Bridge, Cni::Vxlan].map(|cni| Config::new(cni, Proxy::Nftables)),
    );
    configs.push(Config::new(Cni::Routed, Proxy::Iptables));

    let scenarios = [clusterip::scenarios()];
    lab::suite::run(&configs, &scenarios.concat())
}
