//! Asking the kernel's routing tables, and sending by their answer.

use core::ptr;

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS,
    bpf_fib_lookup, bpf_redir_neigh,
};
use aya_ebpf::helpers::generated as helpers;
use proxy_common::net::Tuple;
use proxy_common::node::LOOPBACK_INDEX;

use super::skb::{Skb, Verdict};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// A device, and the neighbour to hand a packet to there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NextHop {
    pub device: u32,
    family: u32,
    neighbour: [u32; 4],
}

pub enum Lookup {
    Via(NextHop),
    TooBig {
        mtu: u32,
    },
    /// There is no route, or the destination is this node.
    NotForwarded,
}

/// Routes a packet of `len` bytes as one of the node's own.
#[inline(always)]
pub fn look_up(skb: Skb, tuple: &Tuple, len: u16) -> Lookup {
    // SAFETY: the struct holds only integers, so zeros are valid, and so is
    // each of its unions' fields. The helper is given its size.
    unsafe {
        let mut query: bpf_fib_lookup = core::mem::zeroed();
        query.l4_protocol = tuple.protocol;
        query.sport = tuple.source_port.to_be();
        query.dport = tuple.destination_port.to_be();
        query.__bindgen_anon_1.tot_len = len;
        query.ifindex = LOOPBACK_INDEX;
        if tuple.destination.is_v4() {
            query.family = AF_INET;
            query.__bindgen_anon_3.ipv4_src = tuple.source.v4();
            query.__bindgen_anon_4.ipv4_dst = tuple.destination.v4();
        } else {
            query.family = AF_INET6;
            query.__bindgen_anon_3.ipv6_src = tuple.source.words();
            query.__bindgen_anon_4.ipv6_dst = tuple.destination.words();
        }
        match helpers::bpf_fib_lookup(skb.0.cast(), &raw mut query, size_of_val(&query) as i32, 0)
            as u32
        {
            BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Via(NextHop {
                device: query.ifindex,
                family: query.family.into(),
                neighbour: query.__bindgen_anon_4.ipv6_dst,
            }),
            BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig {
                mtu: query.__bindgen_anon_1.mtu_result.into(),
            },
            _ => Lookup::NotForwarded,
        }
    }
}

impl NextHop {
    /// This node. The packet is given a local route on the way, so reverse-path
    /// filtering never judges its source.
    pub const HOST: Self = Self {
        device: LOOPBACK_INDEX,
        family: 0,
        neighbour: [0; 4],
    };

    /// Sends a packet that has an Ethernet header, resolving the neighbour first.
    #[inline(always)]
    pub fn send(&self) -> Verdict {
        let (neighbour, len) = (
            ptr::from_ref(&self.family).cast_mut().cast(),
            size_of::<bpf_redir_neigh>() as i32,
        );
        // SAFETY: `family` and `neighbour` are laid out as a `bpf_redir_neigh`,
        // which the helper only reads.
        Verdict(unsafe {
            if self.device == LOOPBACK_INDEX {
                helpers::bpf_redirect_neigh(LOOPBACK_INDEX, ptr::null_mut(), 0, 0)
            } else {
                helpers::bpf_redirect_neigh(self.device, neighbour, len, 0)
            }
        } as i32)
    }
}
