//! Steering connections away from backends that fail, and towards new ones: retries, ejection,
//! slow start and splits. It needs no API server, so it runs in a guest too.

mod ejection;
mod harm;
mod retries;
mod shares;
mod shown;
mod support;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, SocketLb, Source};

use crate::support::NO_EJECTION;

fn main() -> ExitCode {
    let config = |cni, proxy: Proxy, flags| Config {
        source: Source::Manifests,
        zones: vec!["zone-a".into(), "zone-b".into()],
        ..Config::new(cni, proxy.with_flags(flags))
    };
    let [socket, tc, conntrack] = Proxy::PATHS;
    // An ejection would hide the retries that follow it.
    let configs = [
        config(Cni::Routed, socket, &[NO_EJECTION][..]),
        config(Cni::Bridge, socket, &[]),
        config(Cni::Routed, tc, &[]).extra(),
        config(
            Cni::BridgeNoNetfilter,
            Proxy::Ours(SocketLb::Off),
            &[NO_EJECTION],
        ),
        config(Cni::Bridge, conntrack, &[NO_EJECTION]),
        config(Cni::Vxlan, conntrack, &[]).extra(),
        config(Cni::Vxlan, socket, &[NO_EJECTION, "--tc-lb=off"]).extra(),
        config(Cni::Vxlan, tc, &[NO_EJECTION]).extra(),
        config(Cni::Routed, conntrack, &[NO_EJECTION]).extra(),
    ];
    let scenarios = [
        retries::scenarios(),
        harm::scenarios(),
        ejection::scenarios(),
        shares::scenarios(),
        shown::scenarios(),
    ];
    lab::suite::run(&configs, &scenarios.concat())
}
