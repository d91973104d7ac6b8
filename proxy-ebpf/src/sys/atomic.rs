//! Atomic updates of map values.

use core::intrinsics::AtomicOrdering::SeqCst;
use core::intrinsics::{atomic_cxchg, atomic_xadd};

/// Returns the value before.
#[inline(always)]
pub fn add(target: &mut u32, amount: u32) -> u32 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u32, u32, { SeqCst }>(target, amount) }
}

#[inline(always)]
pub fn decrement(target: &mut u32) {
    add(target, u32::MAX);
}

/// Stores `new` if the value is `old`, and says whether it was.
#[inline(always)]
pub fn exchange(target: &mut u32, old: u32, new: u32) -> bool {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(target, old, new).1 }
}

#[inline(always)]
pub fn add_wide(target: &mut u64, amount: u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { SeqCst }>(target, amount) };
}

#[inline(always)]
pub fn exchange_wide(target: &mut u64, old: u64, new: u64) -> bool {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(target, old, new).1 }
}
