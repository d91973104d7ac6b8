//! Hearing of each connection that conntrack takes on.

use std::{io, thread};

use anyhow::{Context, Result, ensure};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::sync::mpsc;

use super::netlink::{Conntrack, Translation, read_entry};
use crate::datapath::sysctl::parameter;
use crate::network::netlink::HEADER_LEN;

const NFGENMSG_LEN: usize = 4;
/// The kernel doubles it. That holds several thousand events.
const SOCKET_BYTES: usize = 4 << 20;
const QUEUE_LENGTH: usize = 1024;

/// Each new connection that has ports, or `None` where some were lost.
///
/// The kernel reports a connection once its first packet has passed every NAT rule. A reader that
/// falls behind loses events, and never holds up a packet.
pub fn new_connections() -> Result<mpsc::Receiver<Option<Translation>>> {
    (Conntrack::open().and_then(|mut conntrack| conntrack.ping()))
        .context("can't reach conntrack, which needs nf_conntrack_netlink and CAP_NET_ADMIN")?;
    ensure!(
        parameter("events").is_some_and(|setting| setting != 0),
        "conntrack reports no events: set net.netfilter.nf_conntrack_events to 2"
    );
    let socket = subscribe().context("can't subscribe to conntrack's events")?;
    let (sender, connections) = mpsc::channel(QUEUE_LENGTH);
    thread::Builder::new()
        .name("conntrack".into())
        .spawn(move || forward(&socket, &sender))?;
    Ok(connections)
}

fn subscribe() -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    socket.add_membership(libc::NFNLGRP_CONNTRACK_NEW as u32)?;
    setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BYTES)?;
    Ok(socket)
}

fn forward(socket: &Socket, sender: &mpsc::Sender<Option<Translation>>) {
    let mut datagram = Vec::with_capacity(4096);
    loop {
        datagram.clear();
        let flow = match socket.recv(&mut datagram, 0) {
            Ok(_) => match (datagram.get(HEADER_LEN + NFGENMSG_LEN..)).and_then(read_entry) {
                Some(entry) => Some(entry.flow),
                None => continue,
            },
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => None,
            Err(error) => return tracing::error!("can't read conntrack's events: {error}"),
        };
        if sender.blocking_send(flow).is_err() {
            return;
        }
    }
}
