//! Running a tc program on a frame that comes from no device.

use std::io;
use std::os::fd::BorrowedFd;

use aya_obj::generated::bpf_cmd;

use super::{address, address_mut, bpf, number};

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
