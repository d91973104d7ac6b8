//! What breaks service proxies in production: neighbours on the node, clashing ports, full tables,
//! odd packets and odd devices. kube-proxy is put through whatever applies to it.

mod clashes;
mod devices;
mod guards;
mod neighbours;
mod packets;
mod paths;
mod stream;
mod tunnel;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb};

fn main() -> ExitCode {
    let kube_proxy = Proxy::Nftables.with_flags(&["--nodeport-addresses=0.0.0.0/0,::/0"]);
    let configs = [
        Config::new(Cni::Routed, Proxy::Ours(SocketLb::All)),
        Config::new(Cni::Vxlan, Proxy::Ours(SocketLb::Off)),
        Config::new(Cni::Routed, kube_proxy.clone()).extra(),
        Config::new(Cni::Vxlan, kube_proxy).extra(),
        Config::new(Cni::Bridge, Proxy::Conntrack).extra(),
        Config::new(Cni::BridgeNoNetfilter, Proxy::Ours(SocketLb::All)).extra(),
    ];
    let scenarios = [
        paths::scenarios(),
        clashes::scenarios(),
        packets::scenarios(),
        neighbours::scenarios(),
        devices::scenarios(),
        guards::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
