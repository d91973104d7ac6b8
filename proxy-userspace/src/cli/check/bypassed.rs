//! The operator's rules that name a ClusterIP, and that the proxy keeps from ever matching.
//!
//! The socket and tc paths translate a ClusterIP before netfilter sees it, and the conntrack path
//! does so before other NAT rules. Only an annotated Service waits for them all.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use proxy_common::service::{Feature, FrontendKind};

use super::cluster::Cluster;
use super::finding::Finding;
use super::rulesets::{Action, Chain, PREROUTING, Rule};
use crate::cli::catalog;
use crate::cli::output::some_of;
use crate::cli::selector::Label;
use crate::datapath::Maps;

/// A rule, with its chain and its number there, from 1.
type Placed<'a> = (&'a Chain, usize, &'a Rule);
/// A chain's system, table and name.
type ChainId<'a> = (&'a str, &'a str, &'a str);

/// A port at a ClusterIP, of a Service that isn't annotated.
pub type Exposed = (Label, SocketAddr);

/// From the cluster if it was read, and else from the maps. `None` if there is neither.
pub fn exposed(cluster: Option<&Cluster>, pin_dir: &Path) -> Result<Option<Vec<Exposed>>> {
    let mut exposed = Vec::new();
    if let Some(cluster) = cluster {
        for (key, plan) in &cluster.plans {
            for port in plan.ports.iter().filter(|port| !port.conntrack_only) {
                let label = Label {
                    namespace: key.namespace.as_str().into(),
                    name: key.name.as_str().into(),
                    port: port.name.as_str().into(),
                };
                exposed.push((label, port.frontends[0].address));
            }
        }
    } else if let Ok(maps) = Maps::open(pin_dir) {
        for port in catalog::ports(&maps, None)? {
            let (address, frontend) = port.frontends[0];
            if frontend.kind() == FrontendKind::ClusterIp && !frontend.has(Feature::ConntrackOnly) {
                exposed.push((port.label, address));
            }
        }
    } else {
        return Ok(None);
    }
    Ok(Some(exposed))
}

pub fn dnat_rules(chains: &[Chain], exposed: Option<&[Exposed]>) -> Finding {
    let rules = naming_rules(chains, Action::Dnat);
    report(&rules, exposed, "DNAT rule")
}

/// A rule for a whole range is left out. It is usually meant for traffic from outside, which
/// does meet it.
pub fn filters(chains: &[Chain], exposed: Option<&[Exposed]>) -> Finding {
    let early = called_before_routing(chains);
    let mut rules = naming_rules(chains, Action::Block);
    rules.retain(|(chain, _, rule)| {
        early.contains(&id(chain))
            && (rule.destinations.iter()).all(|range| range.start() == range.end())
    });
    report(&rules, exposed, "prerouting filter")
}

fn report(rules: &[Placed], exposed: Option<&[Exposed]>, kind: &str) -> Finding {
    if rules.is_empty() {
        return Finding::ok(format!("no {kind} names a ClusterIP"));
    }
    let Some(exposed) = exposed else {
        let places: BTreeSet<_> = rules.iter().map(|(chain, ..)| chain.title()).collect();
        return Finding::ok(format!(
            "the ClusterIPs are not known yet; check again with the cluster's credentials for the rules in {}",
            some_of(places)
        ));
    };
    // One rule for each Service, since the remedy is the same for all of its rules.
    let mut bypassed = BTreeMap::new();
    for (label, address) in exposed {
        if let Some((chain, number, _)) = rules.iter().find(|(.., rule)| matches(rule, *address)) {
            bypassed
                .entry((&label.namespace, &label.name))
                .or_insert_with(|| {
                    format!("{label} at {address} (rule {number} of {})", chain.title())
                });
        }
    }
    if bypassed.is_empty() {
        return Finding::ok(format!(
            "no {kind} names the ClusterIP of a Service that isn't annotated"
        ));
    }
    Finding::warn(
        format!(
            "the proxy bypasses a {kind} that matches {}",
            some_of(bypassed.values())
        ),
        "annotate the Service with ebpf-proxy/datapath=conntrack",
    )
    .with_items(bypassed.values())
}

fn matches(rule: &Rule, address: SocketAddr) -> bool {
    let mut destinations = rule.destinations.iter();
    destinations.any(|range| range.contains(&address.ip()))
        && (rule.ports.as_ref()).is_none_or(|ports| ports.contains(&address.port()))
}

fn id(chain: &Chain) -> ChainId<'_> {
    (chain.system, &chain.table, &chain.name)
}

fn callee<'a>(chain: &'a Chain, rule: &'a Rule) -> Option<ChainId<'a>> {
    Some((chain.system, &chain.table, rule.jumps_to.as_deref()?))
}

fn all_rules(chains: &[Chain]) -> impl Iterator<Item = Placed<'_>> {
    chains.iter().flat_map(|chain| {
        let numbered = (1..).zip(&chain.rules);
        numbered.map(move |(number, rule)| (chain, number, rule))
    })
}

/// Adds to `found` whatever chain `step` gives for a rule, until no rule gives a new one.
fn closure<'a>(
    chains: &'a [Chain],
    mut found: HashSet<ChainId<'a>>,
    step: impl Fn(&HashSet<ChainId<'a>>, &'a Chain, &'a Rule) -> Option<ChainId<'a>>,
) -> HashSet<ChainId<'a>> {
    loop {
        let known = found.len();
        for (chain, _, rule) in all_rules(chains) {
            found.extend(step(&found, chain, rule));
        }
        if found.len() == known {
            return found;
        }
    }
}

fn called_before_routing(chains: &[Chain]) -> HashSet<ChainId<'_>> {
    let roots = chains
        .iter()
        .filter(|chain| chain.filters_at == Some(PREROUTING));
    closure(chains, roots.map(id).collect(), |found, chain, rule| {
        callee(chain, rule).filter(|_| found.contains(&id(chain)))
    })
}

/// The rules that name a destination, and take `action` or jump to a chain that does.
fn naming_rules<'a>(chains: &'a [Chain], action: Action) -> Vec<Placed<'a>> {
    let acts = |acting: &HashSet<ChainId<'a>>, chain: &'a Chain, rule: &'a Rule| {
        rule.action == Some(action) || callee(chain, rule).is_some_and(|to| acting.contains(&to))
    };
    // The chains that act on whatever destination is sent to them.
    let acting = closure(chains, HashSet::new(), |acting, chain, rule| {
        (rule.destinations.is_empty() && acts(acting, chain, rule)).then(|| id(chain))
    });
    all_rules(chains)
        .filter(|(chain, _, rule)| !rule.destinations.is_empty() && acts(&acting, chain, rule))
        .collect()
}
