//! Asking the node's routing table.

use core::ffi::c_void;

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS,
};
use aya_ebpf::helpers::generated::bpf_fib_lookup;
use proxy_common::dsr::{TUNNEL_PORT, Tunnel};
use proxy_common::net::UDP;

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// The kernel's `struct bpf_fib_lookup`, without its unions.
#[repr(C)]
#[derive(Default)]
struct Query {
    family: u8,
    protocol: u8,
    source_port: u16,
    destination_port: u16,
    /// In the answer, the MTU.
    len: u16,
    device: u32,
    traffic_class: u32,
    source: [u32; 4],
    destination: [u32; 4],
    table: u32,
    source_mac: [u16; 3],
    destination_mac: [u16; 3],
}

const _: () = assert!(size_of::<Query>() == size_of::<aya_ebpf::bindings::bpf_fib_lookup>());

pub enum Route {
    /// `link` is the two Ethernet addresses, if the next hop's is known.
    Out {
        device: u32,
        link: Option<[u32; 3]>,
    },
    TooBig {
        mtu: u32,
    },
    None,
}

/// Where a packet of `len` bytes goes that arrived on `device`. `context` is the program's.
#[inline(always)]
pub(super) fn look_up(context: *mut c_void, tunnel: &Tunnel, device: u32, len: u32) -> Route {
    let mut query = Query {
        family: AF_INET6,
        protocol: UDP,
        source_port: tunnel.source_port.to_be(),
        destination_port: TUNNEL_PORT.to_be(),
        len: len.min(u16::MAX.into()) as u16,
        device,
        source: tunnel.source.words(),
        destination: tunnel.destination.words(),
        ..Query::default()
    };
    if tunnel.destination.is_v4() {
        query.family = AF_INET;
        (query.source[0], query.destination[0]) = (query.source[3], query.destination[3]);
    }
    // SAFETY: the context is valid while the program runs, and the query has the kernel's layout.
    let result = unsafe {
        bpf_fib_lookup(
            context,
            (&raw mut query).cast(),
            size_of::<Query>() as i32,
            0,
        )
    };
    let device = query.device;
    match result as u32 {
        BPF_FIB_LKUP_RET_SUCCESS => Route::Out {
            device,
            link: Some(bytemuck::cast([query.destination_mac, query.source_mac])),
        },
        BPF_FIB_LKUP_RET_NO_NEIGH => Route::Out { device, link: None },
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Route::TooBig {
            mtu: query.len.into(),
        },
        _ => Route::None,
    }
}
