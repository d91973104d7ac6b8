//! The system calls that aya lacks, or offers only by device name or with
//! ownership that detaches on drop.
#![expect(unsafe_code, reason = "system calls that take pointers")]

mod link;
mod map;
mod socket;
mod trial;
mod xtables;

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{io, ptr};

use aya_obj::generated::{bpf_attr, bpf_cmd};

pub use self::link::*;
pub use self::map::*;
pub use self::socket::*;
pub use self::trial::*;
pub use self::xtables::*;

/// Runs `command` with the attributes that `fill` sets, and returns them too.
///
/// # Safety
/// Each address that `fill` sets is valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> (io::Result<i32>, bpf_attr) {
    // SAFETY: the union holds only integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: `attr` has the size given, and the caller answers for its addresses.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut attr,
            size_of::<bpf_attr>(),
        )
    };
    (
        if result < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(result as i32)
        },
        attr,
    )
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn address<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).cast::<u8>().expose_provenance() as u64
}

fn address_mut<T: ?Sized>(value: &mut T) -> u64 {
    ptr::from_mut(value).cast::<u8>().expose_provenance() as u64
}

/// # Safety
/// `T` is the info struct of `fd`'s kind of object.
unsafe fn info<T>(fd: BorrowedFd) -> io::Result<T> {
    // SAFETY: info structs hold only integers, and zeros ask for no arrays.
    unsafe {
        let mut info: T = std::mem::zeroed();
        let (result, _) = bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = number(fd);
            attr.info.info_len = size_of::<T>() as u32;
            attr.info.info = address_mut(&mut info);
        });
        result.map(|_| info)
    }
}

/// Opens the map or link that is pinned at `path`.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call, which returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(
            bpf(bpf_cmd::BPF_OBJ_GET, |attr| {
                attr.__bindgen_anon_4.pathname = address(path.as_c_str())
            })
            .0?,
        ))
    }
}

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    let (result, _) = unsafe {
        bpf(bpf_cmd::BPF_OBJ_PIN, |attr| {
            attr.__bindgen_anon_4.pathname = address(path.as_c_str());
            attr.__bindgen_anon_4.bpf_fd = number(fd);
        })
    };
    result.map(drop)
}
