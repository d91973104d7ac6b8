//! Facts that the kernel gives only through socket options.

use std::io;
use std::os::fd::AsRawFd;

/// The number by which the kernel programs know this thread's network namespace.
pub fn netns_cookie() -> io::Result<u64> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the value has the size given.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut len,
        )
    };
    if result == 0 {
        Ok(cookie)
    } else {
        Err(io::Error::last_os_error())
    }
}

/// What can be asked of a legacy iptables table.
#[derive(Clone, Copy)]
pub enum LegacyQuery {
    Info = 64,
    Entries = 65,
}

/// `buffer` holds the question, which starts with the table's name, and then the answer.
pub fn read_legacy_table(is_v6: bool, query: LegacyQuery, buffer: &mut [u8]) -> io::Result<()> {
    let (domain, level) = if is_v6 {
        (socket2::Domain::IPV6, libc::SOL_IPV6)
    } else {
        (socket2::Domain::IPV4, libc::SOL_IP)
    };
    let socket = socket2::Socket::new(domain, socket2::Type::DGRAM, None)?;
    let mut len = buffer.len() as libc::socklen_t;
    // SAFETY: the buffer has the size given, and neither query reads an address from it.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            query as i32,
            buffer.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
