//! The kernel programs and their maps: loading, pinning and adopting them.

pub mod attach;
mod capacity;
pub mod cgroup;
mod flows;
pub mod handover;
mod load;
mod map;
mod maps;
mod pins;
pub mod sys;
pub mod writer;

use nix::time::{ClockId, clock_gettime};
use proxy_common::time::Moment;

pub use capacity::{Limits, Table};
pub use flows::Janitor;
pub use load::{Datapath, LoadOptions, Program, Programs};
pub use map::Map;
pub use maps::Maps;
pub use pins::{PinDir, USUAL_MOUNT, is_on_bpffs, remove_if_present};

/// The time as the kernel programs read it.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).expect("Linux has this clock");
    Moment::from_nanos(std::time::Duration::from(time).as_nanos() as u64)
}

/// The running kernel's major and minor version.
pub fn version() -> (u32, u32) {
    let name = nix::sys::utsname::uname().expect("uname has no way to fail");
    let release = name.release().to_string_lossy();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
