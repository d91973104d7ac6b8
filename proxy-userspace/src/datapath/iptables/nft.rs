//! The FORWARD chain of iptables-nft, which is an nftables chain like any other.

use std::io;

use anyhow::{Context, Result};

use super::listing::{self, Chain};
use super::rule::{Edit, Present, Rule};
use crate::model::Family;
use crate::network::netlink::Netlink;

const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";

pub fn converge(family: Family, wanted: &[Rule]) -> Result<bool> {
    let (chain, rules) = match read(family) {
        Ok(Some(found)) => found,
        Err(error) if !listing::is_unsupported(&error) => return Err(error.into()),
        _ => return Ok(false),
    };
    let present = |rule: &listing::Rule| Present {
        comment: rule.comment(),
        jumps_to: rule.jumps_to(),
    };
    let present: Vec<_> = rules.iter().map(present).collect();
    let Some(edit) = Edit::plan(&present, wanted) else {
        return Ok(false);
    };
    write(&chain, &rules, &edit, wanted)
        .context("the rules were refused; they need the modules nft_compat, xt_comment, xt_mark and xt_conntrack")?;
    Ok(true)
}

fn read(family: Family) -> io::Result<Option<(Chain, Vec<listing::Rule>)>> {
    let number = match family {
        Family::V4 => libc::NFPROTO_IPV4,
        Family::V6 => libc::NFPROTO_IPV6,
    };
    let mut netlink = Netlink::open_netfilter()?;
    let chain = Chain::find(&mut netlink, number as u8, TABLE, CHAIN)?;
    let Some(chain) = chain.filter(|chain| chain.filters_at == Some(libc::NF_INET_FORWARD as u32))
    else {
        return Ok(None);
    };
    let rules = chain.rules(&mut netlink)?;
    Ok(Some((chain, rules)))
}

// TEMPORARY
fn a(kind: u16, v: &[u8]) -> Vec<u8> {
    let mut b = [bytemuck::bytes_of(&[4 + v.len() as u16, kind]), v].concat();
    b.resize(b.len().next_multiple_of(4), 0);
    b
}
fn t(kind: u16, v: &str) -> Vec<u8> {
    a(kind, format!("{v}\0").as_bytes())
}
fn write(chain: &Chain, rules: &[listing::Rule], edit: &Edit, wanted: &[Rule]) -> io::Result<()> {
    let m = |kind: u16, flags: u16, p: Vec<u8>| {
        [
            bytemuck::bytes_of(&[16 + p.len() as u32, bytemuck::cast([kind, flags | 1]), 0, 0]),
            &p[..],
        ]
        .concat()
    };
    let head = [vec![chain.family, 0, 0, 0], t(1, TABLE), t(2, CHAIN)].concat();
    let e = |n: &str, d: Vec<u8>| a(1, &[t(1, n), a(2, &d)].concat());
    let mut out = m(16, 0, vec![0, 0, 0, 10]);
    for rule in wanted {
        let mut l: Vec<u8> = rule
            .matches()
            .iter()
            .flat_map(|x| {
                e(
                    "match",
                    [
                        t(1, x.name),
                        a(2, &u32::from(x.revision).to_be_bytes()),
                        a(3, &x.data),
                    ]
                    .concat(),
                )
            })
            .collect();
        l.extend(e("counter", vec![]));
        l.extend(e(
            "immediate",
            [a(1, &[0; 4]), a(2, &a(2, &a(1, &1u32.to_be_bytes())))].concat(),
        ));
        let (f, p) = match rules.get(edit.insert_at) {
            Some(r) => (0, a(6, &r.handle.to_be_bytes())),
            None => (0x800, vec![]),
        };
        out.extend(m(
            10 << 8 | 6,
            0x404 | f,
            [head.clone(), p, a(4, &l)].concat(),
        ));
    }
    for i in &edit.remove {
        out.extend(m(
            10 << 8 | 8,
            4,
            [head.clone(), a(3, &rules[*i].handle.to_be_bytes())].concat(),
        ));
    }
    out.extend(m(17, 0, vec![0, 0, 0, 10]));
    let s = netlink_sys::Socket::new(12)?;
    s.send(&out, 0).map(drop)
}
