//! The fast path, direct server return and XDP. Those named `manifests/` run in a guest too.

mod dsr;
mod fast;
mod support;
mod xdp;

use std::process::ExitCode;

use lab::{Cni, Config, Proxy, Source};

use crate::support::FAST_PATH;

fn main() -> ExitCode {
    let config = |cni, proxy: Proxy| Config {
        source: Source::Manifests,
        ..Config::new(cni, proxy.with_flags(&[FAST_PATH]))
    };
    let [socket, tc, conntrack] = Proxy::PATHS;
    let configs = [
        config(Cni::Routed, socket),
        config(Cni::Vxlan, conntrack),
        config(Cni::Bridge, tc).extra(),
        Config::new(Cni::Routed, socket),
        config(Cni::Vxlan, socket).extra(),
        config(Cni::Routed, conntrack).extra(),
    ];
    let scenarios = [fast::scenarios(), dsr::scenarios(), xdp::scenarios()];
    lab::suite::run(&configs, &scenarios.concat())
}
