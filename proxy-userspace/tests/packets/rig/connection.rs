//! Both ends of a connection through the node.

use std::net::SocketAddr;

use super::{ACK, FIN, Kind, Node, Packet, Port, SYN};

#[derive(Clone, Debug)]
pub struct Connection {
    /// The first packet, as the client sent it.
    pub original: Packet,
    /// The same, as the backend got it.
    pub translated: Packet,
    /// Its packets cross the whole node, and not only the tc programs.
    is_routed: bool,
}

impl Connection {
    /// Sends the first packet to the tc programs.
    #[track_caller]
    pub fn begin_with(node: &Node, original: Packet) -> Self {
        Self {
            translated: node.translate(&original),
            original,
            is_routed: false,
        }
    }

    #[track_caller]
    pub fn begin(node: &Node, kind: Kind, client: SocketAddr, frontend: SocketAddr) -> Self {
        Self::begin_with(node, Packet::first(kind, client, frontend))
    }

    #[track_caller]
    pub fn open(node: &Node, kind: Kind, client: SocketAddr, frontend: SocketAddr) -> Self {
        let connection = Self::begin(node, kind, client, frontend);
        connection.complete(node);
        connection
    }

    /// Opens one through the whole node, to a backend behind `exit`.
    #[track_caller]
    pub fn open_routed(node: &Node, original: Packet, exit: Port) -> Self {
        let connection = Self {
            translated: node.route(&original, exit),
            original,
            is_routed: true,
        };
        connection.complete(node);
        connection
    }

    /// Sends the rest of the handshake.
    #[track_caller]
    pub fn complete(&self, node: &Node) {
        self.server_sends(node, SYN | ACK);
        self.client_sends(node, ACK);
    }

    #[track_caller]
    pub fn close(&self, node: &Node) {
        self.client_sends(node, FIN | ACK);
        self.server_sends(node, FIN | ACK);
    }

    pub fn request(&self, flags: u8) -> Packet {
        let answer = self.original.answer();
        Packet {
            flags,
            seq: answer.ack,
            ack: answer.seq + 1,
            ..self.original.clone()
        }
    }

    pub fn reply(&self, flags: u8) -> Packet {
        let answer = self.translated.answer();
        Packet {
            flags,
            seq: answer.seq + u32::from(flags & SYN == 0),
            ..answer
        }
    }

    #[track_caller]
    fn assert_arrives(&self, node: &Node, packet: &Packet, ends: (SocketAddr, SocketAddr)) {
        let arrived = if self.is_routed {
            node.route(packet, Port::towards(ends.1))
        } else {
            node.translate(packet)
        };
        assert_eq!(arrived.ends(), ends);
    }

    /// Asserts that it reaches the backend as the first packet did.
    #[track_caller]
    pub fn client_sends(&self, node: &Node, flags: u8) {
        self.assert_arrives(node, &self.request(flags), self.translated.ends());
    }

    /// Asserts that it reaches the client from the original destination.
    #[track_caller]
    pub fn server_sends(&self, node: &Node, flags: u8) {
        self.assert_arrives(node, &self.reply(flags), self.original.answer().ends());
    }

    #[track_caller]
    pub fn assert_works(&self, node: &Node) {
        self.server_sends(node, ACK);
        self.client_sends(node, ACK);
    }
}
