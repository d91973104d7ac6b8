//! The operator's commands, run on a node as a person would run them.

mod check;
mod cluster;
mod explain;
mod kernels;
mod lifecycle;
mod listings;
mod manual;
mod paths;
mod release;
mod rules;
mod support;
mod trace;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb, Source};

fn main() -> ExitCode {
    let ours = Proxy::Ours(SocketLb::All);
    let zones = || ["zone-a", "zone-b"].map(String::from).into();
    let configs = [
        Config {
            zones: zones(),
            ..Config::new(Cni::Routed, ours)
        },
        Config {
            zones: zones(),
            source: Source::Manifests,
            ..Config::new(Cni::Bridge, ours)
        },
        Config {
            zones: vec!["zone-a".into()],
            source: Source::Manifests,
            ..Config::new(Cni::Routed, Proxy::None)
        },
    ];
    let scenarios = [
        listings::scenarios(),
        explain::scenarios(),
        paths::scenarios(),
        trace::scenarios(),
        check::scenarios(),
        cluster::scenarios(),
        kernels::scenarios(),
        rules::scenarios(),
        release::scenarios(),
        lifecycle::scenarios(),
        manual::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
