//! Programs on their hooks.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{bpf_cmd, bpf_link_info, bpf_prog_info};

use super::{address_mut, bpf, info, number};

/// Where a link is attached.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    /// By index, and ahead of the programs that are there.
    Device(u32),
}

pub fn create_link(program: BorrowedFd, target: Target, hook: AttachType) -> io::Result<OwnedFd> {
    const BEFORE_OTHERS: u32 = 1 << 3;
    const IN_DRIVER: u32 = 1 << 2;
    let (target, flags) = match target {
        Target::Cgroup(fd) => (number(fd), 0),
        Target::Device(index) if hook == AttachType::BPF_XDP => (index, IN_DRIVER),
        Target::Device(index) => (index, BEFORE_OTHERS),
    };
    // SAFETY: the call takes no address, and returns a new descriptor.
    unsafe {
        let (result, _) = bpf(bpf_cmd::BPF_LINK_CREATE, |attr| {
            attr.link_create.__bindgen_anon_1.prog_fd = number(program);
            attr.link_create.__bindgen_anon_2.target_fd = target;
            attr.link_create.attach_type = hook as u32;
            attr.link_create.flags = flags;
        });
        Ok(OwnedFd::from_raw_fd(result?))
    }
}

/// The ids of the programs on a hook, in the order in which they run. A
/// cgroup's include those that it inherits.
pub fn attached_programs(target: Target, hook: AttachType) -> io::Result<Vec<u32>> {
    const EFFECTIVE: u32 = 1;
    let (target, flags) = match target {
        Target::Cgroup(fd) => (number(fd), EFFECTIVE),
        Target::Device(index) => (index, 0),
    };
    // A device takes 64 programs, and so does each level of cgroups.
    let mut ids = vec![0_u32; 1024];
    // SAFETY: the buffer holds the number of ids given, and `query` was the field set.
    let count = unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_QUERY, |attr| {
            attr.query.__bindgen_anon_1.target_fd = target;
            attr.query.attach_type = hook as u32;
            attr.query.query_flags = flags;
            attr.query.prog_ids = address_mut(&mut ids[..]);
            attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        });
        result.map(|_| attr.query.__bindgen_anon_2.prog_cnt)?
    };
    ids.truncate(count as usize);
    Ok(ids)
}

/// Swaps a link's program. Every packet meets the old one or the new one.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes no address.
    let (result, _) = unsafe {
        bpf(bpf_cmd::BPF_LINK_UPDATE, |attr| {
            attr.link_update.link_fd = number(link);
            attr.link_update.__bindgen_anon_1.new_prog_fd = number(program);
        })
    };
    result.map(drop)
}

pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes no address.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_DETACH, |attr| {
            attr.link_detach.link_fd = number(link)
        })
    }
    .0
    .map(drop)
}

#[derive(Clone, Copy, Debug)]
pub struct LinkState {
    pub id: u32,
    pub program_id: u32,
    /// A cgroup's id or a device's index, or zero once the link is detached.
    pub target: u64,
}

pub fn link_state(link: BorrowedFd) -> io::Result<LinkState> {
    const CGROUP_LINK: u32 = 3;
    // SAFETY: the kernel fills no more than the size given, whatever the object,
    // and each field of the union is made of integers.
    unsafe {
        let info: bpf_link_info = info(link)?;
        let target = if info.type_ == CGROUP_LINK {
            info.__bindgen_anon_1.cgroup.cgroup_id
        } else {
            // An XDP link has it in the same place.
            info.__bindgen_anon_1.tcx.ifindex.into()
        };
        Ok(LinkState {
            id: info.id,
            program_id: info.prog_id,
            target,
        })
    }
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // SAFETY: as for a link.
    unsafe { info::<bpf_prog_info>(program) }.map(|info| info.id)
}
