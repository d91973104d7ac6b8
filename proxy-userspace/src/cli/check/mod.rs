//! `check`: a preflight that changes nothing.

mod arguments;
mod bypassed;
mod cluster;
mod conntrack;
mod finding;
mod firewall;
mod ipvs;
mod machine;
mod neighbours;
mod placement;
mod routing;
mod rulesets;
mod services;

use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

pub use self::arguments::LaterFlags;
use self::cluster::Cluster;
use self::finding::{Finding, Level};
use self::rulesets::Chain;
use super::output::Report;
use crate::config::{self, Config, Flags, SourceConfig};
use crate::datapath::writer::Forecast;

/// The table shows this many items of a finding. JSON has them all.
const ITEMS_SHOWN: usize = 10;

/// Each check by its name, with an error if it couldn't be made.
type Results = Vec<(&'static str, Result<Finding>)>;

#[derive(Serialize)]
struct Row {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
pub struct Findings(Vec<Row>);

pub fn run(flags: &Flags) -> Result<Findings> {
    let config = &Config::resolve_nameless(flags)?;
    let read = cluster::read(flags, config)?;
    let cluster = read.cluster.as_ref().ok().and_then(Option::as_ref);
    let chains = rulesets::chains();

    let mut results = of_node(config, &chains, cluster);
    let settings = Finding::about(
        config::unheeded(flags, config)?,
        "none behaves otherwise than under kube-proxy",
        "these would not do what they say",
    );
    results.push(("settings", Ok(settings)));
    results.push(("cluster", Ok(cluster::access(&read.cluster))));
    if let Some(version) = &read.version {
        results.push(("kubernetes", Ok(cluster::version(version))));
    }
    if let Some(cluster) = cluster {
        results.extend(of_cluster(config, &chains, cluster));
    }
    Ok(findings(results))
}

/// The checks that need no API server.
pub fn of_node_alone(config: &Config) -> Findings {
    findings(of_node(config, &rulesets::chains(), None))
}

fn findings(results: Results) -> Findings {
    let row = |(check, result): (_, Result<_>)| Row {
        check,
        finding: result.unwrap_or_else(|error| {
            Finding::warn(
                format!("not checked: {error:#}"),
                "run it as root on the node, or in the agent's pod",
            )
        }),
    };
    Findings(results.into_iter().map(row).collect())
}

/// What several checks need, or the error that each of them reports.
fn shared<T>(result: &Result<T>) -> Result<&T> {
    result.as_ref().map_err(|error| anyhow!("{error:#}"))
}

fn of_node(config: &Config, chains: &Result<Vec<Chain>>, cluster: Option<&Cluster>) -> Results {
    let trial = machine::trial_load(config);
    let families = routing::families(config, cluster);
    let exposed = bypassed::exposed(cluster, &config.pin_dir);
    let bypassing = |check: fn(&[Chain], Option<&[bypassed::Exposed]>) -> Finding| {
        Ok(check(shared(chains)?, shared(&exposed)?.as_deref()))
    };
    vec![
        ("kernel", Ok(machine::kernel(&trial))),
        ("programs", Ok(machine::programs(&trial))),
        ("modules", Ok(conntrack::modules())),
        ("cgroup", machine::cgroup(config)),
        ("bpffs", Ok(machine::bpffs(&config.pin_dir))),
        ("nftables-table", conntrack::table(&config.pin_dir)),
        ("forwarding", routing::forwarding(&families)),
        ("routes", routing::routes(&families)),
        ("bridge-netfilter", routing::bridge_netfilter(&families)),
        (
            "kube-proxy-rules",
            shared(chains).map(|chains| firewall::kube_proxy_rules(chains, config)),
        ),
        ("kube-ipvs0", ipvs::leftovers()),
        (
            "forward-policy",
            shared(chains).map(|chains| firewall::forward_policy(chains, config)),
        ),
        ("host-firewall", bypassing(bypassed::filters)),
        ("dnat-rules", bypassing(bypassed::dnat_rules)),
        ("other-programs", neighbours::other_programs(config)),
        ("nfs-smb", machine::network_mounts()),
        ("conntrack", Ok(conntrack::capacity(&config.conntrack))),
    ]
}

fn of_cluster(config: &Config, chains: &Result<Vec<Chain>>, cluster: &Cluster) -> Results {
    let mut results = vec![match &config.source {
        SourceConfig::Api(_) => ("node", Ok(cluster::node(&cluster.model))),
        SourceConfig::Manifests(path) => ("manifests", Ok(cluster::manifests(path))),
    }];
    let forecast = Forecast::new(&cluster.plans);
    let sctp = placement::sctp(cluster, placement::has_sctp_conntrack());
    results.extend([
        ("addresses", Ok(services::addresses(cluster))),
        ("annotations", Ok(services::annotations(cluster))),
        ("labels", Ok(services::labels(cluster))),
        ("conflicts", Ok(services::conflicts(&forecast))),
        ("capacity", Ok(services::capacity(&forecast, config))),
        ("pod-range", placement::pod_range(cluster, config)),
        ("sctp", Ok(sctp)),
        (
            "health-check-ports",
            shared(chains).map(|chains| placement::health_check_ports(cluster, chains, config)),
        ),
        ("arp", placement::arp(cluster, config)),
    ]);
    results
}

impl Findings {
    pub fn verdict(&self) -> Result<()> {
        let failed = self
            .0
            .iter()
            .filter(|row| row.finding.result == Level::Fail);
        let failed: Vec<_> = failed.map(|row| row.check).collect();
        ensure!(failed.is_empty(), "this node fails: {}", failed.join(", "));
        Ok(())
    }
}

impl Report for Findings {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "CHECK\tRESULT\tDETAIL")?;
        for Row { check, finding } in &self.0 {
            let result = match finding.result {
                Level::Ok => "ok",
                Level::Warn => "WARN",
                Level::Fail => "FAIL",
            };
            writeln!(out, "{check}\t{result}\t{}", finding.detail)?;
            // A detail may have named the first few.
            let items = finding.items.iter();
            let mut items = items.filter(|item| !finding.detail.contains(*item));
            for item in items.by_ref().take(ITEMS_SHOWN) {
                writeln!(out, "\t\t- {item}")?;
            }
            if let more @ 1.. = items.count() {
                writeln!(out, "\t\t- and {more} more, which `-o json` lists")?;
            }
            if let Some(remedy) = &finding.remedy {
                writeln!(out, "\t\tRemedy: {remedy}")?;
            }
        }
        Ok(())
    }
}
