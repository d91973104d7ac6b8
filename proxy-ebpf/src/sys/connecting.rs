//! A TCP socket that is about to send its SYN.

use aya_ebpf::bindings::{BPF_SOCK_OPS_TIMEOUT_INIT, BPF_TCP_SYN_SENT, bpf_sock_ops};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::SockOpsContext;
use proxy_common::net::{Ip, TCP, Tuple};

#[derive(Clone, Copy)]
pub struct Connecting(*mut bpf_sock_ops);

macro_rules! field {
    ($socket:expr, $($field:tt)+) => {
        // SAFETY: the context is valid while the program runs. The read is volatile
        // because the verifier wants each field read whole, in place.
        unsafe { (&raw const (*$socket.0).$($field)+).read_volatile() }
    };
}

impl Connecting {
    /// The kernel asks for the SYN's timeout once the socket has its source and its sequence
    /// number. The question goes unanswered, so the timeout stays as it is.
    #[inline(always)]
    pub fn of(ctx: &SockOpsContext) -> Option<Self> {
        let socket = Self(ctx.ops);
        (field!(socket, op) == BPF_SOCK_OPS_TIMEOUT_INIT
            && field!(socket, state) == BPF_TCP_SYN_SENT)
            .then_some(socket)
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        // SAFETY: the context is valid while the program runs.
        unsafe { helpers::bpf_get_socket_cookie(self.0.cast()) }
    }

    #[inline(always)]
    pub fn seq(self) -> u32 {
        field!(self, snd_nxt)
    }

    /// An IPv6 socket has IPv4 addresses in their mapped form.
    #[inline(always)]
    pub fn request(self) -> Tuple {
        const AF_INET: u32 = 2;
        macro_rules! ipv6 {
            ($field:ident) => {
                Ip::from_words([
                    field!(self, $field[0]),
                    field!(self, $field[1]),
                    field!(self, $field[2]),
                    field!(self, $field[3]),
                ])
                .bits()
            };
        }
        // Both are read. Otherwise the compiler chooses between pointers into the context, which the verifier refuses.
        let ipv4 = |address| Ip::from_v4(address).bits();
        let v4 = (
            ipv4(field!(self, local_ip4)),
            ipv4(field!(self, remote_ip4)),
        );
        let v6 = (ipv6!(local_ip6), ipv6!(remote_ip6));
        let (source, destination) = if field!(self, family) == AF_INET {
            v4
        } else {
            v6
        };
        let source = (Ip::from_bits(source), field!(self, local_port) as u16);
        let port = u32::from_be(field!(self, remote_port)) as u16;
        Tuple::new(TCP, source, (Ip::from_bits(destination), port))
    }
}
