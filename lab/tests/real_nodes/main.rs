//! Nodes as clouds, CNIs and operators set them up: routes, firewalls, marks and unusual pods.
//! kube-proxy passes the same tests, so they ask for nothing that a migration would not expect.

mod entries;
mod firewalls;
mod forward_policy;
mod localhost;
mod marks;
mod pods;
mod reloads;
mod routes;
mod seams;
mod tc_filters;
mod tools;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb};

fn main() -> ExitCode {
    let launches = [
        Proxy::Iptables.into(),
        Proxy::Nftables.with_flags(&["--nodeport-addresses=0.0.0.0/0,::/0"]),
        Proxy::Ours(SocketLb::All).into(),
        Proxy::Conntrack.into(),
    ];
    let configs = launches.map(|launch: lab::Launch| Config {
        zones: vec!["zone-a".into(), "zone-b".into()],
        is_extra: launch.proxy != Proxy::Ours(SocketLb::All),
        ..Config::new(Cni::Routed, launch)
    });
    let scenarios = [
        routes::scenarios(),
        firewalls::scenarios(),
        forward_policy::scenarios(),
        marks::scenarios(),
        tc_filters::scenarios(),
        pods::scenarios(),
        entries::scenarios(),
        localhost::scenarios(),
        reloads::scenarios(),
        seams::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
