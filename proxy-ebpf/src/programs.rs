//! The entry points, by the names that the agent loads them under.
#![expect(
    unsafe_code,
    reason = "programs are exported symbols in named sections"
)]

use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr, classifier};
use aya_ebpf::programs::{SockAddrContext, SockContext, TcContext};

use crate::flows::upkeep;
use crate::packet::{self, Framing};
use crate::shortcut;
use crate::sys::skb::Skb;
use crate::sys::socket::{self, Domain, SocketCall};

#[classifier]
pub fn proxy_ingress(ctx: TcContext) -> i32 {
    packet::on_ingress(Skb::of(&ctx), Framing::Ethernet).code()
}

#[classifier]
pub fn proxy_egress(ctx: TcContext) -> i32 {
    packet::on_egress(Skb::of(&ctx), Framing::Ethernet).code()
}

#[classifier]
pub fn proxy_in_l3(ctx: TcContext) -> i32 {
    packet::on_ingress(Skb::of(&ctx), Framing::Bare).code()
}

#[classifier]
pub fn proxy_out_l3(ctx: TcContext) -> i32 {
    packet::on_egress(Skb::of(&ctx), Framing::Bare).code()
}

#[classifier]
pub fn proxy_loopback(ctx: TcContext) -> i32 {
    packet::on_loopback(Skb::of(&ctx)).code()
}

/// Never attached: the agent runs it.
#[classifier]
pub fn proxy_sweep(_: TcContext) -> i32 {
    upkeep::sweep();
    0
}

/// Never attached: the agent runs it. Returns 1 if the flow is in the table.
#[classifier]
pub fn proxy_adopt(ctx: TcContext) -> i32 {
    upkeep::adopt(Skb::of(&ctx)).into()
}

/// The socket hooks never refuse a call, which its caller would see as EPERM.
const PROCEED: i32 = 1;

#[cgroup_sock_addr(connect4)]
pub fn proxy_connect4(ctx: SockAddrContext) -> i32 {
    shortcut::connect(SocketCall::of(&ctx, Domain::Inet));
    PROCEED
}

#[cgroup_sock_addr(connect6)]
pub fn proxy_connect6(ctx: SockAddrContext) -> i32 {
    shortcut::connect(SocketCall::of(&ctx, Domain::Inet6));
    PROCEED
}

#[cgroup_sock_addr(getpeername4)]
pub fn proxy_peer4(ctx: SockAddrContext) -> i32 {
    shortcut::name_peer(SocketCall::of(&ctx, Domain::Inet));
    PROCEED
}

#[cgroup_sock_addr(getpeername6)]
pub fn proxy_peer6(ctx: SockAddrContext) -> i32 {
    shortcut::name_peer(SocketCall::of(&ctx, Domain::Inet6));
    PROCEED
}

#[cgroup_sock(sock_release)]
pub fn proxy_release(ctx: SockContext) -> i32 {
    if let Some(socket) = socket::closing_cookie(&ctx) {
        shortcut::release(socket);
    }
    PROCEED
}

/// Set by the agent: the number of slots in `flows`.
#[unsafe(no_mangle)]
pub static FLOW_CAPACITY: aya_ebpf::Global<u32> = aya_ebpf::Global::new(1);

/// Set by the agent. Without MPTCP, the verifier refuses the helper that detects it.
#[unsafe(no_mangle)]
pub static KERNEL_HAS_MPTCP: aya_ebpf::Global<u8> = aya_ebpf::Global::new(0);

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, and so any program that could panic.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
