//! Blocking requests to the kernel's routing netlink, and word of its changes.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkSerializable, NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const HEADER_LEN: usize = 16;
/// A dump starts again this often if what it lists keeps changing.
const DUMP_TRIES: usize = 20;

pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::bind(NETLINK_ROUTE)
    }

    /// For [`Self::dump_encoded`] and [`Self::request_encoded`] only.
    pub fn open_netfilter() -> io::Result<Self> {
        Self::bind(NETLINK_NETFILTER)
    }

    fn bind(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        Ok(Self {
            socket,
            sequence: 0,
        })
    }

    /// Asks for a change, and waits for the result.
    pub fn request(&mut self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.exchange(message.message_type(), flags | NLM_F_ACK, &encode(&message))
            .map(drop)
    }

    /// The payload of the one object that `message` asks for.
    pub fn get(&mut self, message: &RouteNetlinkMessage) -> io::Result<Option<Vec<u8>>> {
        self.request_encoded(message.message_type(), 0, &encode(message))
    }

    /// The payload of each object. They are left undecoded, so that the caller
    /// reads only the attributes that it needs: a newer kernel's must not fail it.
    pub fn dump(&mut self, message: &RouteNetlinkMessage) -> io::Result<Vec<Vec<u8>>> {
        self.dump_encoded(message.message_type(), &encode(message))
    }

    /// Waits for the result, and returns the payload of the answer if there is one.
    pub fn request_encoded(
        &mut self,
        kind: u16,
        flags: u16,
        request: &[u8],
    ) -> io::Result<Option<Vec<u8>>> {
        let payloads = self.exchange(kind, flags | NLM_F_ACK, request)?;
        Ok(payloads.unwrap_or_default().pop())
    }

    pub fn dump_encoded(&mut self, kind: u16, query: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_TRIES {
            if let Some(payloads) = self.exchange(kind, NLM_F_DUMP, query)? {
                return Ok(payloads);
            }
        }
        Err(io::Error::other("the list kept changing while it was read"))
    }

    /// Returns `None` if the answer was disturbed by a change.
    fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
    ) -> io::Result<Option<Vec<Vec<u8>>>> {
        self.sequence = self.sequence.wrapping_add(1);
        let len = (HEADER_LEN + payload.len()) as u32;
        let header = [
            len,
            bytemuck::cast([kind, NLM_F_REQUEST | flags]),
            self.sequence,
            0,
        ];
        let bytes = [bytemuck::bytes_of(&header), payload].concat();
        self.socket.send(&bytes, 0)?;

        let (mut payloads, mut is_whole) = (Vec::new(), true);
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(header) = rest.first_chunk::<HEADER_LEN>() {
                let [len, kind_and_flags, sequence, _]: [u32; 4] =
                    bytemuck::pod_read_unaligned(header);
                let [kind, flags]: [u16; 2] = bytemuck::cast(kind_and_flags);
                let payload = rest
                    .get(HEADER_LEN..len as usize)
                    .ok_or(io::ErrorKind::InvalidData)?;
                rest = rest
                    .get(len.next_multiple_of(4) as usize..)
                    .unwrap_or_default();
                if sequence != self.sequence {
                    continue;
                }
                is_whole &= flags & NLM_F_DUMP_INTR == 0;
                match (
                    kind,
                    payload
                        .first_chunk()
                        .map_or(0, |code| i32::from_ne_bytes(*code)),
                ) {
                    (NLMSG_DONE | NLMSG_ERROR, code @ ..0) => {
                        return Err(io::Error::from_raw_os_error(-code));
                    }
                    (NLMSG_DONE | NLMSG_ERROR, _) => return Ok(is_whole.then_some(payloads)),
                    _ => payloads.push(payload.to_vec()),
                }
            }
        }
    }
}

fn encode(message: &impl NetlinkSerializable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// The value of the attribute numbered `kind` among `attributes`.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|found| found.kind() == kind)
        .map(|found| found.value().to_vec())
}

pub fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    attribute(attributes, kind)?
        .first_chunk()
        .map(|bytes| u32::from_ne_bytes(*bytes))
}

pub fn text(attributes: &[u8], kind: u16) -> Option<String> {
    attribute(attributes, kind).map(|bytes| {
        String::from_utf8_lossy(&bytes)
            .trim_end_matches('\0')
            .to_owned()
    })
}

/// Says that devices, addresses or tc filters have changed, and not how: the
/// reader lists them afresh, so a lost message loses nothing.
pub struct Changes(Socket);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_TC,
        ] {
            socket.add_membership(group)?;
        }
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Whether anything has changed since the last call, or does within `patience`.
    pub fn wait(&self, patience: Duration) -> bool {
        let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        let has_changed = poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            timeout,
        )
        .is_ok_and(|ready| ready > 0);
        while has_changed
            && self.0.recv(&mut &mut [0; 1][..], 0).map_or_else(
                |error| error.raw_os_error() == Some(libc::ENOBUFS),
                |_| true,
            )
        {}
        has_changed
    }
}
