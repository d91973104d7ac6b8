//! Other programs on the node undo the proxy's work.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::testbed::{RECOVERY, Testbed, check_sides, our_tables};
use super::{Finding, Setup};
use crate::{Node, Proxy, in_parallel, program, within};

const REPAIRS: &str = "ebpf_proxy_repairs_total";
/// Rules are removed, added, and put in a chain of someone else's making.
const EDITS: &str = "flush chain ip ebpf-proxy prerouting
    insert rule ip6 ebpf-proxy prerouting accept
    add chain ip ebpf-proxy foreign { type filter hook forward priority 0; }
    add rule ip ebpf-proxy foreign tcp dport 9 drop";

/// Says whether it left something for the running agent to find and count.
type Damage = fn(&Testbed, &Node) -> Result<bool>;

pub fn tampering(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::ours_alone(setup)?;
    testbed.launch(&[], &[])?;
    let web = testbed.web()?;
    let cases: [(&str, Damage); 7] = [
        ("the services map emptied", |testbed, node| {
            edit_entries(testbed, node, "services", delete).map(|()| true)
        }),
        ("every backend overwritten", |testbed, node| {
            edit_entries(testbed, node, "backends", zero).map(|()| true)
        }),
        ("every link detached", |testbed, node| {
            if node.launch().proxy == Proxy::Conntrack {
                return Ok(false);
            }
            detach_links(testbed, node).map(|()| true)
        }),
        ("the services pin removed", |_, node| {
            fs::remove_file(node.pin("services"))?;
            Ok(true)
        }),
        ("the nftables tables deleted", |_, node| {
            edit_tables(
                node,
                "delete table ip ebpf-proxy\ndelete table ip6 ebpf-proxy",
            )
        }),
        ("their rules edited", |_, node| edit_tables(node, EDITS)),
        ("their rules edited while no agent runs", |_, node| {
            node.kill_proxy();
            node.nft(EDITS)?;
            node.restart_proxy()?;
            node.wait_until_ready().map(|()| false)
        }),
    ];
    let mut findings = Vec::new();
    for (case, damage) in cases {
        let before = testbed.each(|_, node| Ok((Kernel::of(node)?, node.metric(REPAIRS)?)))?;
        let results = testbed.under_load(case, &web.cluster_ip(80), || {
            let must_count = testbed.each(|_, node| damage(&testbed, node))?;
            let served = testbed.time(RECOVERY, |side, _| side.gets_answers(&web, None))?;
            let sides = testbed.sides.iter().zip(before).zip(must_count);
            let repaired = in_parallel(sides, |((side, (kernel, repairs)), must_count)| {
                let node = testbed.node(side);
                Ok(within(RECOVERY, || {
                    let now = Kernel::of(node)?;
                    ensure!(now == kernel, "the kernel held {kernel:?}, and now {now:?}");
                    ensure!(
                        !must_count || node.metric(REPAIRS)? > repairs,
                        "no repair was counted"
                    );
                    Ok(())
                }))
            })?;
            Ok(served.into_iter().zip(repaired).collect())
        })?;
        findings.extend(check_sides(results, |finding, (took, repaired)| {
            finding.deadline(
                "serving",
                took.map(|took| took.max(finding.attempts.outage().unwrap_or(Duration::ZERO))),
                1,
            );
            finding.require(repaired);
        }));
    }
    Ok(findings)
}

/// What a repair must bring back.
#[derive(Debug, PartialEq)]
struct Kernel {
    services: Vec<String>,
    backends: Vec<String>,
    /// With the number of programs on each.
    hooks: Vec<(String, usize)>,
    tables: String,
}

impl Kernel {
    fn of(node: &Node) -> Result<Self> {
        let dump = |map| {
            let entries = node.map_entries(map)?;
            let mut entries: Vec<_> = entries
                .iter()
                .map(|entry| bytes(&entry["key"]) + " = " + &bytes(&entry["value"]))
                .collect();
            entries.sort();
            anyhow::Ok(entries)
        };
        Ok(Self {
            services: dump("services")?,
            backends: dump("backends")?,
            hooks: (node.attachments()?.into_iter())
                .map(|(hook, ids)| (hook, ids.len()))
                .collect(),
            tables: our_tables(node)?,
        })
    }
}

fn bytes(array: &Value) -> String {
    let items = array
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    items.collect::<Vec<_>>().join(" ")
}

fn delete(pin: &str, entry: &Value) -> String {
    format!("map delete pinned {pin} key {}\n", bytes(&entry["key"]))
}

fn zero(pin: &str, entry: &Value) -> String {
    let zeros = " 0".repeat(entry["value"].as_array().map_or(0, Vec::len));
    format!(
        "map update pinned {pin} key {} value{zeros}\n",
        bytes(&entry["key"])
    )
}

fn edit_entries(
    testbed: &Testbed,
    node: &Node,
    map: &str,
    edit: fn(&str, &Value) -> String,
) -> Result<()> {
    let entries = node.map_entries(map)?;
    run_batch(
        testbed,
        node,
        entries
            .iter()
            .map(|entry| edit(&node.pin(map), entry))
            .collect(),
    )
}

/// Says whether the kernel allowed it. From Linux 6.9, only the running agent may edit its tables.
fn edit_tables(node: &Node, script: &str) -> Result<bool> {
    match node.nft(script) {
        Err(error) if error.to_string().contains("Operation not permitted") => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

fn detach_links(testbed: &Testbed, node: &Node) -> Result<()> {
    let links = files_under(&node.pin_dir().join("links"))?;
    let detach = |link: &PathBuf| format!("link detach pinned {}\n", link.display());
    run_batch(testbed, node, links.iter().map(detach).collect())
}

/// One run of bpftool does all the damage, before the agent can undo any.
fn run_batch(testbed: &Testbed, node: &Node, commands: String) -> Result<()> {
    ensure!(!commands.is_empty(), "there is nothing to damage");
    let file = testbed.cluster.scratch_dir()?.join("batch");
    fs::write(&file, commands)?;
    node.run(program("bpftool")?.args(["batch", "file"]).arg(file))
        .map(drop)
}

fn files_under(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let below = fs::read_dir(path)?.map(|entry| files_under(&entry?.path()));
    Ok(below.collect::<Result<Vec<_>>>()?.concat())
}
