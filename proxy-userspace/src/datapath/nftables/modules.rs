//! Finding out which kernel modules the conntrack path lacks, by trying each.

use std::io;

use super::batch::{Batch, base_chain};
use super::expression::{self as step, FIRST, SECOND};
use crate::datapath::conntrack::Conntrack;
use crate::model::Family;
use crate::network::netlink::{Netlink, big_endian, string};

/// The modules that this kernel has neither built in nor available. It changes no rule.
pub fn missing_modules() -> Vec<&'static str> {
    let Ok(mut netlink) = Netlink::open_netfilter() else {
        return vec!["nfnetlink"];
    };
    let table = |family| Batch::new(family, "ebpf-proxy-trial").add_table(0);
    if lacks(table(Family::V4).try_out(&mut netlink)) {
        return vec!["nf_tables"];
    }
    let mut missing = Vec::from_iter(missing_for_bpf_match(&mut netlink));
    for family in super::families() {
        let (fib, reject) = match family {
            Family::V4 => ("nft_fib_ipv4", "nft_reject_ipv4"),
            Family::V6 => ("nft_fib_ipv6", "nft_reject_ipv6"),
        };
        let registers = [FIRST, SECOND].map(|register| step::constant(&[0; 16], register));
        let (before, after) = (libc::NF_INET_PRE_ROUTING, libc::NF_INET_POST_ROUTING);
        for (module, hook, step) in [
            ("nft_chain_nat", before, Vec::new()),
            ("nft_ct", before, step::conntrack(libc::NFT_CT_STATE)),
            ("nft_nat", before, step::dnat(family)),
            ("nft_masq", after, step::masquerade(None)),
            (fib, before, step::destination_is_local()),
            (reject, before, step::reject_with_reset()),
        ] {
            let rule = vec![registers.concat(), step];
            let trial =
                table(family).add_chains(&[base_chain("trial", ("nat", hook, 0), vec![rule])]);
            // Without nat chains, every later trial would fail too.
            if !missing.contains(&"nft_chain_nat")
                && !missing.contains(&module)
                && lacks(trial.try_out(&mut netlink))
            {
                missing.push(module);
            }
        }
    }
    if lacks(Conntrack::open().and_then(|mut conntrack| conntrack.ping())) {
        missing.push("nf_conntrack_netlink");
    }
    missing
}

/// What this kernel lacks to copy a packet and have conntrack look at the copy, as retries do.
pub fn missing_for_retries() -> Option<&'static str> {
    let mut netlink = Netlink::open_netfilter().ok()?;
    let copies = super::families().map(|family| {
        let module = match family {
            Family::V4 => "the module nft_dup_ipv4",
            Family::V6 => "the module nft_dup_ipv6",
        };
        (module, family, step::copy_to_loopback(family, 0))
    });
    let zones = ("conntrack zones", Family::V4, step::set_zone(0));
    copies.chain([zones]).find_map(|(name, family, step)| {
        let chain = base_chain(
            "trial",
            ("filter", libc::NF_INET_LOCAL_OUT, 0),
            vec![vec![step]],
        );
        let trial = Batch::new(family, "ebpf-proxy-trial")
            .add_table(0)
            .add_chains(&[chain]);
        lacks(trial.try_out(&mut netlink)).then_some(name)
    })
}

/// Asks for the match's revision, as iptables does.
fn missing_for_bpf_match(netlink: &mut Netlink) -> Option<&'static str> {
    let query = [
        vec![libc::NFPROTO_IPV4 as u8, 0, 0, 0],
        string(1, "bpf"),
        big_endian(2, 1),
        big_endian(3, 0),
    ];
    let kind = (libc::NFNL_SUBSYS_NFT_COMPAT as u16) << 8;
    let error = netlink.request_encoded(kind, 0, &query.concat()).err()?;
    match error.raw_os_error()? {
        libc::ENOENT | libc::EPROTONOSUPPORT => Some("xt_bpf"),
        libc::EINVAL | libc::EOPNOTSUPP => Some("nft_compat"),
        _ => None,
    }
}

fn lacks(trial: io::Result<()>) -> bool {
    let code = trial.err().and_then(|error| error.raw_os_error());
    matches!(code, Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL))
}
