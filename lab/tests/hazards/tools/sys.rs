//! System calls that the lab's crates don't wrap.
#![expect(unsafe_code, reason = "these are raw system calls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::libc;
use socket2::Socket;

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Makes a tun device, which has no link header, in the calling thread's network namespace.
pub fn open_tun(name: &str) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    let mut request = [0; size_of::<libc::ifreq>()];
    let (name_field, flags_field) = request.split_at_mut(libc::IFNAMSIZ);
    name_field[..name.len()].copy_from_slice(name.as_bytes());
    flags_field[..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` is that long.
    checked(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
    Ok(file)
}

pub fn set_option(socket: &Socket, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (pointer, length) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel only reads `length` bytes at `pointer`.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) }).map(drop)
}

/// The program type and attach type of a hook.
#[derive(Clone, Copy)]
pub struct Hook(u32, u32);

pub const TCX_INGRESS: Hook = Hook(3, 46);
pub const CONNECT4: Hook = Hook(18, 10);

/// An instruction's opcode, destination and source register, offset and constant.
pub type Instruction = (u8, u8, u8, i16, i32);

/// Loads a program, and attaches it to a device's index or a cgroup's descriptor until the
/// returned link is dropped.
pub fn attach(hook: Hook, target: Target, program: &[Instruction]) -> io::Result<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;
    let Hook(program_type, attach_type) = hook;
    let encode = |&(code, to, from, offset, constant): &Instruction| {
        [
            &[code, from << 4 | to][..],
            &offset.to_le_bytes(),
            &constant.to_le_bytes(),
        ]
        .concat()
    };
    let code: Vec<u8> = program.iter().flat_map(encode).collect();

    let mut load = [0; 18];
    load[..2].copy_from_slice(&[program_type, program.len() as u32]);
    for (field, pointer) in [(2, code.as_ptr()), (4, c"MIT".as_ptr().cast())] {
        let address = pointer.expose_provenance() as u64;
        load[field..][..2].copy_from_slice(&[address as u32, (address >> 32) as u32]);
    }
    load[17] = attach_type;
    // SAFETY: its two pointers are to `code`, of the stated length, and to a C string.
    let loaded = unsafe { bpf(PROG_LOAD, &load) }?;

    let target = match target {
        Target::Device(index) => index,
        Target::Cgroup(directory) => directory.as_raw_fd() as u32,
    };
    // SAFETY: it holds no pointer.
    unsafe {
        bpf(
            LINK_CREATE,
            &[loaded.as_raw_fd() as u32, target, attach_type],
        )
    }
}

pub enum Target<'a> {
    Device(u32),
    Cgroup(BorrowedFd<'a>),
}

/// # Safety
/// `command` must return a descriptor, and the pointers in `attributes` must be valid for it.
unsafe fn bpf(command: i32, attributes: &[u32]) -> io::Result<OwnedFd> {
    let (pointer, size) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: the caller vouches for the attributes, and nothing else owns a new descriptor.
    unsafe {
        let descriptor = checked(libc::syscall(libc::SYS_bpf, command, pointer, size))?;
        Ok(OwnedFd::from_raw_fd(descriptor as i32))
    }
}
