//! The JSON fields and labels that the first release printed are all still there.

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Kind, PATIENCE, scenario};

use crate::check::check;
use crate::support::json;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(released_fields_are_kept)]
}

/// A command, a place in its output, and the fields there.
const FIELDS: [(&str, &str, &str); 14] = [
    (
        "status",
        "",
        "pin_dir layout_version agent socket_hooks device_hooks ejected_nodes tables connections drops",
    ),
    ("status", "/agent", "running version node awaiting error"),
    (
        "status",
        "/device_hooks",
        "attached attached_by missing error",
    ),
    ("status", "/tables/0", "name entries capacity"),
    (
        "status",
        "/connections",
        "translated shortcut affinity_full",
    ),
    ("status", "/drops", DROP_REASONS),
    (
        "services",
        "/0",
        "service id protocol scheduler affinity_seconds frontends backends",
    ),
    (
        "services",
        "/0/frontends/0",
        "kind address policy has_source_ranges connections",
    ),
    (
        "services",
        "/0/backends/0",
        "address node state connections",
    ),
    (
        "flows",
        "/0",
        "service protocol client frontend backend seen_as state age_seconds idle_seconds",
    ),
    ("explain", "", "frontends notes"),
    (
        "explain",
        "/frontends/0",
        "service protocol kind address policy client outcome verdict masquerade endpoints",
    ),
    (
        "explain",
        "/frontends/0/endpoints/0",
        "address node used reason",
    ),
    ("check", "/0", "check result detail remedy"),
];
const DROP_REASONS: &str = "no_endpoints undefined_port no_local_endpoints source_range \
    unallocated_address missing_backend flow_table_full ports_exhausted no_route too_big \
    rewrite_failed rate_limited port_clash held";
const TABLES: &str = "services backends members ranges affinity devices flows";

fn released_fields_are_kept(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a]))?;
    let outsider = c.outsider("outsider")?;
    let mut open = outsider.connect(web.node_port(node, 80)[0])?;
    open.ask(PATIENCE).answer()?;
    for places in FIELDS.chunk_by(|a, b| a.0 == b.0) {
        let output = match places[0].0 {
            "check" => check(node, "")?.0,
            "status" => json(node, "status")?,
            command => json(node, &format!("{command} {}", web.name))?,
        };
        for (command, place, fields) in places {
            for pointer in fields.split(' ').map(|field| format!("{place}/{field}")) {
                ensure!(
                    output.pointer(&pointer).is_some(),
                    "`{command}` has no {pointer}: {output:#}"
                );
            }
        }
    }
    for reason in DROP_REASONS.split(' ') {
        node.metric(&format!("ebpf_proxy_drops_total{{reason=\"{reason}\"}}"))?;
    }
    for table in TABLES.split(' ') {
        node.metric(&format!("ebpf_proxy_table_capacity{{table=\"{table}\"}}"))?;
    }
    Ok(())
}
