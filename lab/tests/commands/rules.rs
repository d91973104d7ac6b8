//! `check` names the operator's rules that the proxy bypasses, however they are written.

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Node, Spec, program, scenario, tcp};
use serde_json::json;

use crate::check::check;
use crate::support::{DATAPATH, find, without_api_server};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_bypassed_rule_is_named_until_its_service_is_annotated)
            .when(without_api_server)
            .alone(),
    ]
}

/// Shell commands, each about one Service's `$V4` or `$V6` and its TCP port 80, with the check that
/// must name it. A check has space for four, so they are tried in rounds.
const ROUNDS: [&[(Option<&str>, &str)]; 2] = [
    &[
        (
            DNAT,
            "iptables-nft -t nat -A PREROUTING -d $V4 -p tcp --dport 80 -j DNAT --to 192.0.2.1",
        ),
        (
            DNAT,
            "iptables-legacy -t nat -A OUTPUT -d $V4 -p tcp --dport 70:90 -j REDIRECT",
        ),
        (
            DNAT,
            "ip6tables-legacy -t nat -N TO; ip6tables-legacy -t nat -A TO -j DNAT --to 2001:db8::1
                ip6tables-legacy -t nat -A PREROUTING -d $V6 -j TO",
        ),
        (DNAT, "ip6tables-nft -t nat -A OUTPUT -d $V6 -j REDIRECT"),
        (
            FILTER,
            "iptables-legacy -t raw -A PREROUTING -d $V4 -j DROP",
        ),
        (
            FILTER,
            "nft add rule inet own early ip6 daddr $V6 jump block",
        ),
        (
            None,
            "iptables-nft -t nat -A OUTPUT -d $V4 -p tcp --dport 81 -j REDIRECT",
        ),
        (
            None,
            "iptables-legacy -t nat -A OUTPUT -d $V4 -p tcp ! --dport 80 -j REDIRECT",
        ),
        (
            None,
            "iptables-legacy -t raw -A PREROUTING -d $V4 -j CT --notrack",
        ),
        (None, "iptables-nft -A FORWARD -d $V4 -j REJECT"),
    ],
    &[
        (
            DNAT,
            "nft add rule inet own divert ip daddr $V4 tcp dport 80 dnat to 192.0.2.1",
        ),
        (
            DNAT,
            "nft add rule inet own divert ip6 daddr { $V6, 2001:db8::2 } redirect",
        ),
        (
            DNAT,
            "nft add rule inet own divert ip daddr { 10.0.0.0/24, $V4, 192.0.2.0/24 } redirect",
        ),
        (
            DNAT,
            "nft add rule inet own divert dnat ip to ip daddr map { $V4 : 192.0.2.1 }",
        ),
        (FILTER, "nft add rule inet own early ip daddr $V4 reject"),
        (None, "nft add rule inet own divert ip saddr $V4 redirect"),
        (
            None,
            "nft add rule inet own divert ip daddr $V4 tcp dport 81 redirect",
        ),
        (None, "nft add rule inet own early ip daddr $V4 counter"),
    ],
];
const DNAT: Option<&str> = Some("dnat-rules");
const FILTER: Option<&str> = Some("host-firewall");

const SET_UP: &str = "nft 'table inet own {
    chain divert { type nat hook prerouting priority dstnat; }
    chain early { type filter hook prerouting priority raw; }
    chain block { drop; }
}'";
const TEAR_DOWN: &str = "nft delete table inet own
for tool in ip{,6}tables-{nft,legacy}; do for table in raw nat; do $tool -t $table -F; done; done
iptables-nft -F FORWARD";

fn shell(node: &Node, script: &str, service: Option<&Spec>) -> Result<()> {
    let mut bash = program("bash")?;
    if let Some(ips) = service.map(|service| service.cluster_ips) {
        bash.env("V4", ips.v4.to_string())
            .env("V6", ips.v6.to_string());
    }
    node.run(bash.args(["-ec", script])).map(drop)
}

fn a_bypassed_rule_is_named_until_its_service_is_annotated(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    for round in ROUNDS {
        shell(node, SET_UP, None)?;
        let mut services = Vec::new();
        for (_, script) in round {
            let service = c.service_nowait("diverted", |s| s.ports([tcp(80)]))?;
            shell(node, script, Some(&service))?;
            services.push(service);
        }
        for is_annotated in [false, true] {
            c.settle()?;
            let (findings, _) = check(node, "")?;
            for name in [DNAT, FILTER] {
                let finding = find(&findings, json!({"check": name}))?;
                let detail = finding["detail"].as_str().context("no detail")?;
                ensure!((finding["result"] == "ok") == is_annotated, "{finding}");
                for ((expected, script), service) in round.iter().zip(&services) {
                    let is_named = detail.contains(&format!("/{}:", service.name));
                    ensure!(
                        is_named == (*expected == name && !is_annotated),
                        "after `{script}` on {}: {detail}",
                        service.name
                    );
                }
            }
            for service in &mut services {
                service.change_nowait(|s| s.annotation(DATAPATH, "conntrack"))?;
            }
        }
        shell(node, TEAR_DOWN, None)?;
    }
    Ok(())
}
