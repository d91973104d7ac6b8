//! Each kind of traffic once, with no control plane: light enough for an emulated guest.

use std::process::ExitCode;

use anyhow::Result;
use lab::{Cluster, Cni, Config, Kind, Proxy, SocketLb, Source, scenario};

fn main() -> ExitCode {
    let mut configs = Vec::new();
    for cni in Cni::ALL {
        configs.extend([SocketLb::All, SocketLb::Off].map(|mode| Config {
            source: Source::Manifests,
            zones: vec!["zone-a".to_owned(); 2],
            ..Config::new(cni, Proxy::Ours(mode))
        }));
    }
    let scenarios = [scenario!(every_path_carries_traffic).when(|_| true).alone()];
    lab::suite::run(&configs, &scenarios)
}

fn every_path_carries_traffic(c: &Cluster) -> Result<()> {
    let (pod, outsider) = (c.node(0).pod("client")?, c.outsider("outsider")?);
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let mut web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a, &b]))?;

    pod.reaches(web.cluster_ip(80), [&a, &b])?.seen_as(&pod)?;
    c.node(0).reaches(web.cluster_ip(80), [&a, &b])?;
    outsider
        .reaches(web.node_port(c.node(0), 80), [&a, &b])?
        .not_seen_as(&outsider)?;

    c.node(0).restart_proxy()?;
    web.change(|s| s.backends([&b]))?;
    pod.reaches(web.cluster_ip(80), [&b])?;

    web.change(|s| s.backends([]))?;
    pod.is_refused(web.cluster_ip(80))
}
