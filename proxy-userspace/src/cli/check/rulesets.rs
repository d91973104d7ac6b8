//! Reading netfilter's chains with neither `nft` nor `iptables` at hand.

use std::fs;
use std::io;

use anyhow::{Context, Result};

use crate::datapath::sys::{self, LegacyQuery};
use crate::model::Family;
use crate::network::netlink::{Netlink, attribute, text};

pub const PREROUTING: u32 = 0;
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
    /// Only looked up at [`PREROUTING`].
    pub has_rules: bool,
}

pub fn chains() -> Result<Vec<Chain>> {
    let mut chains = match nftables() {
        // The kernel has no nftables.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EPROTONOSUPPORT | libc::EINVAL)
            ) =>
        {
            Vec::new()
        }
        other => other.context("can't read nftables")?,
    };
    for (family, list) in [
        (Family::V4, "ip_tables_names"),
        (Family::V6, "ip6_tables_names"),
    ] {
        // Asking for a table that isn't listed would create it.
        let tables =
            fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_default();
        for table in tables.lines() {
            chains.extend(
                legacy(family, table)
                    .with_context(|| format!("can't read the legacy table {table}"))?,
            );
        }
    }
    Ok(chains)
}

fn nftables() -> io::Result<Vec<Chain>> {
    const GET_CHAIN: u16 = 10 << 8 | 4;
    const GET_RULE: u16 = 10 << 8 | 7;
    const TABLE: u16 = 1;
    const RULE_CHAIN: u16 = 2;
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    const POLICY: u16 = 5;
    const TYPE: u16 = 7;
    const HOOK_NUMBER: u16 = 1;
    let number = |attributes: &[u8], kind| {
        Some(u32::from_be_bytes(
            *attribute(attributes, kind)?.first_chunk()?,
        ))
    };

    let mut netlink = Netlink::open_netfilter()?;
    let mut chains = Vec::new();
    for payload in netlink.dump_encoded(GET_CHAIN, &[0; 4])? {
        let Some((&[family, ..], attributes)) = payload.split_first_chunk::<4>() else {
            continue;
        };
        let system = match family.into() {
            libc::NFPROTO_INET => "nftables inet",
            libc::NFPROTO_IPV4 => "nftables ip",
            libc::NFPROTO_IPV6 => "nftables ip6",
            _ => continue,
        };
        let is_filter = text(attributes, TYPE).as_deref() == Some("filter");
        let mut chain = Chain {
            system,
            table: text(attributes, TABLE).unwrap_or_default(),
            name: text(attributes, NAME).unwrap_or_default(),
            filters_at: attribute(attributes, HOOK)
                .and_then(|hook| number(&hook, HOOK_NUMBER))
                .filter(|_| is_filter),
            drops_by_default: number(attributes, POLICY) == Some(libc::NF_DROP as u32),
            has_rules: false,
        };
        if chain.filters_at == Some(PREROUTING) {
            let query = [
                vec![family, 0, 0, 0],
                encode(TABLE, &chain.table),
                encode(RULE_CHAIN, &chain.name),
            ];
            chain.has_rules = !netlink.dump_encoded(GET_RULE, &query.concat())?.is_empty();
        }
        chains.push(chain);
    }
    Ok(chains)
}

fn encode(kind: u16, value: &str) -> Vec<u8> {
    let len = 4 + value.len() + 1;
    let mut bytes = [
        &(len as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value.as_bytes(),
    ]
    .concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

/// The kernel's `struct ipt_getinfo`, which IPv6 shares.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct TableInfo {
    name: [u8; 32],
    valid_hooks: u32,
    /// The offset of each built-in chain's first entry.
    first_entries: [u32; 5],
    /// The offset of each one's last entry, which is its policy.
    policies: [u32; 5],
    entries: u32,
    size: u32,
}

/// The name and size that open `struct ipt_get_entries`, padded.
const ENTRIES_HEADER_LEN: usize = 40;
const TARGET_HEADER_LEN: usize = 32;

fn legacy(family: Family, table: &str) -> io::Result<Vec<Chain>> {
    let mut info: TableInfo = bytemuck::Zeroable::zeroed();
    info.name
        .iter_mut()
        .zip(table.bytes())
        .for_each(|(slot, byte)| *slot = byte);
    sys::read_legacy_table(
        family == Family::V6,
        LegacyQuery::Info,
        bytemuck::bytes_of_mut(&mut info),
    )?;
    let mut answer = [&info.name[..], &info.size.to_ne_bytes()].concat();
    answer.resize(ENTRIES_HEADER_LEN + info.size as usize, 0);
    sys::read_legacy_table(family == Family::V6, LegacyQuery::Entries, &mut answer)?;
    let entries = &answer[ENTRIES_HEADER_LEN..];

    // An entry's two offsets follow its addresses, whose length depends on the family.
    let (system, offsets_at) = match family {
        Family::V4 => ("iptables-legacy", 88),
        Family::V6 => ("ip6tables-legacy", 140),
    };
    let target_and_next = |entry: usize| {
        let offsets: [u16; 2] =
            bytemuck::pod_read_unaligned(entries.get(entry + offsets_at..)?.get(..4)?);
        let [target, next] = offsets.map(|offset| entry + usize::from(offset));
        Some((
            entries
                .get(target..next)?
                .split_at_checked(TARGET_HEADER_LEN)?,
            next,
        ))
    };
    let chain = |name: &str| Chain {
        system,
        table: table.into(),
        name: name.into(),
        ..Chain::default()
    };

    let mut chains = Vec::new();
    for (hook, name) in [(PREROUTING, "PREROUTING"), (FORWARD, "FORWARD")] {
        let policy = info.policies[hook as usize];
        if info.valid_hooks & 1 << hook != 0
            && let Some(((_, verdict), _)) = target_and_next(policy as usize)
        {
            chains.push(Chain {
                filters_at: (table != "nat").then_some(hook),
                drops_by_default: verdict.starts_with(&(-libc::NF_DROP - 1).to_ne_bytes()),
                has_rules: info.first_entries[hook as usize] != policy,
                ..chain(name)
            });
        }
    }
    // Each of the user's chains starts with an ERROR target that holds its name.
    let mut entry = 0;
    while let Some(((header, data), next)) = target_and_next(entry) {
        if header[2..].starts_with(b"ERROR\0") {
            chains.push(chain(&String::from_utf8_lossy(
                data.split(|byte| *byte == 0).next().unwrap_or_default(),
            )));
        }
        entry = next;
    }
    Ok(chains)
}
