//! Safe forms of the kernel's helpers. Apart from declarations, all `unsafe`
//! code is here, and the verifier checks each of these accesses again at load.
#![expect(
    unsafe_code,
    reason = "helpers and program contexts are raw interfaces"
)]

#[macro_use]
pub mod subprogram;

pub mod atomic;
pub mod map;
pub mod route;
pub mod skb;
pub mod socket;

use core::arch::asm;

use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns};
use proxy_common::time::Moment;

/// Monotonic time, as of the last timer tick.
#[inline(always)]
pub fn nanos() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn now() -> Moment {
    Moment::from_nanos(nanos())
}

/// The number of timer ticks. The kernel turns this helper into a load.
#[inline(always)]
pub fn tick() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}

/// Keeps the compiler from moving memory accesses across this point.
#[inline(always)]
pub fn fence() {
    // SAFETY: it does nothing, and the verifier removes it. With no instruction
    // at all, the kernel would refuse the line information.
    unsafe { asm!("goto +0", options(nostack, preserves_flags)) }
}

/// `len`, if it is from 1 to `most`, tested in the form that the verifier
/// follows. The compiler would otherwise test a copy, or drop the test.
#[inline(always)]
fn checked_len(len: u32, most: usize) -> Option<u32> {
    let mut less_one = u64::from(len).wrapping_sub(1);
    // SAFETY: it does nothing.
    unsafe { asm!("{0} += 0", inout(reg) less_one, options(nomem, nostack)) };
    if less_one >= most as u64 {
        return None;
    }
    // SAFETY: as above.
    unsafe { asm!("{0} += 0", inout(reg) less_one, options(nomem, nostack)) };
    Some(less_one as u32 + 1)
}

/// An assignment for large values. The compiler would allow for an overlap, and
/// pass the whole value through the stack.
#[inline(always)]
pub fn copy<T: Copy>(from: &T, to: &mut T) {
    // SAFETY: both are valid, and a mutable reference overlaps no other.
    unsafe { core::ptr::copy_nonoverlapping(from, to, 1) }
}
