//! Other programs' netfilter chains that bear on all Service traffic.

use std::collections::BTreeSet;

use procfs::net::{TcpNetEntry, TcpState};

use super::finding::Finding;
use super::rulesets::{self, Chain, FORWARD};
use crate::cli::output::some_of;
use crate::config::Config;
use crate::datapath::Maps;

fn is_kube_proxys(chain: &Chain) -> bool {
    rulesets::is_kube_proxys(&chain.table, &chain.name)
}

fn named(chains: &[Chain], is_wanted: impl Fn(&Chain) -> bool) -> Option<String> {
    let found = chains.iter().filter(|chain| is_wanted(chain));
    let names: Vec<_> = found.map(Chain::title).collect();
    (!names.is_empty()).then(|| some_of(names))
}

/// Whether the agent has never served here, and something else holds kube-proxy's health port.
pub fn kube_proxy_is_serving(config: &Config) -> bool {
    let is_its = |socket: &TcpNetEntry| {
        socket.state == TcpState::Listen
            && (config.healthz_address).is_some_and(|own| own.port() == socket.local_address.port())
    };
    let tables = [procfs::net::tcp, procfs::net::tcp6];
    Maps::open(&config.pin_dir).is_err()
        && (tables.iter()).any(|read| read().is_ok_and(|sockets| sockets.iter().any(is_its)))
}

pub fn kube_proxy_rules(chains: &[Chain], config: &Config) -> Finding {
    let found = chains.iter().filter(|chain| is_kube_proxys(chain));
    let tables: BTreeSet<_> = found
        .map(|chain| format!("{} {}", chain.system, chain.table))
        .collect();
    if tables.is_empty() {
        return Finding::ok("none");
    }
    if kube_proxy_is_serving(config) {
        return Finding::ok(format!("kube-proxy is serving, from {}", some_of(tables)));
    }
    Finding::warn(
        format!(
            "kube-proxy has rules in {}; left behind, they go stale",
            some_of(tables)
        ),
        "once the agent is serving, stop kube-proxy and run `kube-proxy --cleanup`. In IPVS mode, run `ebpf-proxy leave-ipvs` before that",
    )
}

pub fn forward_policy(chains: &[Chain], config: &Config) -> Finding {
    let drops = |chain: &Chain| chain.filters_at == Some(FORWARD) && chain.drops_by_default;
    let is_opened = |chain: &Chain| chain.is_iptables_filter("FORWARD") && !config.is_nftables_mode;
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
