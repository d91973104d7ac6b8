//! The ways from the release and back to it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map, MapData};
use lab::{Cni, Launch, Node, Proxy, Source, eventually};

use crate::node_under_test::{Kept, NodeUnderTest};
use crate::plan::Plan;

/// How long both builds serve during a rollback. Every open flow sends several times.
const SIDE_BY_SIDE: Duration = Duration::from_millis(1500);
const MOST_KILLS: usize = 40;
/// How long the node is left as each kill found it.
const BETWEEN_LIVES: Duration = Duration::from_millis(200);

pub fn upgrade(plan: &Plan) -> Result<()> {
    upgrade_by(plan, plan.release(), |node| {
        node.start_proxy(plan.proxy)?;
        node.wait_until_ready()
    })
}

/// Each life ends as soon as it has made progress, so the next finds the work further on.
pub fn killed_upgrade(plan: &Plan) -> Result<()> {
    // On a slow machine, the kills take longer than a quiet UDP flow's usual 30 s. Each build
    // judges a flow by its own timeout.
    const UDP_TIMEOUT: &str = "--conntrack-udp-timeout=5m";
    let mut release = plan.release();
    release.flags.push(UDP_TIMEOUT.into());
    upgrade_by(plan, release, |node| {
        let mut seen = BTreeSet::from([Progress::of(node)?]);
        for _ in 0..MOST_KILLS {
            node.start_proxy(plan.proxy.with_flags(&[UDP_TIMEOUT]))?;
            if !makes_progress(node, &mut seen)? {
                break;
            }
            node.kill_proxy();
            thread::sleep(BETWEEN_LIVES);
        }
        let on_layout_1 = seen.iter().filter(|progress| progress.layout == 1);
        ensure!(on_layout_1.count() > 1, "no kill came during the upgrade");
        node.restart_proxy()?;
        node.wait_until_ready()
    })
}

/// How far an upgrade has got, as far as the pins show it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Progress {
    layout: u32,
    pins: BTreeSet<PathBuf>,
    is_moving_flows: bool,
}

impl Progress {
    fn of(node: &Node) -> Result<Self> {
        /// The index in `signals` of the lease that holds TCP during a handover.
        const HOLD_ALL: u32 = 3;
        Ok(Self {
            layout: layout(node)?,
            pins: pins(node.pin_dir()),
            is_moving_flows: word(node, "signals", HOLD_ALL)? != 0,
        })
    }
}

/// Waits until the upgrade is where it never was before, or else the agent is ready.
fn makes_progress(node: &Node, seen: &mut BTreeSet<Progress>) -> Result<bool> {
    const BETWEEN_HEALTH_CHECKS: Duration = Duration::from_millis(200);
    for _ in 0..300 {
        let start = Instant::now();
        while start.elapsed() < BETWEEN_HEALTH_CHECKS {
            if seen.insert(Progress::of(node)?) {
                return Ok(true);
            }
            thread::sleep(Duration::from_millis(1));
        }
        node.running_proxy()?;
        let health = node.http_get(([127, 0, 0, 1], 10256).into(), "/readyz");
        if health.is_ok_and(|(status, _)| status == 200) {
            return Ok(false);
        }
    }
    bail!("the agent neither makes progress nor gets ready")
}

fn upgrade_by(
    plan: &Plan,
    release: Launch,
    start_new: impl FnOnce(&Node) -> Result<()>,
) -> Result<()> {
    let test = NodeUnderTest::start(plan, Source::Manifests, release)?;
    let node = test.node();
    ensure!(layout(node)? == 1, "the release does not have pin layout 1");
    ensure!(test.has_layout_1_pins(), "the release has no flow table");
    let sticky = test.choices(&test.sticky)?;
    let hashed = [&test.hashed, &test.hashed_large];
    let hashed_before = [test.choices(hashed[0])?, test.choices(hashed[1])?];
    let old_programs = attached_programs(node)?;

    test.unnoticed(Kept::Flows, || {
        node.stop_proxy()?;
        start_new(node)?;
        test.cluster.settle()
    })?;

    ensure!(layout(node)? == 2, "the pins do not have layout 2");
    ensure!(
        !test.has_layout_1_pins(),
        "the release's flow table is left"
    );
    let left = &attached_programs(node)? & &old_programs;
    ensure!(left.is_empty(), "the release's programs {left:?} are left");
    (test.choices(&test.sticky)?.are_those_of(&sticky)).context("affinity was lost")?;
    for (service, before) in hashed.into_iter().zip(&hashed_before) {
        (test.choices(service)?.are_those_of(before)).context("the hash changed")?;
        // A node that writes the set afresh must agree with one that still runs the release.
        test.follows_a_change(service)?;
        (test.choices(service)?.are_those_of(before))
            .context("a rewritten set hashes otherwise")?;
    }
    Ok(())
}

/// The node goes from the release to kube-proxy, with only this build's `cleanup` at hand.
pub fn cleanup(plan: &Plan) -> Result<()> {
    let test = NodeUnderTest::start(plan, Source::Kubernetes, plan.release())?;
    let node = test.node();
    // kube-proxy takes the node's own UDP flows as it starts, and chooses their backends anew.
    test.unnoticed(Kept::Connections, || {
        node.stop_proxy()?;
        node.start_proxy(Proxy::Nftables)?;
        // The release's programs hide kube-proxy's rules from a probe.
        for family in ["IPv4", "IPv6"] {
            let synced = format!(
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds{{ip_family=\"{family}\"}}"
            );
            eventually(|| {
                ensure!(node.metric(&synced)? > 0.0, "kube-proxy has no rules");
                Ok(())
            })?;
        }
        clean_up(node)
    })?;
    let hooks = node.attachments()?;
    ensure!(hooks.is_empty(), "programs are left: {hooks:?}");
    test.follows_a_change(&test.hashed)
}

pub fn rollback(plan: &Plan) -> Result<()> {
    let test = NodeUnderTest::start(plan, Source::Manifests, plan.proxy.into())?;
    let node = test.node();
    if plan.cni != Cni::Vxlan {
        // Once a node has no NAT chain, the kernel stops translating what conntrack holds. Real
        // pod networks have one, to masquerade what leaves the cluster.
        node.nft(
            "table inet cni {
                chain out { type nat hook postrouting priority srcnat; oifname wan masquerade; }
            }",
        )?;
    }
    let hashed = test.choices(&test.hashed)?;
    let mut new_programs = attached_programs(node)?;

    test.unnoticed(Kept::Connections, || {
        node.stop_proxy()?;
        node.start_proxy(plan.proxy.with_flags(&["--tc-lb=off", "--max-flows=4096"]))?;
        node.wait_until_ready()?;
        new_programs.extend(attached_programs(node)?);
        node.stop_proxy()?;
        node.start_proxy(plan.release().with_spare_pin_dir(node.pin_dir()))?;
        node.wait_until_ready()?;
        thread::sleep(SIDE_BY_SIDE);
        clean_up(node)
    })?;

    let left = &attached_programs(node)? & &new_programs;
    ensure!(left.is_empty(), "this build's programs {left:?} are left");
    test.follows_a_change(&test.hashed)?;
    (test.choices(&test.hashed)?.are_those_of(&hashed)).context("the hash changed")
}

fn clean_up(node: &Node) -> Result<()> {
    node.run(node.cli()?.arg("cleanup"))?;
    let (pins, tables) = (pins(node.pin_dir()), node.nft("list tables")?);
    ensure!(pins.is_empty(), "cleanup left {pins:?}");
    ensure!(!tables.contains("ebpf-proxy"), "cleanup left {tables}");
    Ok(())
}

fn layout(node: &Node) -> Result<u32> {
    word(node, "layout", 0)
}

fn word(node: &Node, array: &str, index: u32) -> Result<u32> {
    let map = Map::Array(MapData::from_pin(node.pin(array))?);
    Ok(Array::try_from(map)?.get(&index, 0)?)
}

fn attached_programs(node: &Node) -> Result<BTreeSet<u32>> {
    Ok(node.attachments()?.into_values().flatten().collect())
}

/// Every pin under `folder`, however deep. One that vanishes meanwhile is left out.
fn pins(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let below = |path: PathBuf| {
        if path.is_dir() {
            pins(&path)
        } else {
            [path].into()
        }
    };
    entries.flat_map(|entry| below(entry.path())).collect()
}
