//! Sockets: the one that a cgroup hook is called for, and others that it looks up.

use core::ffi::c_void;
use core::ptr::{self, NonNull};

use aya_ebpf::bindings::{
    BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock, bpf_sock_addr,
};
use aya_ebpf::btf_maps::SkStorage;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{SockAddrContext, SockContext};
use bytemuck::Pod;
use proxy_common::net::{Ip, TCP, Tuple};

use super::kernel::HAS_MPTCP;
use super::netns::Netns;
use super::shared::Shared;
use super::skb::Skb;

const CURRENT_NETNS: i32 = -1;

/// The state of the TCP socket that would receive a packet with `tuple`.
#[inline(always)]
fn receiver_state(ctx: *mut c_void, tuple: &Tuple, netns: i32) -> Option<u32> {
    let ports = bytemuck::cast([tuple.source_port.to_be(), tuple.destination_port.to_be()]);
    // The helper tells the family by the size, which the verifier needs as a constant.
    if tuple.destination.is_v4() {
        state_of(
            ctx,
            &mut [tuple.source.v4(), tuple.destination.v4(), ports],
            netns,
        )
    } else {
        let ([a, b, c, d], [e, f, g, h]) = (tuple.source.words(), tuple.destination.words());
        state_of(ctx, &mut [a, b, c, d, e, f, g, h, ports], netns)
    }
}

#[inline(always)]
fn state_of<const N: usize>(ctx: *mut c_void, key: &mut [u32; N], netns: i32) -> Option<u32> {
    let (size, netns) = (size_of_val(key) as u32, i64::from(netns).cast_unsigned());
    // SAFETY: the key is a `bpf_sock_tuple` of the size given, and a socket that
    // is found is valid until it is released, once.
    unsafe {
        let socket = NonNull::new(helpers::bpf_skc_lookup_tcp(
            ctx,
            key.as_mut_ptr().cast(),
            size,
            netns,
            0,
        ))?;
        let state = (&raw const (*socket.as_ptr()).state).read_volatile();
        helpers::bpf_sk_release(socket.as_ptr().cast());
        Some(state)
    }
}

/// Whether a socket in the namespace `netns` is using the tuple of `request`.
#[inline(always)]
pub fn sends(skb: Skb, request: &Tuple, netns: i32) -> bool {
    receiver_state(skb.0.cast(), &request.reversed(), netns)
        .is_some_and(|state| state != BPF_TCP_LISTEN && state != BPF_TCP_TIME_WAIT)
}

/// The cookie of a socket that is being closed, if it is a TCP one.
#[inline(always)]
pub fn closing_cookie(ctx: &SockContext) -> Option<u64> {
    // SAFETY: the context is valid while the program runs.
    unsafe {
        ((&raw const (*ctx.sock).protocol).read_volatile() == u32::from(TCP))
            .then(|| helpers::bpf_get_socket_cookie(ctx.sock.cast()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Domain {
    Inet,
    /// Its addresses may be IPv4-mapped.
    Inet6,
}

/// A `connect` or `getpeername` call.
#[derive(Clone, Copy)]
pub struct SocketCall {
    ctx: *mut bpf_sock_addr,
    domain: Domain,
}

/// Reads a field of the context or of its socket.
macro_rules! field {
    ($pointer:expr, $($field:tt)+) => {
        // SAFETY: both are valid while the program runs. The read is volatile
        // because the verifier wants each field read whole, in place.
        unsafe { (&raw const (*$pointer).$($field)+).read_volatile() }
    };
}

impl SocketCall {
    #[inline(always)]
    pub fn of(ctx: &SockAddrContext, domain: Domain) -> Self {
        Self {
            ctx: ctx.sock_addr,
            domain,
        }
    }

    #[inline(always)]
    fn socket(self) -> *mut bpf_sock {
        field!(self.ctx, __bindgen_anon_1.sk)
    }

    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        const SOCK_STREAM: u32 = 1;
        field!(self.ctx, protocol) == u32::from(TCP) && field!(self.ctx, type_) == SOCK_STREAM
    }

    /// Whether this is a subflow of a Multipath TCP socket.
    #[inline(always)]
    pub fn is_multipath(self) -> bool {
        // SAFETY: the helper only inspects the socket.
        HAS_MPTCP.load() != 0
            && !unsafe { helpers::bpf_skc_to_mptcp_sock(self.socket().cast()) }.is_null()
    }

    /// Whether the caller has chosen a source address, port or device.
    #[inline(always)]
    pub fn is_bound(self) -> bool {
        let socket = self.socket();
        let address = match self.domain {
            Domain::Inet => field!(socket, src_ip4),
            Domain::Inet6 => field!(socket, src_ip6[0]) | field!(socket, src_ip6[3]),
        };
        address | field!(socket, src_port) | field!(socket, bound_dev_if) != 0
    }

    #[inline(always)]
    pub fn netns_cookie(self) -> u64 {
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_get_netns_cookie(self.ctx.cast()) }
    }

    #[inline(always)]
    pub fn netns(self) -> Option<Netns> {
        Netns::of(self.socket())
    }

    /// Whether the caller's namespace listens on a TCP `port` of `address`.
    #[inline(always)]
    pub fn netns_listens_on(self, address: Ip, port: u16) -> bool {
        receiver_state(
            self.ctx.cast(),
            &Tuple::new(TCP, (address, 0), (address, port)),
            CURRENT_NETNS,
        )
        .is_some()
    }

    /// The address being connected to, or being reported as the peer's.
    #[inline(always)]
    pub fn address(self) -> (Ip, u16) {
        let ctx = self.ctx;
        let address = match self.domain {
            Domain::Inet => Ip::from_v4(field!(ctx, user_ip4)),
            Domain::Inet6 => Ip::from_words([
                field!(ctx, user_ip6[0]),
                field!(ctx, user_ip6[1]),
                field!(ctx, user_ip6[2]),
                field!(ctx, user_ip6[3]),
            ]),
        };
        (address, u16::from_be(field!(ctx, user_port) as u16))
    }

    #[inline(always)]
    pub fn set_address(self, (address, port): (Ip, u16)) {
        let ctx = self.ctx;
        // SAFETY: as for `field!`.
        unsafe {
            if self.domain == Domain::Inet {
                (&raw mut (*ctx).user_ip4).write_volatile(address.v4());
            } else {
                let [a, b, c, d] = address.words();
                (&raw mut (*ctx).user_ip6[0]).write_volatile(a);
                (&raw mut (*ctx).user_ip6[1]).write_volatile(b);
                (&raw mut (*ctx).user_ip6[2]).write_volatile(c);
                (&raw mut (*ctx).user_ip6[3]).write_volatile(d);
            }
            (&raw mut (*ctx).user_port).write_volatile(port.to_be().into());
        }
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_get_socket_cookie(self.ctx.cast()) }
    }

    /// The socket's own entry of `map`, which `create` makes.
    #[inline(always)]
    pub fn storage<T: Pod>(self, map: &SkStorage<T>, create: bool) -> Option<Shared<T>> {
        let flags = if create {
            BPF_SK_STORAGE_GET_F_CREATE.into()
        } else {
            0
        };
        let map = ptr::from_ref(map).cast_mut().cast();
        // SAFETY: the storage holds a `T`, valid while the program runs.
        unsafe {
            let value =
                helpers::bpf_sk_storage_get(map, self.socket().cast(), ptr::null_mut(), flags);
            Shared::new(value.cast())
        }
    }
}
