//! Blocking requests to the kernel's routing and netfilter netlink, and device notifications.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::{
    NLA_F_NESTED, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkSerializable, NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

pub const HEADER_LEN: usize = 16;
/// A dump starts again this often if what it lists keeps changing.
const DUMP_TRIES: usize = 20;

/// One of several requests that are sent together.
pub struct Message {
    pub kind: u16,
    pub flags: u16,
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Commit,
    Abort,
}

pub struct Netlink {
    socket: Socket,
    sequence: u32,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::bind(NETLINK_ROUTE)
    }

    /// For the methods that take encoded messages.
    pub fn open_netfilter() -> io::Result<Self> {
        Self::bind(NETLINK_NETFILTER)
    }

    pub fn open_xfrm() -> io::Result<Self> {
        Self::bind(NETLINK_XFRM)
    }

    /// With the number of the generic family `name`, which is the kind of its messages.
    pub fn open_generic(name: &str) -> io::Result<(Self, u16)> {
        let mut netlink = Self::bind(NETLINK_GENERIC)?;
        let query = [
            vec![libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0],
            string(libc::CTRL_ATTR_FAMILY_NAME as u16, name),
        ];
        let answer = netlink.request_encoded(libc::GENL_ID_CTRL as u16, 0, &query.concat())?;
        let family = answer.and_then(|answer| {
            let id = attribute(answer.get(4..)?, libc::CTRL_ATTR_FAMILY_ID as u16)?;
            Some(u16::from_ne_bytes(*id.first_chunk()?))
        });
        Ok((netlink, family.ok_or(io::ErrorKind::InvalidData)?))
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
        self.request_encoded(message.message_type(), flags, &encode(&message))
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
        let mut answer = None;
        self.exchange(kind, flags | NLM_F_ACK, request, |payload| {
            answer = Some(payload.to_vec())
        })?;
        Ok(answer)
    }

    /// Has the kernel carry out `messages` back to back, and returns the result of the last.
    pub fn request_together(&mut self, messages: &[Message]) -> io::Result<()> {
        let mut bytes = Vec::new();
        for (number, message) in (1..).zip(messages) {
            self.sequence = self.sequence.wrapping_add(1);
            let acknowledge = if number == messages.len() {
                NLM_F_ACK
            } else {
                0
            };
            bytes.extend(self.frame(message.kind, message.flags | acknowledge, &message.payload));
        }
        self.send_and_read(&bytes, |_| ()).map(drop)
    }

    pub fn dump_encoded(&mut self, kind: u16, query: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        for _ in 0..DUMP_TRIES {
            let mut payloads = Vec::new();
            if self.exchange(kind, NLM_F_DUMP, query, |payload| {
                payloads.push(payload.to_vec())
            })? {
                return Ok(payloads);
            }
        }
        Err(io::Error::other("the list kept changing while it was read"))
    }

    /// For a list that is too long to keep in memory, and that changes constantly.
    pub fn dump_each(
        &mut self,
        kind: u16,
        query: &[u8],
        visit: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.exchange(kind, NLM_F_DUMP, query, visit).map(drop)
    }

    /// Sends `messages` to nftables as one transaction, and returns the first error.
    pub fn transact(&mut self, messages: &[Message], ending: Ending) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let subsystem = [0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8];
        let mut bytes = self.frame(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &subsystem);
        for message in messages {
            bytes.extend(self.frame(message.kind, message.flags, &message.payload));
        }
        if ending == Ending::Commit {
            bytes.extend(self.frame(libc::NFNL_MSG_BATCH_END as u16, 0, &subsystem));
        }
        // A transaction must be one datagram, and each of its messages may fail.
        setsockopt(&self.socket, sockopt::SndBufForce, &(bytes.len() + 4096))?;
        setsockopt(&self.socket, sockopt::RcvBufForce, &(1 << 20))?;
        self.socket.set_cap_ack(true)?;
        self.socket.send(&bytes, 0)?;

        // The kernel has done its work by now, and answers only with errors.
        let (mut result, mut datagram) = (Ok(()), Vec::with_capacity(4096));
        loop {
            datagram.clear();
            match self.socket.recv(&mut datagram, libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return result,
                Err(error) => return result.and(Err(error)),
                Ok(_) => {
                    result = result.and(self.read(&datagram, &mut true, &mut |_| ()).map(drop))
                }
            }
        }
    }

    fn frame(&self, kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
        let len = (HEADER_LEN + payload.len()) as u32;
        let kind_and_flags = bytemuck::cast([kind, NLM_F_REQUEST | flags]);
        let header = [len, kind_and_flags, self.sequence, 0];
        [bytemuck::bytes_of(&header), payload].concat()
    }

    /// Returns `false` if the answer was disturbed by a change.
    fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        visit: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        self.sequence = self.sequence.wrapping_add(1);
        self.send_and_read(&self.frame(kind, flags, payload), visit)
    }

    fn send_and_read(&self, bytes: &[u8], mut visit: impl FnMut(&[u8])) -> io::Result<bool> {
        self.socket.send(bytes, 0)?;
        let mut is_whole = true;
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            if self.read(&datagram, &mut is_whole, &mut visit)? {
                return Ok(is_whole);
            }
        }
    }

    /// Shows `visit` the objects in a datagram, and returns whether it ends the answer.
    fn read(
        &self,
        mut rest: &[u8],
        is_whole: &mut bool,
        visit: &mut impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        while let Some(header) = rest.first_chunk::<HEADER_LEN>() {
            let [len, kind_and_flags, sequence, _]: [u32; 4] = bytemuck::pod_read_unaligned(header);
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
            *is_whole &= flags & NLM_F_DUMP_INTR == 0;
            let code = payload
                .first_chunk()
                .map_or(0, |code| i32::from_ne_bytes(*code));
            match kind {
                NLMSG_DONE | NLMSG_ERROR if code < 0 => {
                    return Err(io::Error::from_raw_os_error(-code));
                }
                NLMSG_DONE | NLMSG_ERROR => return Ok(true),
                _ => visit(payload),
            }
        }
        Ok(false)
    }
}

/// An encoded attribute.
pub fn plain(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    let mut bytes = [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    plain(kind | NLA_F_NESTED, &attributes.concat())
}

pub fn big_endian(kind: u16, value: u32) -> Vec<u8> {
    plain(kind, &value.to_be_bytes())
}

pub fn string(kind: u16, value: &str) -> Vec<u8> {
    plain(kind, &[value.as_bytes(), &[0]].concat())
}

fn encode(message: &impl NetlinkSerializable) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// The value of the attribute numbered `kind` among `attributes`.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|found| found.kind() == kind)?;
    let len = found.length().into();
    found.into_inner().get(4..len)
}

pub fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    attribute(attributes, kind)?
        .first_chunk()
        .map(|bytes| u32::from_ne_bytes(*bytes))
}

pub fn text(attributes: &[u8], kind: u16) -> Option<String> {
    attribute(attributes, kind).map(|bytes| {
        String::from_utf8_lossy(bytes)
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
