//! The connections of all three paths, in one form.

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use proxy_common::flow::{Flow, Form};
use proxy_common::net::{TCP, Tuple, UDP};
use proxy_common::policy::Path;
use proxy_common::service::{NodeId, PeerRequest, ServicePortId};
use proxy_common::tcp::TcpState;
use proxy_common::time::SECOND;

use super::conntrack::{self, Conntrack, Entry, Frontends};
use super::{Maps, sockets};
use crate::datapath;

pub struct Connection {
    pub path: Path,
    /// [`ServicePortId::NONE`] for a direct connection whose source port the tc path changed.
    pub service_port: ServicePortId,
    pub original: Tuple,
    pub translated: Tuple,
    /// The backend's node. Conntrack doesn't record it.
    pub node: Option<NodeId>,
    pub state: &'static str,
    pub is_closed: bool,
    pub age_seconds: Option<u32>,
    pub idle_seconds: Option<u32>,
}

impl Connection {
    pub fn is_open_to_a_service(&self) -> bool {
        self.service_port != ServicePortId::NONE && !self.is_closed
    }

    pub fn frontend(&self) -> SocketAddr {
        SocketAddr::new(
            self.original.destination.into(),
            self.original.destination_port,
        )
    }

    pub fn backend(&self) -> SocketAddr {
        SocketAddr::new(
            self.translated.destination.into(),
            self.translated.destination_port,
        )
    }
}

pub fn scan_tc(maps: &Maps, mut visit: impl FnMut(Connection)) -> Result<()> {
    Ok(maps.scan_flows(|flow| visit(from_flow(&flow)))?)
}

/// Those of the socket and conntrack paths. An entry counts as a Service's if an open socket on the
/// socket path sends it, or if it translates an address that is a frontend now.
pub fn scan_conntrack(maps: &Maps, mut visit: impl FnMut(Connection)) -> Result<()> {
    maps.require_node_namespace()?;
    let (mut frontends, timeouts) = (Frontends::new(maps)?, Timeouts::read());
    let sockets = sockets::by_request(maps)?;
    let each = |entry: Entry| {
        let request = entry.flow.original;
        if let Some(PeerRequest {
            frontend: asked,
            service_port,
            ..
        }) = sockets.get(&request)
        {
            visit(Connection {
                path: Path::Socket,
                original: Tuple::new(TCP, request.from(), (asked.address, asked.port)),
                ..from_entry(&entry, *service_port, &timeouts)
            });
        } else if entry.flow.changes_destination()
            && let Some(frontend) = frontends.of(&entry)?
        {
            visit(from_entry(&entry, frontend.service_port, &timeouts));
        }
        Ok(())
    };
    let scanned = Conntrack::open().and_then(|mut conntrack| conntrack.scan(None, each));
    scanned.context("can't read conntrack")
}

fn from_flow(flow: &Flow) -> Connection {
    // Another CPU's clock may be a little ahead, which wraps around.
    let seconds_since = |moment| {
        datapath::now()
            .plus(SECOND)
            .since(moment)
            .saturating_sub(SECOND)
            / SECOND
    };
    Connection {
        path: Path::Tc,
        service_port: flow.service_port,
        original: flow.request(Form::Original),
        translated: flow.request(Form::Translated),
        node: Some(flow.node),
        state: match flow.protocol {
            TCP => flow.tcp.state().name(),
            _ => datagram_state(flow.is_answered(), flow.is_live()),
        },
        is_closed: flow.is_closed(),
        age_seconds: Some(seconds_since(flow.opened)),
        idle_seconds: Some(seconds_since(flow.last_seen)),
    }
}

fn from_entry(entry: &Entry, service_port: ServicePortId, timeouts: &Timeouts) -> Connection {
    let age = |nanos| {
        (UNIX_EPOCH + Duration::from_nanos(nanos))
            .elapsed()
            .unwrap_or_default()
    };
    Connection {
        path: Path::Conntrack,
        service_port,
        original: entry.flow.original,
        translated: entry.flow.translated,
        node: None,
        state: match entry.tcp_state {
            Some(state) => tcp_state(state).0.name(),
            None => datagram_state(entry.is_answered, entry.is_assured),
        },
        is_closed: !entry.is_open(),
        age_seconds: entry.started.map(|nanos| age(nanos).as_secs() as u32),
        idle_seconds: timeouts.idle_seconds(entry),
    }
}

fn datagram_state(is_answered: bool, is_stream: bool) -> &'static str {
    match (is_answered, is_stream) {
        (true, true) => "stream",
        (true, false) => "answered",
        (false, _) => "unanswered",
    }
}

/// By `enum tcp_conntrack`: the nearest of our states, and the name of conntrack's timeout.
const TCP_STATES: [(TcpState, &str); 9] = [
    (TcpState::SynSent, "syn_sent"),
    (TcpState::SynSent, "syn_sent"),
    (TcpState::SynReceived, "syn_recv"),
    (TcpState::Established, "established"),
    (TcpState::HalfClosed, "fin_wait"),
    (TcpState::HalfClosed, "close_wait"),
    (TcpState::TimeWait, "last_ack"),
    (TcpState::TimeWait, "time_wait"),
    (TcpState::Reset, "close"),
];

fn tcp_state(code: u8) -> (TcpState, usize) {
    let index = Some(usize::from(code)).filter(|index| *index < TCP_STATES.len());
    let index = index.unwrap_or(0);
    (TCP_STATES[index].0, index)
}

/// Conntrack's timeouts in seconds. It doesn't record an entry's last packet, but each packet
/// sets the time left to one of these.
struct Timeouts {
    tcp: [Option<u32>; TCP_STATES.len()],
    /// Applies instead, if it is shorter, while data waits for an acknowledgement.
    tcp_unacknowledged: Option<u32>,
    udp: Option<u32>,
    udp_stream: Option<u32>,
}

impl Timeouts {
    fn read() -> Self {
        Self {
            tcp: TCP_STATES.map(|(_, name)| conntrack::parameter(&format!("tcp_timeout_{name}"))),
            tcp_unacknowledged: conntrack::parameter("tcp_timeout_unacknowledged"),
            udp: conntrack::parameter("udp_timeout"),
            udp_stream: conntrack::parameter("udp_timeout_stream"),
        }
    }

    fn idle_seconds(&self, entry: &Entry) -> Option<u32> {
        let candidates = match entry.tcp_state {
            Some(state) => [self.tcp[tcp_state(state).1], self.tcp_unacknowledged],
            None if entry.flow.original.protocol != UDP => return None,
            None if entry.is_assured => [self.udp_stream, None],
            None => [self.udp, None],
        };
        shortest_idle(candidates, entry.seconds_left)
    }
}

/// The kernel rounds the time left down, so a second less than the timeout means no idle time.
fn shortest_idle(timeouts: [Option<u32>; 2], seconds_left: u32) -> Option<u32> {
    let timeouts = timeouts.into_iter().flatten();
    let idle = timeouts.filter_map(|timeout| timeout.checked_sub(seconds_left));
    Some(idle.min()?.saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_follows_from_the_timeout_that_the_last_packet_set() {
        let idle = |left| shortest_idle([Some(86_400), Some(300)], left);
        assert_eq!([idle(86_400), idle(86_399), idle(299)], [Some(0); 3]);
        assert_eq!([idle(86_339), idle(239)], [Some(60); 2]);
        // The timeout was lowered since.
        assert_eq!(idle(431_000), None);
    }
}
