//! The socket options that write a table of iptables-legacy.

use std::io;
use std::os::fd::AsRawFd;

const SET_REPLACE: libc::c_int = 64;
const SET_ADD_COUNTERS: libc::c_int = 65;

/// One entry's packets and bytes.
pub type LegacyCounters = [u64; 2];

/// `header` is `struct ipt_replace` up to its count of counters. Returns the counters of the
/// table that was replaced, or `EAGAIN` if that doesn't have `old_entries` entries.
pub fn replace_legacy_table(
    is_v6: bool,
    header: &[u8; 84],
    entries: &[u8],
    old_entries: u32,
) -> io::Result<Vec<LegacyCounters>> {
    let mut counters = vec![[0; 2]; old_entries as usize];
    let address = counters.as_mut_ptr().expose_provenance() as u64;
    let request = [
        &header[..],
        &old_entries.to_ne_bytes(),
        &address.to_ne_bytes(),
        entries,
    ];
    // SAFETY: the kernel writes `old_entries` counters at `address`, which can hold them.
    unsafe { set(is_v6, SET_REPLACE, &request.concat()) }?;
    Ok(counters)
}

pub fn add_legacy_counters(
    is_v6: bool,
    table: &[u8; 32],
    counters: &[LegacyCounters],
) -> io::Result<()> {
    let count_and_padding = [counters.len() as u32, 0];
    let request = [
        &table[..],
        bytemuck::bytes_of(&count_and_padding),
        bytemuck::cast_slice(counters),
    ];
    // SAFETY: this request holds no address.
    unsafe { set(is_v6, SET_ADD_COUNTERS, &request.concat()) }
}

/// # Safety
///
/// Any address in `request` must be valid for what `option` does with it.
unsafe fn set(is_v6: bool, option: libc::c_int, request: &[u8]) -> io::Result<()> {
    let (domain, level) = if is_v6 {
        (socket2::Domain::IPV6, libc::SOL_IPV6)
    } else {
        (socket2::Domain::IPV4, libc::SOL_IP)
    };
    let socket = socket2::Socket::new(domain, socket2::Type::DGRAM, None)?;
    let (value, len) = (request.as_ptr().cast(), request.len() as libc::socklen_t);
    // SAFETY: the value has the size given, and the caller answers for what it points to.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, len) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
