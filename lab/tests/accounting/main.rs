//! What an operator can see of each Service: its series, `top`, diagnoses, Events and the report.

mod counts;
mod diagnoses;
mod events;
mod support;
mod views;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, Source};

fn main() -> ExitCode {
    let config = |cni, proxy: Proxy| Config {
        source: Source::Manifests,
        ..Config::new(cni, proxy)
    };
    let [socket, tc, conntrack] = Proxy::PATHS;
    let configs = [
        config(Cni::Routed, socket),
        config(Cni::Bridge, tc),
        config(Cni::Vxlan, conntrack),
        Config::default(),
    ];
    let scenarios = [
        counts::scenarios(),
        diagnoses::scenarios(),
        views::scenarios(),
        events::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
