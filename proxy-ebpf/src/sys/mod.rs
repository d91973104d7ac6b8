//! Safe forms of the kernel's helpers. Apart from declarations, all `unsafe`
//! code is here, and the verifier checks each of these accesses again at load.
#![expect(
    unsafe_code,
    reason = "helpers and program contexts are raw interfaces"
)]

#[macro_use]
pub mod subprogram;

pub mod kernel;
pub mod map;
pub mod netns;
pub mod shared;
pub mod skb;
pub mod socket;

use aya_ebpf::helpers::generated::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns};
use proxy_common::time::Moment;

/// Monotonic time, as of the last timer tick.
#[inline(always)]
pub fn now() -> Moment {
    // SAFETY: the helper takes no argument.
    Moment::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}
