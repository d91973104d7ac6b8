//! Safe forms of the kernel's helpers. Apart from declarations, all `unsafe`
//! code is here, and the verifier checks each of these accesses again at load.
#![expect(
    unsafe_code,
    reason = "helpers and program contexts are raw interfaces"
)]

#[macro_use]
pub mod subprogram;

pub mod connecting;
mod forward;
pub mod kernel;
pub mod map;
pub mod netns;
pub mod route;
pub mod shared;
pub mod skb;
pub mod socket;
pub mod xdp;

use aya_ebpf::helpers::generated::{
    bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns,
};
use proxy_common::time::Moment;

/// Monotonic time, as of the last timer tick.
#[inline(always)]
pub fn now() -> Moment {
    // SAFETY: the helper takes no argument.
    Moment::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

/// Exact monotonic time. It wraps after 71 minutes.
#[inline(always)]
pub fn micros() -> u32 {
    // SAFETY: the helper takes no argument.
    (unsafe { bpf_ktime_get_ns() } / 1000) as u32
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}

/// `index % 4`. The compiler would leave that out where it knows the range, which the verifier
/// of Linux 6.1 may not.
#[inline(always)]
pub fn below_four(mut index: usize) -> usize {
    // SAFETY: it changes only its operand, which is then less than four.
    unsafe {
        core::arch::asm!("{0} &= 3", inout(reg) index, options(nomem, nostack, pure));
        core::hint::assert_unchecked(index < 4);
    }
    index
}
