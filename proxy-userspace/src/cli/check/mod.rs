//! `check`: a preflight that changes nothing.

mod bypassed;
mod conntrack;
mod finding;
mod firewall;
mod machine;
mod neighbours;
mod routing;
mod rulesets;

use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

use self::finding::{Finding, Level};
use super::output::Report;
use crate::config::Config;

#[derive(Serialize)]
struct Row {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
pub struct Findings(Vec<Row>);

pub fn run(config: &Config) -> Findings {
    let chains = rulesets::chains();
    let chains = || chains.as_deref().map_err(|error| anyhow!("{error:#}"));
    let results = [
        ("kernel", Ok(machine::kernel())),
        ("programs", machine::programs(config)),
        ("modules", Ok(conntrack::modules())),
        ("cgroup", machine::cgroup(config)),
        ("bpffs", Ok(machine::bpffs(&config.pin_dir))),
        ("nftables-table", conntrack::table(&config.pin_dir)),
        ("forwarding", routing::forwarding(config)),
        ("routes", routing::routes(config)),
        ("bridge-netfilter", routing::bridge_netfilter(config)),
        ("kube-proxy-rules", chains().map(firewall::kube_proxy_rules)),
        ("kube-ipvs0", neighbours::ipvs_device()),
        (
            "forward-policy",
            chains().map(|chains| firewall::forward_policy(chains, config)),
        ),
        (
            "host-firewall",
            chains().and_then(|chains| bypassed::filters(chains, &config.pin_dir)),
        ),
        (
            "dnat-rules",
            chains().and_then(|chains| bypassed::dnat_rules(chains, &config.pin_dir)),
        ),
        ("other-programs", neighbours::other_programs(config)),
        ("nfs-smb", machine::network_mounts()),
        ("conntrack", Ok(conntrack::capacity(&config.conntrack))),
    ];
    let row = |(check, result): (_, Result<_>)| Row {
        check,
        finding: result.unwrap_or_else(|error| {
            Finding::warn(
                format!("not checked: {error:#}"),
                "run it as root on the node, or in the agent's pod",
            )
        }),
    };
    Findings(results.map(row).into())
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
            if let Some(remedy) = &finding.remedy {
                writeln!(out, "\t\tRemedy: {remedy}")?;
            }
        }
        Ok(())
    }
}
