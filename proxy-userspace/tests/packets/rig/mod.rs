//! One node, which the tests take in turns. It has the tc programs on its pods' device,
//! and the conntrack path's rules.
//!
//! ```text
//! pods 244 ── pod (tap) ── node ── uplink (tap) ── LAN 1, backends 245
//! ```
//!
//! Subnet `n` is `10.n.0.0/24` and `fd00:n::/64`.

mod connection;
mod namespace;
mod net;
mod node;
mod packet;
mod service;
mod tap;
mod traffic;

use std::sync::{LazyLock, Mutex, PoisonError};

pub use connection::Connection;
pub use namespace::{ip, private_pins};
pub use net::{Net, Port};
pub use node::{FLOWS, Node, options};
pub use packet::{ACK, FIN, Kind, Packet, RST, SYN, framed, icmp, ip_packet, new_id};
pub use proxy_userspace::datapath::Program::{self, Egress, Ingress};
pub use service::Service;
pub use traffic::Verdict;

/// Runs `test` once for each family, on a node with no Service and no flow.
pub fn each_family(test: impl Fn(&mut Node, Net)) {
    each_case([()], |node, net, ()| test(node, net));
}

/// The same, for each of `cases`.
pub fn each_case<C: Clone + std::fmt::Debug>(
    cases: impl IntoIterator<Item = C>,
    test: impl Fn(&mut Node, Net, C),
) {
    for case in cases {
        for net in Net::ALL {
            println!("{net:?}, {case:?}");
            with_node(|node| test(node, net, case.clone()));
        }
    }
}

/// Runs `test` once.
pub fn with_node(test: impl FnOnce(&mut Node)) {
    // Loading the programs takes longer than all but a few tests.
    static NODE: LazyLock<Mutex<Node>> = LazyLock::new(|| Node::start().into());
    let mut node = NODE.lock().unwrap_or_else(PoisonError::into_inner);
    node.namespace.join();
    node.reset();
    test(&mut node);
}
