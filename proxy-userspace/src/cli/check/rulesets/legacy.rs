//! The chains of iptables-legacy.

use std::collections::HashMap;
use std::io;

use super::chain::{
    Action, Chain, Rule, action_of_target, addresses, destination_ports, is_kube_proxys,
};
use crate::datapath::iptables::table::{self, Entry, Table};
use crate::model::Family;

const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

pub fn chains(family: Family, name: &str) -> io::Result<Vec<Chain>> {
    let table = Table::read(family, name)?;
    let user_chains: HashMap<_, _> = table.user_chains().collect();
    let rule = |entry: Entry| Rule {
        destinations: entry.destination().map(addresses).into_iter().collect(),
        ports: (entry.matches()).find_map(|(name, data)| destination_ports(&name, data)),
        action: action_of_target(&entry.target().0)
            .or((entry.verdict() == Some(table::verdict(libc::NF_DROP))).then_some(Action::Block)),
        jumps_to: entry.jump().and_then(|to| user_chains.get(&to).cloned()),
    };
    let chain = |title: &str| Chain {
        system: match family {
            Family::V4 => "iptables-legacy",
            Family::V6 => "ip6tables-legacy",
        },
        table: name.into(),
        name: title.into(),
        ..Chain::default()
    };

    let mut chains = Vec::new();
    for (hook, title) in HOOKS.into_iter().enumerate() {
        let Some(offsets) = table.built_in(hook) else {
            continue;
        };
        let policy = table.entry_at(offsets.end).and_then(|end| end.verdict());
        let entries = table.entries_from(offsets.start);
        chains.push(Chain {
            filters_at: (name != "nat").then_some(hook as u32),
            drops_by_default: policy == Some(table::verdict(libc::NF_DROP)),
            rules: (entries.take_while(|entry| entry.offset < offsets.end))
                .map(rule)
                .collect(),
            ..chain(title)
        });
    }
    for (start, title) in table.user_chains() {
        let is_read = !is_kube_proxys(name, &title);
        let entries = table.entries_from(start);
        chains.push(Chain {
            rules: (entries.take_while(|entry| is_read && entry.target().0 != "ERROR"))
                .map(rule)
                .collect(),
            ..chain(&title)
        });
    }
    Ok(chains)
}
