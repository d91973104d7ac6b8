//! What netfilter holds that bears on Service traffic.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;

use anyhow::Result;
use proxy_common::service::FrontendKind;

use super::rulesets::{self, Chain, FORWARD, PREROUTING, Rule};
use super::{Finding, sysctl};
use crate::agent::host;
use crate::cli::catalog;
use crate::cli::output::some_of;
use crate::config::{Config, Conntrack};
use crate::datapath::Maps;

fn is_kube_proxys(chain: &Chain) -> bool {
    rulesets::is_kube_proxys(&chain.table, &chain.name)
}

fn named(chains: &[Chain], is_wanted: impl Fn(&Chain) -> bool) -> Option<String> {
    let found = chains.iter().filter(|chain| is_wanted(chain));
    let names: Vec<_> = found.map(Chain::title).collect();
    (!names.is_empty()).then(|| some_of(names))
}

pub fn kube_proxy_rules(chains: &[Chain]) -> Finding {
    let found = chains.iter().filter(|chain| is_kube_proxys(chain));
    let tables: BTreeSet<_> = found
        .map(|chain| format!("{} {}", chain.system, chain.table))
        .collect();
    if tables.is_empty() {
        return Finding::ok("none");
    }
    Finding::warn(
        format!(
            "kube-proxy has rules in {}; left behind, they go stale",
            some_of(tables)
        ),
        "once the agent is serving, stop kube-proxy and run `kube-proxy --cleanup`",
    )
}

pub fn forward_policy(chains: &[Chain], config: &Config) -> Finding {
    let drops = |chain: &Chain| chain.filters_at == Some(FORWARD) && chain.drops_by_default;
    let is_opened = |chain: &Chain| {
        let is_iptables = chain.system != "nftables inet"
            && (&*chain.table, &*chain.name) == ("filter", "FORWARD");
        is_iptables && !config.is_nftables_mode
    };
    let closed = named(chains, |chain| drops(chain) && !is_opened(chain));
    match (closed, named(chains, drops)) {
        (Some(names), _) => Finding::warn(
            format!(
                "the policy is DROP in {names}, where the agent, like kube-proxy, adds no rule to accept Service traffic"
            ),
            "see that it accepts `ct status dnat`, and traffic from the pod range",
        ),
        (None, Some(names)) => Finding::ok(format!(
            "the policy is DROP in {names}, where the agent accepts Service traffic as kube-proxy does"
        )),
        (None, None) => Finding::ok("no forward chain drops by default"),
    }
}

pub fn early_filters(chains: &[Chain]) -> Finding {
    let is_early = |chain: &Chain| chain.filters_at == Some(PREROUTING) && !chain.rules.is_empty();
    Finding::ok(match named(chains, is_early) {
        None => "no rule filters before routing".into(),
        Some(names) => format!(
            "rules in {names} see NodePorts and external addresses, but a pod's ClusterIP only if its Service is annotated"
        ),
    })
}

/// Under kube-proxy such a rule can take a ClusterIP's traffic. Here it never sees that traffic.
pub fn dnat_rules(chains: &[Chain], config: &Config) -> Result<Finding> {
    let rules = diverting_rules(chains);
    if rules.is_empty() {
        return Ok(Finding::ok("no other DNAT rule names a destination"));
    }
    let Ok(maps) = Maps::open(&config.pin_dir) else {
        let places = rules.iter().map(|(chain, _, _)| chain.title());
        return Ok(Finding::ok(format!(
            "the ClusterIPs are not known until an agent has run; run this again then, for the rules in {}",
            some_of(places.collect::<BTreeSet<_>>())
        )));
    };
    let mut bypassed = BTreeSet::new();
    for port in catalog::ports(&maps, None)? {
        let (address, frontend) = &port.frontends[0];
        if frontend.kind() == FrontendKind::ClusterIp && frontend.conntrack_only == 0 {
            let matching = rules.iter().filter(|(_, _, rule)| matches(rule, *address));
            bypassed.extend(matching.map(|(chain, number, _)| {
                let (chain, service) = (chain.title(), &port.label);
                format!("rule {number} of {chain} ({address}, {service})")
            }));
        }
    }
    Ok(if bypassed.is_empty() {
        Finding::ok("none matches the ClusterIP of a Service that isn't annotated")
    } else {
        Finding::warn(
            format!(
                "the proxy translates a ClusterIP before this DNAT sees it: {}",
                some_of(bypassed)
            ),
            "annotate the Service with ebpf-proxy/datapath=conntrack",
        )
    })
}

fn matches(rule: &Rule, address: SocketAddr) -> bool {
    let mut destinations = rule.destinations.iter();
    destinations.any(|range| range.contains(&address.ip()))
        && (rule.ports.as_ref()).is_none_or(|ports| ports.contains(&address.port()))
}

/// The rules that name a destination and lead to DNAT, each with its number from 1.
fn diverting_rules(chains: &[Chain]) -> Vec<(&Chain, usize, &Rule)> {
    let rules = || {
        chains.iter().flat_map(|chain| {
            let numbered = (1..).zip(&chain.rules);
            numbered.map(move |(number, rule)| (chain, number, rule))
        })
    };
    // The chains that translate whatever destination is sent to them.
    let mut translating = HashSet::new();
    let leads_to_dnat = |translating: &HashSet<_>, chain: &Chain, rule: &Rule| {
        let target = rule.jumps_to.clone();
        let target = target.map(|name| (chain.system, chain.table.clone(), name));
        rule.is_dnat || target.is_some_and(|target| translating.contains(&target))
    };
    loop {
        let known = translating.len();
        for (chain, _, rule) in rules() {
            if rule.destinations.is_empty() && leads_to_dnat(&translating, chain, rule) {
                translating.insert((chain.system, chain.table.clone(), chain.name.clone()));
            }
        }
        if translating.len() == known {
            break;
        }
    }
    rules()
        .filter(|(_, _, rule)| !rule.destinations.is_empty())
        .filter(|(chain, _, rule)| leads_to_dnat(&translating, chain, rule))
        .collect()
}

pub fn conntrack(settings: &Conntrack) -> Result<Finding> {
    let Ok(&[max]) = sysctl("netfilter/nf_conntrack_max").as_deref() else {
        return Ok(Finding::ok("not loaded yet"));
    };
    let used = sysctl("netfilter/nf_conntrack_count")?.iter().sum();
    Ok(judge_conntrack(used, max, host::conntrack_max(settings)))
}

fn judge_conntrack(used: u64, max: u64, wanted: Option<u64>) -> Finding {
    let detail = format!("{used} of {max} entries in use");
    match wanted {
        Some(wanted) if max < wanted => Finding::warn(
            format!("{detail}, and the settings ask for {wanted}"),
            format!(
                "the agent raises it at start if it may; otherwise run sysctl -w net.netfilter.nf_conntrack_max={wanted}"
            ),
        ),
        _ if used * 10 > max * 9 => Finding::warn(detail, "raise --conntrack-max-per-core"),
        _ => Finding::ok(detail),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn conntrack_is_judged_by_its_use_and_by_the_settings() {
        let level = |used, wanted| judge_conntrack(used, 1000, wanted).result;
        assert_eq!([level(900, None), level(0, Some(1000))], [Level::Ok; 2]);
        assert_eq!([level(901, None), level(0, Some(1001))], [Level::Warn; 2]);
    }
}
