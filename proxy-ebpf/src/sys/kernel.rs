//! Constants that the agent sets at load. The verifier removes the code that they rule out.

use aya_ebpf::Global;
use proxy_common::kernel::Offsets;

/// The length of `flow_table`.
#[unsafe(no_mangle)]
pub static FLOW_BUCKETS: Global<u32> = Global::new(1);

/// `--fast-path`.
#[unsafe(no_mangle)]
pub static FAST_PATH: Global<u8> = Global::new(0);

/// Without MPTCP, the verifier refuses the helper that detects it.
#[unsafe(no_mangle)]
pub static HAS_MPTCP: Global<u8> = Global::new(0);

/// The processor may reorder reads, as all but x86 do.
#[unsafe(no_mangle)]
pub static REORDERS_READS: Global<u8> = Global::new(1);

#[unsafe(no_mangle)]
static OFFSETS: Offsets = bytemuck::zeroed();

#[inline(always)]
pub fn offset(pick: impl FnOnce(&Offsets) -> &u32) -> u64 {
    // SAFETY: a reference is valid. The read is volatile since the agent replaces the zeros.
    unsafe { core::ptr::from_ref(pick(&OFFSETS)).read_volatile() }.into()
}
