//! What netfilter holds that bears on Service traffic.

use std::collections::BTreeSet;

use anyhow::Result;

use super::rulesets::{Chain, FORWARD, PREROUTING};
use super::{Finding, sysctl};
use crate::agent::host;
use crate::cli::output::some_of;
use crate::config::Conntrack;

/// The kubelet has chains that start with `KUBE-` too.
fn is_kube_proxys(chain: &Chain) -> bool {
    chain.table == "kube-proxy"
        || matches!(
            &*chain.name,
            "KUBE-SERVICES" | "KUBE-NODEPORTS" | "KUBE-FORWARD"
        )
}

fn named(chains: &[Chain], is_wanted: impl Fn(&Chain) -> bool) -> Option<String> {
    let found = chains.iter().filter(|chain| is_wanted(chain));
    let names: Vec<_> = found
        .map(|chain| format!("{} {} {}", chain.system, chain.table, chain.name))
        .collect();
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

pub fn forward_policy(chains: &[Chain]) -> Finding {
    match named(chains, |chain| {
        chain.filters_at == Some(FORWARD) && chain.drops_by_default
    }) {
        None => Finding::ok("no forward chain drops by default"),
        Some(names) => Finding::warn(
            format!(
                "the policy is DROP in {names}, and unlike kube-proxy this proxy adds no rule to accept Service traffic"
            ),
            "accept forwarded traffic to and from the pod range there, or set the policy to ACCEPT",
        ),
    }
}

/// These would see a Service's own address under kube-proxy.
pub fn early_filters(chains: &[Chain]) -> Finding {
    let is_early = |chain: &Chain| {
        chain.filters_at == Some(PREROUTING) && chain.has_rules && !is_kube_proxys(chain)
    };
    match named(chains, is_early) {
        None => Finding::ok("no rule filters before routing"),
        Some(names) => Finding::warn(
            format!(
                "rules in {names} see a backend's address and port, never a NodePort or a Service's address"
            ),
            "if any is meant to block a Service, match its backends, or use loadBalancerSourceRanges or a NetworkPolicy",
        ),
    }
}

/// The proxy keeps its own flows, but the CNI's masquerade and policy need conntrack.
pub fn conntrack(settings: &Conntrack) -> Result<Finding> {
    let Ok(&[max]) = sysctl("netfilter/nf_conntrack_max").as_deref() else {
        return Ok(Finding::ok(
            "not loaded, so the agent sets no limit or timeout",
        ));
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
