//! The chains of nftables, which include those of iptables-nft.

use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::chain::{
    Action, Chain, Rule, action_of_target, addresses, destination_ports, is_kube_proxys,
};
use crate::datapath::iptables::listing::{self, Expression, Interval};
use crate::datapath::iptables::table::masked_range;
use crate::network::netlink::{Netlink, text};

pub fn chains() -> io::Result<Vec<Chain>> {
    let mut netlink = Netlink::open_netfilter()?;
    let mut chains = Vec::new();
    for listed in listing::Chain::all(&mut netlink)? {
        let system = match listed.family.into() {
            _ if listed.table.starts_with("ebpf-proxy") => continue,
            libc::NFPROTO_INET => "nftables inet",
            libc::NFPROTO_IPV4 => "nftables ip",
            libc::NFPROTO_IPV6 => "nftables ip6",
            _ => continue,
        };
        let mut rules = Vec::new();
        if !is_kube_proxys(&listed.table, &listed.name) {
            for rule in listed.rules(&mut netlink)? {
                // The set may have gone with its rule.
                let set = |name: &str| listed.set_intervals(&mut netlink, name).unwrap_or_default();
                rules.push(summarise(&rule, set));
            }
        }
        chains.push(Chain {
            system,
            table: listed.table,
            name: listed.name,
            filters_at: listed.filters_at,
            drops_by_default: listed.drops_by_default,
            rules,
        });
    }
    Ok(chains)
}

/// What the expressions so far have loaded for the next one to test.
#[derive(Default)]
enum Loaded {
    /// The destination address under this mask.
    Destination(Vec<u8>),
    Port,
    #[default]
    Other,
}

fn load(payload: &Expression) -> Loaded {
    const BASE: u16 = 2;
    const OFFSET: u16 = 3;
    const LEN: u16 = 4;
    const NETWORK: u32 = 1;
    const TRANSPORT: u32 = 2;
    // A prefix of whole bytes is tested by loading only those.
    let prefix = |len: u32, whole| (0..whole).map(move |at| if at < len { 0xff } else { 0 });
    match [BASE, OFFSET, LEN].map(|kind| payload.number(kind).unwrap_or(0)) {
        [NETWORK, 16, len @ ..=4] => Loaded::Destination(prefix(len, 4).collect()),
        [NETWORK, 24, len] => Loaded::Destination(prefix(len, 16).collect()),
        [TRANSPORT, 2, 2] => Loaded::Port,
        _ => Loaded::Other,
    }
}

fn range(mut address: Vec<u8>, mask: &[u8]) -> Option<RangeInclusive<IpAddr>> {
    address.resize(mask.len(), 0);
    masked_range(&address, mask).map(addresses)
}

fn between([first, last]: Interval, mask: &[u8]) -> Option<RangeInclusive<IpAddr>> {
    Some(*range(first, mask)?.start()..=*range(last, mask)?.end())
}

fn summarise(listed: &listing::Rule, mut set: impl FnMut(&str) -> Vec<Interval>) -> Rule {
    const CMP_OPERATOR: u16 = 2;
    const CMP_DATA: u16 = 3;
    const EQUALS: u32 = 0;
    const BITWISE_MASK: u16 = 4;
    const LOOKUP_SET: u16 = 1;
    const LOOKUP_FLAGS: u16 = 5;
    const NAT_TYPE: u16 = 1;
    const DNAT: u32 = 1;
    let mut rule = Rule {
        ports: (listed.matches()).find_map(|(name, data)| destination_ports(&name, &data)),
        action: listed.drops().then_some(Action::Block),
        jumps_to: listed.jumps_to(),
        ..Rule::default()
    };
    let mut loaded = Loaded::Other;
    for expression in &listed.expressions {
        let equals = || {
            let is_equality = expression.number(CMP_OPERATOR) == Some(EQUALS);
            expression.value(CMP_DATA).filter(|_| is_equality)
        };
        match (&*expression.name, std::mem::take(&mut loaded)) {
            ("payload", _) => loaded = load(expression),
            ("bitwise", Loaded::Destination(whole)) => {
                let mut mask = expression.value(BITWISE_MASK).unwrap_or_default();
                mask.resize(whole.len(), 0);
                loaded = Loaded::Destination(mask);
            }
            ("cmp", Loaded::Destination(mask)) => {
                let found = equals().and_then(|address| range(address, &mask));
                rule.destinations.extend(found);
            }
            ("cmp", Loaded::Port) => {
                let port = equals().and_then(|port| port.try_into().ok());
                rule.ports = port.map(u16::from_be_bytes).map(|port| port..=port);
            }
            // The only flag negates it.
            ("lookup", Loaded::Destination(mask))
                if expression.number(LOOKUP_FLAGS).unwrap_or(0) == 0 =>
            {
                let intervals = set(&text(&expression.attributes, LOOKUP_SET).unwrap_or_default());
                let found = intervals
                    .into_iter()
                    .filter_map(|keys| between(keys, &mask));
                rule.destinations.extend(found);
            }
            ("nat", _) if expression.number(NAT_TYPE) == Some(DNAT) => {
                rule.action = Some(Action::Dnat)
            }
            ("redir", _) => rule.action = Some(Action::Dnat),
            ("reject", _) => rule.action = Some(Action::Block),
            _ => {
                let target = expression.xtables("target");
                rule.action =
                    (rule.action).or(target.and_then(|(name, _)| action_of_target(&name)));
            }
        }
    }
    rule
}
