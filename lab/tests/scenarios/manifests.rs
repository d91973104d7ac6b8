//! Agents that read `--manifests` in place of a cluster.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Config, Family, Kind, Node, Proxy, Source, Spec};
use lab::{PATIENCE, SILENCE, eventually, program, scenario, tcp, within};
use serde_json::Value;

use crate::edits::inherit_addresses;
use crate::ways::every_way_in;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_file_is_added_edited_and_removed)
            .when(reads_manifests)
            .alone(),
        scenario!(a_bad_file_is_named_and_the_last_good_state_serves)
            .when(reads_manifests)
            .alone(),
        scenario!(an_heir_that_arrives_early_leaves_the_maps_as_a_fresh_start_would)
            .when(reads_manifests)
            .alone(),
        scenario!(a_node_with_ipv6_turned_off).when(reads_manifests),
    ]
}

fn reads_manifests(config: &Config) -> bool {
    config.source == Source::Manifests
}

/// Saves the Service and its slices as one YAML file of several documents.
fn save(file: &Path, service: &Spec) -> Result<()> {
    let documents: Vec<_> = service
        .objects()
        .iter()
        .map(|object| format!("---\n{object:#}\n"))
        .collect();
    Ok(fs::write(file, documents.concat())?)
}

fn a_file_is_added_edited_and_removed(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let (file, mut web) = (c.manifests()?.join("web.yaml"), c.spec("web"));
    let clients = every_way_in(c, &web)?;

    save(&file, web.backends([&a]))?;
    c.settle()?;
    clients.reach([&a])?;

    save(&file, web.backends([&b]))?;
    c.settle()?;
    clients.reach([&b])?;

    // The agent gives an editor a moment to put the file back.
    fs::remove_file(&file)?;
    within(PATIENCE, || clients.reach_nothing())
}

fn a_bad_file_is_named_and_the_last_good_state_serves(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let (file, mut web) = (c.manifests()?.join("fragile.yaml"), c.spec("web"));
    let clients = every_way_in(c, &web)?;
    save(&file, web.backends([&a]))?;
    c.settle()?;

    // Renamed into place, since an empty file, caught half written, would be a good one.
    let (draft, logged) = (c.scratch_dir()?.join("draft"), c.node(0).proxy_log().len());
    fs::write(
        &draft,
        "apiVersion: v1\nkind: Service\nmetadata: {name: [web\n",
    )?;
    fs::rename(draft, &file)?;
    eventually(|| {
        let log = c.node(0).proxy_log();
        let names_the_place = |line: &str| line.contains("fragile.yaml") && line.contains("line");
        ensure!(
            log[logged..].lines().any(names_the_place),
            "the log names no file and line"
        );
        Ok(())
    })?;
    clients.reach([&a])?;

    save(&file, web.backends([&b]))?;
    c.settle()?;
    clients.reach([&b])
}

/// An API server never lets two Services share an address, but a relist can make it look so.
fn an_heir_that_arrives_early_leaves_the_maps_as_a_fresh_start_would(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let mut old = c.service("old", |s| {
        s.kind(Kind::LoadBalancer)
            .ports([tcp(81), tcp(82)])
            .backends([&a])
    })?;
    old.change(|s| s.ports([tcp(80), tcp(81)]))?;
    let clients = every_way_in(c, &old)?;
    clients.reach([&a])?;

    let _heir = c.service("heir", |s| {
        s.with(|s| inherit_addresses(s, &old)).backends([&b])
    })?;
    old.delete()?;
    clients.reach([&b])?;

    let after_edits = map_sizes(c.node(0))?;
    c.node(0).stop_proxy()?;
    fs::remove_dir_all(c.node(0).pin_dir())?;
    c.node(0).restart_proxy()?;
    // Until then the old rules answer from the old maps, which this agent knows nothing of.
    c.node(0).wait_until_ready()?;
    c.settle()?;
    let fresh = map_sizes(c.node(0))?;
    ensure!(
        after_edits == fresh,
        "the maps held {after_edits:?} entries, and {fresh:?} afresh"
    );
    Ok(())
}

fn map_sizes(node: &Node) -> Result<[usize; 2]> {
    let size = |map| {
        let dump = ["--json", "map", "dump", "pinned"];
        let dump = node.run(program("bpftool")?.args(dump).arg(node.pin_dir().join(map)))?;
        let entries: Value = serde_json::from_str(&dump)?;
        entries
            .as_array()
            .map(Vec::len)
            .context("bpftool printed no list")
    };
    Ok([size("services")?, size("backends")?])
}

/// It needs a cluster of its own, and without an API server that costs little.
fn a_node_with_ipv6_turned_off(c: &Cluster) -> Result<()> {
    let launch = c.config().launch.clone();
    let zones = vec!["zone-a".into()];
    let c = Cluster::start(Config {
        zones,
        launch: Proxy::None.into(),
        ..c.config().clone()
    })?;
    let (client, a) = (c.node(0).pod("client")?, c.node(0).backend("a")?);
    c.node(0).sysctl(&[("ipv6/conf/all/disable_ipv6", "1")])?;
    c.node(0).start_proxy(launch)?;

    let web = c.service_nowait("web", |s| s.families(&[Family::V4]).backends([&a]))?;
    let targets = web.cluster_ip(80) + web.cluster_ip(80).v4_mapped();
    for client in [&client, c.node(0)] {
        eventually(|| client.probe(targets.udp()[0], SILENCE)?.answer())
            .with_context(|| c.log_tails())?;
        eventually(|| client.reaches(&targets, [&a]))?;
    }
    Ok(())
}
