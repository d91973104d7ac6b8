//! All that the agent does to the kernel: programs, maps, hooks, nftables and conntrack.

pub mod attach;
mod btf;
mod capacity;
pub(crate) mod cgroup;
pub(crate) mod connections;
pub mod conntrack;
pub(crate) mod counters;
pub(crate) mod fast;
pub(crate) mod features;
mod flows;
pub(crate) mod handover;
pub(crate) mod iptables;
pub(crate) mod ipvs;
mod load;
mod map;
mod maps;
mod migrate;
pub mod nftables;
mod pins;
mod programs;
mod signals;
mod sockets;
pub(crate) mod stranded;
pub mod sys;
mod sysctl;
pub mod writer;

use nix::time::{ClockId, clock_gettime};
use proxy_common::time::Moment;

pub use capacity::{Limits, Table};
pub use flows::FlowTable;
pub use load::{Datapath, Extras, LoadOptions};
pub use map::Map;
pub use maps::Maps;
pub(crate) use maps::{pinned_settings, pinned_version};
pub(crate) use migrate::Layout1;
pub use pins::PinDir;
pub(crate) use pins::{USUAL_MOUNT, is_on_bpffs, remove_if_present};
pub use programs::{Program, Programs};
pub use signals::Signals;

/// The time as the kernel programs read it.
pub fn now() -> Moment {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).expect("Linux has this clock");
    Moment::from_nanos(std::time::Duration::from(time).as_nanos() as u64)
}

/// Whether the kernel's NFS and SMB clients keep their server's address when a socket hook changes
/// it. That fix shows in no type, and only a mount could try it. So tcx stands in for it: Linux 6.6
/// brought both, and only the fix went to the stable kernels as well.
pub fn mounts_keep_their_address() -> bool {
    sys::has_tcx()
}

/// The running kernel's major and minor version. It is for people, since vendors backport features.
pub fn version() -> (u32, u32) {
    let name = nix::sys::utsname::uname().expect("uname has no way to fail");
    let release = name.release().to_string_lossy();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
