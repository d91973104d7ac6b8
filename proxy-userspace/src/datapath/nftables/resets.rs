//! A temporary table that answers some connections' packets with a reset.

use std::io;

use proxy_common::net::{TCP, Tuple};

use super::batch::{Batch, OWNER, base_chain};
use super::expression as step;
use super::tuples;
use crate::model::Family;
use crate::network::netlink::Netlink;

/// Conntrack leaves a packet with this priority alone.
pub const UNTRACKED: u32 = 0xeb9f_0003;
/// After every DNAT, so that a packet has its backend's address on any path.
const AFTER_DNAT: i32 = libc::NF_IP_PRI_NAT_DST + 20;

/// The table lasts as long as this does, and never outlives the agent.
pub struct Resets {
    _owner: Netlink,
}

impl Resets {
    /// `requests` are from a client to its backend.
    pub fn of(requests: &[Tuple]) -> io::Result<Self> {
        // Several may exist at once.
        let name = format!("ebpf-proxy-resets-{:08x}", fastrand::u32(..));
        let mut netlink = Netlink::open_netfilter()?;
        for family in Family::ALL {
            let table = Batch::new(family, &name).add_table(OWNER);
            let Some(batch) = tuples::list(table, family, requests) else {
                continue;
            };
            let reset = |name, hook| {
                let rule = vec![
                    step::has_protocol(TCP),
                    tuples::is_listed(family),
                    step::reject_with_reset(),
                ];
                base_chain(name, ("filter", hook, AFTER_DNAT), vec![rule])
            };
            let untracked = vec![step::has_priority(UNTRACKED), step::leave_untracked()];
            let raw = ("filter", libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_RAW);
            let chains = [
                reset("prerouting", libc::NF_INET_PRE_ROUTING),
                reset("output", libc::NF_INET_LOCAL_OUT),
                base_chain("prompts", raw, vec![untracked]),
            ];
            batch.add_chains(&chains).commit(&mut netlink)?;
        }
        Ok(Self { _owner: netlink })
    }
}
