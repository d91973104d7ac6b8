//! Both ends of a connection through the node.

use std::net::SocketAddr;

use super::{ACK, Kind, Node, Packet};

#[derive(Clone, Debug)]
pub struct Connection {
    /// The first packet, as the client sent it.
    pub dialled: Packet,
    /// The same, as the backend got it.
    pub seen: Packet,
}

impl Connection {
    /// Sends the first packet.
    #[track_caller]
    pub fn begin(node: &Node, kind: Kind, client: SocketAddr, frontend: SocketAddr) -> Self {
        let dialled = Packet::first(kind, client, frontend);
        Self {
            seen: node.forward(&dialled),
            dialled,
        }
    }

    #[track_caller]
    pub fn open(node: &Node, kind: Kind, client: SocketAddr, frontend: SocketAddr) -> Self {
        let connection = Self::begin(node, kind, client, frontend);
        connection.complete(node);
        connection
    }

    /// Sends the rest of the handshake.
    #[track_caller]
    pub fn complete(&self, node: &Node) {
        self.server_sends(node, super::SYN | ACK);
        self.client_sends(node, ACK);
    }

    pub fn request(&self, flags: u8) -> Packet {
        let answer = self.dialled.answer();
        Packet {
            flags,
            seq: answer.ack,
            ack: answer.seq + 1,
            ..self.dialled.clone()
        }
    }

    pub fn reply(&self, flags: u8) -> Packet {
        let answer = self.seen.answer();
        Packet {
            flags,
            seq: answer.seq + u32::from(flags & super::SYN == 0),
            ..answer
        }
    }

    /// Asserts that it reaches the backend as the first packet did.
    #[track_caller]
    pub fn client_sends(&self, node: &Node, flags: u8) {
        assert_eq!(node.forward(&self.request(flags)).ends(), self.seen.ends());
    }

    /// Asserts that it reaches the client from the address that was dialled.
    #[track_caller]
    pub fn server_sends(&self, node: &Node, flags: u8) {
        assert_eq!(
            node.forward(&self.reply(flags)).ends(),
            (self.dialled.to, self.dialled.from)
        );
    }

    #[track_caller]
    pub fn assert_works(&self, node: &Node) {
        self.server_sends(node, ACK);
        self.client_sends(node, ACK);
    }
}
