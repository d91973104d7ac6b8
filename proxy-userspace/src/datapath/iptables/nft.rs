//! The FORWARD chain of iptables-nft, which is an nftables chain like any other.

use std::io;

use anyhow::{Context, Result};

use super::listing::{self, Chain};
use super::rule::{Edit, Present, Rule};
use crate::datapath::nftables::batch::Batch;
use crate::datapath::nftables::expression as step;
use crate::model::Family;
use crate::network::netlink::Netlink;

const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";

pub fn converge(family: Family, wanted: &[Rule]) -> Result<bool> {
    let rules = match read(family) {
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
    write(family, &rules, &edit, wanted)
        .context("the rules were refused; they need the modules nft_compat, xt_comment, xt_mark and xt_conntrack")?;
    Ok(true)
}

fn read(family: Family) -> io::Result<Option<Vec<listing::Rule>>> {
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
    chain.rules(&mut netlink).map(Some)
}

fn write(family: Family, rules: &[listing::Rule], edit: &Edit, wanted: &[Rule]) -> io::Result<()> {
    let mut batch = Batch::new(family, TABLE);
    let before = rules.get(edit.insert_at).map(|rule| rule.handle);
    for rule in wanted {
        let matches = rule.matches();
        let mut steps: Vec<_> = (matches.iter())
            .map(|it| step::xtables_match(it.name, it.revision.into(), &it.data))
            .collect();
        steps.extend([step::counter(), step::verdict(libc::NF_ACCEPT, None)]);
        batch = batch.add_rule(CHAIN, &steps, before);
    }
    for index in &edit.remove {
        batch = batch.remove_rule(CHAIN, rules[*index].handle);
    }
    batch.commit(&mut Netlink::open_netfilter()?)
}
