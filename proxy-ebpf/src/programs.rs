//! The entry points, by the names that the agent loads them under.
#![expect(
    unsafe_code,
    reason = "programs are exported symbols in named sections"
)]

use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr, classifier, sock_ops, socket_filter, xdp};
use aya_ebpf::programs::{
    SkBuffContext, SockAddrContext, SockContext, SockOpsContext, TcContext, XdpContext,
};

use crate::flow::openings;
use crate::netfilter::{self, Action, Stage, answer};
use crate::retry::resend;
use crate::sys::connecting::Connecting;
use crate::sys::skb::{Skb, Verdict};
use crate::sys::socket::{self, Domain, SocketCall};
use crate::sys::xdp::Frame;
use crate::{dsr, fast, sock, tc};

#[classifier]
pub fn proxy_ingress(ctx: TcContext) -> i32 {
    let skb = Skb::at_device(&ctx);
    match fast::arrive(skb) {
        Some(verdict) => verdict.code(),
        None => tc::from_pod(skb).code(),
    }
}

#[classifier]
pub fn proxy_egress(ctx: TcContext) -> i32 {
    let skb = Skb::at_device(&ctx);
    fast::leave(skb, tc::to_pod(skb)).code()
}

/// This and the next are on the node's other devices, while an accelerator needs them.
#[classifier]
pub fn proxy_node_in(ctx: TcContext) -> i32 {
    let skb = Skb::at_device(&ctx);
    let verdict = dsr::arrive(skb).or_else(|| fast::arrive(skb));
    verdict.unwrap_or(Verdict::Next).code()
}

#[classifier]
pub fn proxy_node_out(ctx: TcContext) -> i32 {
    let skb = Skb::at_device(&ctx);
    fast::leave(skb, dsr::guard_tunnel(skb)).code()
}

#[xdp]
pub fn proxy_xdp(ctx: XdpContext) -> u32 {
    dsr::xdp::arrive(Frame::of(&ctx))
}

#[classifier]
pub fn proxy_resend(ctx: TcContext) -> i32 {
    resend::on_loopback(Skb::at_device(&ctx)).code()
}

/// It is on no hook. The agent runs it on a frame that begins with an opening's index.
#[classifier]
pub fn proxy_settle(ctx: TcContext) -> i32 {
    let index = Skb::at_device(&ctx).load(0);
    index.and_then(openings::settle).is_some().into()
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
    proxy_nf_reply: |skb| netfilter::note_handshake(skb).is_some(),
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

#[sock_ops]
pub fn proxy_syn(ctx: SockOpsContext) -> u32 {
    Connecting::of(&ctx).and_then(sock::send_syn);
    PROCEED.cast_unsigned()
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
