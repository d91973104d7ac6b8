//! Translated connections, and when they end.
//!
//! A request has up to three forms on a node:
//!
//! ```text
//! dialled   client -> frontend   as it enters
//! inside    client -> backend    as routing and netfilter see it
//! wire      node   -> backend    as it leaves, if it is masqueraded
//! ```
//!
//! A [`Flow`] fills one slot of the `flows` array, and `flow_index` leads from
//! each form to that slot. Both directions therefore live and die together.

mod index;

pub use self::index::{FlowHint, FlowKey, FlowRef, KEYS_PER_FLOW, Side};
use crate::filter::Duties;
use crate::net::{Ip, TCP, Tuple};
use crate::service::{NodeId, ServicePortId};
use crate::tcp::{TcpState, Tracker};
use crate::time::{Moment, SECOND};

coded! {
    pub enum FlowKind {
        /// The slot is empty.
        Free = 0 as "free",
        /// From a pod or from outside: translated at ingress, reversed at egress.
        Forwarded = 1 as "forwarded",
        /// From one of the node's own sockets, by way of the loopback device.
        Host = 2 as "host",
        /// Not a Service's, and first seen at egress. It is kept to reserve
        /// its tuple, or to move it off one that is taken.
        Outgoing = 3 as "outgoing",
    }
}

coded! {
    pub enum Form {
        Dialled = 0 as "dialled",
        Inside = 1 as "inside",
        Wire = 2 as "wire",
    }
}

stored! { 144,
    /// A slot of `flows`.
    pub struct Flow {
        /// Held to fill or empty the slot. Packets of the flow never wait for it.
        pub lock: u32,
        /// Counts the slot's tenants, so that a late reader can tell them apart.
        pub generation: u32,
        /// [`ServicePortId::NONE`] if the client dialled `backend` itself.
        pub service_port: ServicePortId,
        pub client: Ip,
        pub frontend: Ip,
        pub backend: Ip,
        /// The node's address that stands in for the client's.
        pub masquerade: Ip,
        pub client_port: u16,
        pub frontend_port: u16,
        pub backend_port: u16,
        /// The source port of the inside form: the client's, unless that clashed.
        pub inside_port: u16,
        /// The source port of the wire form, or zero. It is this wide for the
        /// sake of an atomic update.
        pub wire_port: u32,
        pub node: NodeId,
        pub opened: Moment,
        pub last_seen: Moment,
        /// The epoch when a UDP flow last checked its backend.
        pub epoch: u32,
        /// Set while the flow counts in `loads`.
        pub counted: u32,
        /// For UDP, `server_sent` says that there has been a reply.
        pub tcp: Tracker,
        /// The bridge that the client is on, or zero, and its address.
        pub bridge: u32,
        pub bridge_mac: [u8; 6],
        pub protocol: u8,
        /// A [`FlowKind`].
        pub kind: u8,
        /// The request takes its wire form at egress.
        pub masquerades: u8,
        /// A [`Tenure`].
        pub tenure: u8,
        /// A newer connection has taken its dialled form.
        pub superseded: u8,
        pub _pad: u8,
    }
}

coded! {
    /// What is known of a new TCP flow's right to its translated tuple. The
    /// tuple may belong to a connection that was never translated.
    pub enum Tenure {
        Presumed = 0 as "presumed",
        /// A closed flow of ours held it last, so whatever comes back is ours.
        Inherited = 1 as "inherited",
        /// Another connection's packets have come back on it. They pass
        /// unchanged, and the client's next SYN gets another port.
        Contested = 2 as "contested",
        /// The same, of its wire form alone.
        WireContested = 3 as "contested on the wire",
    }
}

stored! { 16,
    /// The timeouts that kube-proxy's `conntrack` settings cover, in seconds.
    pub struct Timeouts {
        pub established: u32,
        pub half_closed: u32,
        pub udp: u32,
        pub udp_stream: u32,
    }
}

impl Timeouts {
    pub const KUBE_PROXY: Self = Self {
        established: 86_400,
        half_closed: 3600,
        udp: 30,
        udp_stream: 120,
    };
    /// The longest that a [`Moment`] can measure, with room to spare.
    pub const LONGEST: u32 = 20 * 86_400;
}

/// A UDP flow that is still answered this long after it began is a stream.
const UDP_STREAM_AGE: u32 = 2 * SECOND;

impl Flow {
    #[inline(always)]
    pub const fn kind(&self) -> FlowKind {
        FlowKind::from_code(self.kind)
    }

    /// A request in the given form.
    #[inline(always)]
    pub fn request(&self, form: Form) -> Tuple {
        let (source, source_port) = match form {
            Form::Dialled => (self.client.bits(), self.client_port),
            // The node's own packets skip routing, and have their last form at once.
            Form::Inside if self.kind() == FlowKind::Host => {
                (self.masquerade.bits(), self.inside_port)
            }
            Form::Inside => (self.client.bits(), self.inside_port),
            Form::Wire => (self.masquerade.bits(), self.wire_port as u16),
        };
        let (destination, destination_port) = match form {
            Form::Dialled => (self.frontend.bits(), self.frontend_port),
            Form::Inside | Form::Wire => (self.backend.bits(), self.backend_port),
        };
        Tuple::new(
            self.protocol,
            (Ip::from_bits(source), source_port),
            (Ip::from_bits(destination), destination_port),
        )
    }

    #[inline(always)]
    pub const fn tenure(&self) -> Tenure {
        Tenure::from_code(self.tenure)
    }

    /// Whether `tuple` is a request or a reply in `form`, if it is either. This
    /// is what `flow_index` would say of it.
    #[inline(always)]
    pub fn is_request(&self, tuple: &Tuple, form: Form) -> Option<bool> {
        let has_form = match form {
            Form::Dialled => self.superseded == 0,
            Form::Inside => true,
            Form::Wire => self.wire_port != 0,
        };
        if !has_form || self.kind() == FlowKind::Free || self.protocol != tuple.protocol {
            return None;
        }
        let request = self.request(form);
        if tuple.goes(request.from(), request.to()) {
            return Some(true);
        }
        (form != Form::Dialled && tuple.goes(request.to(), request.from())).then_some(false)
    }

    /// The packets in `form` that a hook must change, or must see.
    #[inline(always)]
    pub fn duties(&self, form: Form) -> Duties {
        let (none, is_forwarded) = (Duties::default(), self.kind() == FlowKind::Forwarded);
        match form {
            Form::Dialled => Duties {
                request_in: is_forwarded,
                request_out: !is_forwarded,
                ..none
            },
            // A request that comes in already in this form is another connection's.
            Form::Inside if is_forwarded => Duties {
                request_in: true,
                reply_in: self.bridge != 0,
                request_out: self.masquerades != 0,
                reply_out: true,
            },
            // And so is one that goes out in these, unless by way of loopback.
            Form::Inside => Duties {
                reply_in: true,
                request_out: true,
                reply_out: true,
                ..none
            },
            Form::Wire => Duties {
                reply_in: true,
                request_out: true,
                ..none
            },
        }
    }

    #[inline(always)]
    pub const fn is_answered(&self) -> bool {
        self.tcp.server_sent != 0
    }

    #[inline(always)]
    pub const fn is_closed(&self) -> bool {
        self.protocol == TCP && matches!(self.tcp.state(), TcpState::TimeWait | TcpState::Reset)
    }

    /// Whether the flow may never be evicted to make room.
    #[inline(always)]
    pub const fn is_live(&self) -> bool {
        if self.protocol == TCP {
            matches!(
                self.tcp.state(),
                TcpState::Established | TcpState::HalfClosed
            )
        } else {
            // Once a flow is 24 days old, its start seems to lie ahead.
            let age = self.last_seen.millis.wrapping_sub(self.opened.millis);
            self.is_answered() && age.wrapping_add(UDP_STREAM_AGE) > 2 * UDP_STREAM_AGE
        }
    }

    /// How long the flow outlasts its last packet: as long as netfilter's would.
    #[inline(always)]
    pub const fn timeout(&self, timeouts: &Timeouts) -> u32 {
        let seconds = if self.protocol == TCP {
            match self.tcp.state() {
                TcpState::SynSent | TcpState::TimeWait => 120,
                TcpState::SynReceived => 60,
                TcpState::Established => timeouts.established,
                TcpState::HalfClosed => timeouts.half_closed,
                TcpState::Reset => 10,
            }
        } else if self.is_live() {
            timeouts.udp_stream
        } else {
            timeouts.udp
        };
        seconds.wrapping_mul(SECOND)
    }

    #[inline(always)]
    pub const fn is_expired(&self, now: Moment, timeouts: &Timeouts) -> bool {
        now.since(self.last_seen) > self.timeout(timeouts)
    }
}

/// The slots that one run of the `sweep` program looks at.
pub const SWEEP_SLOTS: u32 = 64;

/// Where the `adopt` program finds its flow in the frame that it is given.
pub const ADOPTED_FLOW_OFFSET: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::UDP;

    #[test]
    fn a_udp_flow_is_live_only_once_it_is_an_answered_stream() {
        let mut flow = Flow {
            protocol: UDP,
            ..Flow::default()
        };
        flow.last_seen = flow.opened.plus(5 * SECOND);
        assert_eq!(
            (flow.is_live(), flow.timeout(&Timeouts::KUBE_PROXY)),
            (false, 30 * SECOND)
        );
        flow.tcp.server_sent = 1;
        assert_eq!(
            (flow.is_live(), flow.timeout(&Timeouts::KUBE_PROXY)),
            (true, 120 * SECOND)
        );
        assert!(!flow.is_expired(flow.last_seen.plus(120 * SECOND), &Timeouts::KUBE_PROXY));
        assert!(flow.is_expired(flow.last_seen.plus(121 * SECOND), &Timeouts::KUBE_PROXY));
        flow.last_seen = flow.opened.plus(SECOND);
        assert!(!flow.is_live());
        flow.last_seen = flow.opened.plus(30 * 86_400 * SECOND);
        assert!(flow.is_live());
    }
}
