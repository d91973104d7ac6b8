//! Trials that change nothing: of the kernel's features, and of a tc program on a frame that comes
//! from no device.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_cmd, bpf_func_id, bpf_prog_type};

use super::link::{AttachType, Target, attached_programs};
use super::{address, address_mut, bpf, number};

/// `struct bpf_insn`, on a little-endian machine.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    pub const fn new(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Self {
        Self {
            code,
            registers: source << 4 | destination,
            offset,
            immediate,
        }
    }
}

/// Loads a program, and unloads it.
pub fn try_program(
    kind: bpf_prog_type,
    hook: Option<AttachType>,
    code: &[Instruction],
) -> io::Result<()> {
    // SAFETY: the code has the length given, and the call returns a new descriptor.
    unsafe {
        let (result, _) = bpf(bpf_cmd::BPF_PROG_LOAD, |attr| {
            attr.__bindgen_anon_3.prog_type = kind as u32;
            attr.__bindgen_anon_3.expected_attach_type = hook.map_or(0, |hook| hook as u32);
            attr.__bindgen_anon_3.insns = address(code);
            attr.__bindgen_anon_3.insn_cnt = code.len() as u32;
            attr.__bindgen_anon_3.license = address(c"Dual MIT/GPL");
        });
        drop(OwnedFd::from_raw_fd(result?));
    }
    Ok(())
}

/// The helper that a call instruction names by this number.
pub fn helper(id: i32) -> Option<bpf_func_id> {
    let is_known = (0..bpf_func_id::__BPF_FUNC_MAX_ID as i32).contains(&id);
    // SAFETY: the enum has 32 bits, and the kernel numbers its helpers without gaps.
    is_known.then(|| unsafe { std::mem::transmute::<i32, bpf_func_id>(id) })
}

/// Whether programs can be linked to a device with tcx.
pub fn has_tcx() -> bool {
    const LOOPBACK: u32 = 1;
    attached_programs(Target::Device(LOOPBACK), AttachType::BPF_TCX_INGRESS).is_ok()
}

/// Where a trial run takes place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trial {
    /// The device that the program runs on.
    pub device: u32,
    /// The device that the frame came in by, or zero if the node made it.
    pub arrival_device: u32,
    /// Gives the frame the sum that a network card would have taken of it, and
    /// fails the run if the program leaves that stale. Needs Linux 6.11.
    pub checks_card_sum: bool,
}

/// Runs a tc program once, and returns its verdict and what it made of `frame`.
pub fn try_frame(program: BorrowedFd, frame: &[u8], trial: Trial) -> io::Result<(i32, Vec<u8>)> {
    const CHECKSUM_COMPLETE: u32 = 1 << 2;
    const SPARE_BYTES: usize = 256;
    // A `__sk_buff` as far as `ifindex`. The kernel takes the rest as zeros.
    let mut context = [0_u32; 11];
    context[9..].copy_from_slice(&[trial.arrival_device, trial.device]);
    let mut output = vec![0; frame.len() + SPARE_BYTES];
    // SAFETY: each buffer has the size given, and `test` was the field set.
    let test = unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attr| {
            attr.test.prog_fd = number(program);
            attr.test.data_in = address(frame);
            attr.test.data_size_in = frame.len() as u32;
            attr.test.data_out = address_mut(&mut output[..]);
            attr.test.data_size_out = output.len() as u32;
            attr.test.ctx_in = address(&context);
            attr.test.ctx_size_in = size_of_val(&context) as u32;
            attr.test.flags = u32::from(trial.checks_card_sum) * CHECKSUM_COMPLETE;
        });
        result.map(|_| attr.test)?
    };
    output.truncate(test.data_size_out as usize);
    Ok((test.retval.cast_signed(), output))
}
