//! The entry points, by the names that the agent loads them under.
#![expect(
    unsafe_code,
    reason = "programs are exported symbols in named sections"
)]

use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr, classifier, socket_filter};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext, SockContext, TcContext};

use crate::netfilter::{self, Action, Stage, answer};
use crate::sys::skb::Skb;
use crate::sys::socket::{self, Domain, SocketCall};
use crate::{sock, tc};

#[classifier]
pub fn proxy_ingress(ctx: TcContext) -> i32 {
    tc::from_pod(Skb::at_device(&ctx)).code()
}

#[classifier]
pub fn proxy_egress(ctx: TcContext) -> i32 {
    tc::to_pod(Skb::at_device(&ctx)).code()
}

/// Declares the programs that nftables rules call, each of which says yes or no.
macro_rules! netfilter_matches {
    ($($name:ident: |$skb:pat_param| $body:expr,)+) => {$(
        #[socket_filter]
        pub fn $name(ctx: SkBuffContext) -> i64 {
            let $skb = Skb::in_netfilter(&ctx);
            $body.into()
        }
    )+};
}

netfilter_matches! {
    proxy_nf_early: |skb| netfilter::decide(skb, Stage::Early),
    proxy_nf_local: |skb| netfilter::decide(skb, Stage::NodePort),
    proxy_nf_late: |skb| netfilter::decide(skb, Stage::Late),
    proxy_nf_chosen: |skb| answer::has_backend(skb),
    proxy_nf_guess: |skb| answer::compare_guess(skb),
    proxy_nf_next: |skb| answer::next_bit(skb),
    proxy_nf_dnat: |skb| answer::confirm(skb, Action::Dnat),
    proxy_nf_masq: |skb| answer::confirm(skb, Action::Masquerade),
    proxy_nf_refuse: |skb| answer::confirm(skb, Action::Refuse),
    proxy_nf_drop: |skb| answer::confirm(skb, Action::Drop),
    proxy_nf_lost: |_| netfilter::count_lost(),
    proxy_nf_alien: |_| netfilter::count_martian(),
    proxy_nf_reply: |skb| netfilter::note_handshake_answer(skb),
}

/// The socket hooks never refuse a call, which its caller would see as EPERM.
const PROCEED: i32 = 1;

#[cgroup_sock_addr(connect4)]
pub fn proxy_connect4(ctx: SockAddrContext) -> i32 {
    sock::connect(SocketCall::of(&ctx, Domain::Inet));
    PROCEED
}

#[cgroup_sock_addr(connect6)]
pub fn proxy_connect6(ctx: SockAddrContext) -> i32 {
    sock::connect(SocketCall::of(&ctx, Domain::Inet6));
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
pub fn proxy_peer4(ctx: SockAddrContext) -> i32 {
    sock::name_peer(SocketCall::of(&ctx, Domain::Inet));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
pub fn proxy_peer6(ctx: SockAddrContext) -> i32 {
    sock::name_peer(SocketCall::of(&ctx, Domain::Inet6));
    PROCEED
}

#[cgroup_sock(sock_release)]
pub fn proxy_release(ctx: SockContext) -> i32 {
    if let Some(socket) = socket::closing_cookie(&ctx) {
        sock::release(socket);
    }
    PROCEED
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, and so any program that could panic.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
