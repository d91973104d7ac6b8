//! The far end of a tap device.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::Port;
use super::packet::{ETHERNET_LEN, Offload, framed};

const VIRTIO_HEADER_LEN: usize = 10;
const PATIENCE_MILLIS: u16 = 3000;

pub struct Tap {
    file: File,
    has_sent: AtomicBool,
    pub index: u32,
}

impl Tap {
    #[expect(unsafe_code, reason = "only an ioctl makes such a device")]
    pub fn create(port: Port) -> Self {
        let file = open_driver();
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
        let mut request = [0_u8; size_of::<libc::ifreq>()];
        request[..port.name().len()].copy_from_slice(port.name().as_bytes());
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: the call reads and writes one `ifreq`, which is the buffer's size.
        let result =
            unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
        nix::errno::Errno::result(result).unwrap();
        Self {
            file,
            has_sent: false.into(),
            index: nix::net::if_::if_nametoindex(port.name()).unwrap(),
        }
    }

    /// Discards what it has received, and returns whether it has sent anything since last time.
    pub fn reset(&self) -> bool {
        while self.try_receive().is_some() {}
        self.has_sent.swap(false, Ordering::Relaxed)
    }

    pub fn send(&self, ip: &[u8]) {
        self.send_frame(&framed(ip));
    }

    pub fn send_frame(&self, frame: &[u8]) {
        self.write([0; VIRTIO_HEADER_LEN], frame);
    }

    pub fn send_offloaded(&self, ip: &[u8], offload: Offload) {
        const NEEDS_CHECKSUM: u8 = 1;
        let segmentation = match (offload.segment_size, ip[0] >> 4) {
            (0, _) => 0,
            (_, 4) => 1,
            _ => 4,
        };
        let start = ETHERNET_LEN + offload.transport;
        let first = u16::from_ne_bytes([NEEDS_CHECKSUM, segmentation]);
        let header = [
            first,
            0,
            offload.segment_size as u16,
            start as u16,
            offload.field as u16,
        ];
        self.write(bytemuck::cast(header), &framed(ip));
    }

    fn write(&self, header: [u8; VIRTIO_HEADER_LEN], frame: &[u8]) {
        self.has_sent.store(true, Ordering::Relaxed);
        (&self.file).write_all(&[&header, frame].concat()).unwrap();
    }

    /// The next IP packet that the node sends. The kernel has finished its checksum.
    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        loop {
            if let Some(ip) = self.try_receive() {
                return ip;
            }
            let mut fds = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
            assert_eq!(poll(&mut fds, PATIENCE_MILLIS), Ok(1), "no packet came");
        }
    }

    /// Skips the multicast and the redirects that IPv6 sends by itself.
    pub fn try_receive(&self) -> Option<Vec<u8>> {
        const ICMPV6_REDIRECT: (u8, u8) = (58, 137);
        let mut buffer = [0; 2048];
        loop {
            let len = (&self.file).read(&mut buffer).ok()?;
            let ip = &buffer[VIRTIO_HEADER_LEN + ETHERNET_LEN..len];
            if ip[0] >> 4 != 6 || (ip[24] != 0xff && (ip[6], ip[40]) != ICMPV6_REDIRECT) {
                return Some(ip.to_vec());
            }
        }
    }
}

fn open_driver() -> File {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let opened = options.open("/dev/net/tun").or_else(|_| {
        // Without udev, as in a test guest, that file is missing until the driver's first use.
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("tun");
        mknod(&path, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(10, 200))?;
        options.open(path)
    });
    opened.expect("these tests need the kernel's tun driver")
}
