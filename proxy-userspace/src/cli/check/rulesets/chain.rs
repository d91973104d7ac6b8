//! Chains and rules in one form, whether they come from nftables or iptables-legacy.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

pub const PREROUTING: u32 = 0;
pub const INPUT: u32 = 1;
pub const FORWARD: u32 = 2;

#[derive(Debug, Default)]
pub struct Chain {
    /// Such as `nftables ip` or `iptables-legacy`.
    pub system: &'static str,
    pub table: String,
    pub name: String,
    /// Where netfilter itself calls it to filter packets.
    pub filters_at: Option<u32>,
    pub drops_by_default: bool,
    /// Not read for kube-proxy's chains, which can be very many.
    pub rules: Vec<Rule>,
}

/// As much of a rule as tells whether it redirects or blocks a Service's address.
#[derive(Debug, Default)]
pub struct Rule {
    /// Empty unless the rule asks for certain destinations.
    pub destinations: Vec<RangeInclusive<IpAddr>>,
    pub ports: Option<RangeInclusive<u16>>,
    pub action: Option<Action>,
    pub jumps_to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Dnat,
    /// Drop or reject.
    Block,
}

impl Chain {
    /// Whether it is that chain of the `filter` table, in either kind of iptables.
    pub fn is_iptables_filter(&self, name: &str) -> bool {
        self.system != "nftables inet" && self.table == "filter" && self.name == name
    }

    pub fn title(&self) -> String {
        format!("{} {} {}", self.system, self.table, self.name)
    }
}

/// The kubelet has chains that start with `KUBE-` too.
pub fn is_kube_proxys(table: &str, chain: &str) -> bool {
    const PREFIXES: [&str; 8] = [
        "SERVICES",
        "NODEPORTS",
        "FORWARD",
        "SVC-",
        "SVL-",
        "SEP-",
        "EXT-",
        "FW-",
    ];
    let rest = chain.strip_prefix("KUBE-").unwrap_or_default();
    table == "kube-proxy" || PREFIXES.iter().any(|prefix| rest.starts_with(prefix))
}

/// The range that a `tcp` or `udp` match gives with `--dport`, unless that is negated.
pub fn destination_ports(name: &str, data: &[u8]) -> Option<RangeInclusive<u16>> {
    const NOT_DESTINATION: u8 = 2;
    // `struct xt_tcp` and `struct xt_udp` start with the source's range and the destination's.
    let inversions = match name {
        "tcp" => data.get(11)?,
        "udp" => data.get(8)?,
        _ => return None,
    };
    let [first, last]: [u16; 2] = bytemuck::pod_read_unaligned(&data[4..8]);
    (inversions & NOT_DESTINATION == 0).then_some(first..=last)
}

pub fn action_of_target(name: &str) -> Option<Action> {
    match name {
        "DNAT" | "REDIRECT" => Some(Action::Dnat),
        "REJECT" => Some(Action::Block),
        _ => None,
    }
}

pub fn addresses(range: IpNet) -> RangeInclusive<IpAddr> {
    range.network()..=range.broadcast()
}
