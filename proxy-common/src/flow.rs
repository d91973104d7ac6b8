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

use crate::filter::Duties;
use crate::net::{Ip, TCP, Tuple};
use crate::service::{NodeId, PortId};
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

/// The two kinds of key that `flow_index` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Dialled,
    /// The inside and wire forms.
    Translated,
}

impl Form {
    #[inline(always)]
    pub const fn side(self) -> Side {
        match self {
            Self::Dialled => Side::Dialled,
            Self::Inside | Self::Wire => Side::Translated,
        }
    }
}

stored! { 144,
    /// A slot of `flows`.
    pub struct Flow {
        /// Held to fill or empty the slot. Packets of the flow never wait for it.
        pub lock: u32,
        /// Counts the slot's tenants, so that a late reader can tell them apart.
        pub generation: u32,
        /// [`PortId::NONE`] if the client dialled `backend` itself.
        pub service_port: PortId,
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

stored! { 40,
    /// Key of `flow_index`.
    pub struct FlowKey {
        pub first: Ip,
        pub second: Ip,
        pub first_port: u16,
        pub second_port: u16,
        pub protocol: u8,
        /// Zero for a dialled form, whose client is first. A translated form
        /// has its ends sorted: one key serves both directions, and so no
        /// other flow can use the tuple in either.
        pub translated: u8,
        pub _pad: [u8; 2],
    }
}

impl FlowKey {
    /// The key of a packet in `form`, and whether the packet's source is first.
    #[inline(always)]
    pub fn of(tuple: &Tuple, form: Form) -> (Self, bool) {
        let translated = form != Form::Dialled;
        let in_order = !translated || source_precedes(tuple);
        let (source, destination) = (
            (tuple.source.bits(), tuple.source_port),
            (tuple.destination.bits(), tuple.destination_port),
        );
        let (first, second) = if in_order {
            (source, destination)
        } else {
            (destination, source)
        };
        let key = Self {
            first: Ip::from_bits(first.0),
            second: Ip::from_bits(second.0),
            first_port: first.1,
            second_port: second.1,
            protocol: tuple.protocol,
            translated: translated.into(),
            _pad: [0; 2],
        };
        (key, in_order)
    }
}

#[inline(always)]
fn source_precedes(tuple: &Tuple) -> bool {
    let ([one_high, one_low], [other_high, other_low]) =
        (tuple.source.halves(), tuple.destination.halves());
    let (one_port, other_port) = (tuple.source_port, tuple.destination_port);
    if one_port != other_port {
        one_port < other_port
    } else if one_low != other_low {
        one_low < other_low
    } else {
        one_high < other_high
    }
}

stored! { 12,
    /// Value of `flow_index`.
    pub struct FlowRef {
        pub slot: u32,
        pub generation: u32,
        /// A [`Form`].
        pub form: u8,
        /// A request's source is the key's first end.
        pub client_first: u8,
        /// The [`Tallies`](crate::filter::Tallies) that the key counts in.
        pub tallies: u8,
        pub _pad: u8,
    }
}

stored! { 4,
    /// A guess at a [`FlowRef`], which saves the hash lookup when it is right.
    /// It is never cleared: its reader asks the flow in that slot.
    pub struct FlowHint {
        /// Twice the slot, and one more for a wire form.
        pub packed: u32,
    }
}

impl FlowHint {
    #[inline(always)]
    pub fn new(slot: u32, form: Form) -> Self {
        Self {
            packed: slot << 1 | u32::from(form == Form::Wire),
        }
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        self.packed >> 1
    }

    #[inline(always)]
    pub const fn form(self, side: Side) -> Form {
        match side {
            Side::Dialled => Form::Dialled,
            Side::Translated if self.packed & 1 == 0 => Form::Inside,
            Side::Translated => Form::Wire,
        }
    }
}

/// The keys that one flow can have in `flow_index`.
pub const KEYS_PER_FLOW: u32 = 3;

/// The slots that one run of the `sweep` program looks at.
pub const SWEEP_SLOTS: u32 = 64;

/// Where the `adopt` program finds its flow in the frame that it is given.
pub const ADOPTED_FLOW_OFFSET: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::UDP;

    #[test]
    fn a_translated_key_serves_both_directions_and_a_dialled_key_one() {
        for (from, to) in [
            ("10.0.0.1:53", "10.0.0.2:53"),
            ("[fd01::1]:53", "[fd02::1]:53"),
            ("10.0.0.1:9", "10.0.0.1:8"),
        ] {
            let request = Tuple::between(UDP, from.parse().unwrap(), to.parse().unwrap());
            let (key, in_order) = FlowKey::of(&request, Form::Inside);
            assert_eq!(
                FlowKey::of(&request.reversed(), Form::Wire),
                (key, !in_order)
            );
            assert_ne!(
                FlowKey::of(&request, Form::Dialled).0,
                FlowKey::of(&request.reversed(), Form::Dialled).0
            );
        }
    }

    #[test]
    fn a_flow_owns_a_tuple_exactly_when_the_index_would_say_so() {
        let ip = |text: &str| Ip::from(text.parse::<core::net::IpAddr>().unwrap());
        let flow = Flow {
            kind: FlowKind::Forwarded as u8,
            protocol: UDP,
            client: ip("192.0.2.1"),
            frontend: ip("10.96.0.1"),
            backend: ip("10.244.0.1"),
            masquerade: ip("10.0.0.1"),
            client_port: 7,
            inside_port: 7,
            wire_port: 9,
            frontend_port: 53,
            backend_port: 5353,
            ..Flow::default()
        };
        let requests = || Form::ALL.iter().map(|form| flow.request(*form));
        let other_protocol = requests().map(|tuple| Tuple {
            protocol: TCP,
            ..tuple
        });
        for tuple in requests()
            .chain(other_protocol)
            .flat_map(|tuple| [tuple, tuple.reversed()])
        {
            for &form in Form::ALL {
                let (key, client_first) = FlowKey::of(&flow.request(form), form);
                let (asked, source_first) = FlowKey::of(&tuple, form);
                let indexed = (asked == key).then_some(source_first == client_first);
                assert_eq!(
                    flow.is_request(&tuple, form),
                    indexed,
                    "{tuple:?} as {form:?}"
                );
            }
        }
        for (form, flow) in [
            (
                Form::Dialled,
                Flow {
                    superseded: 1,
                    ..flow
                },
            ),
            (
                Form::Inside,
                Flow {
                    kind: FlowKind::Free as u8,
                    ..flow
                },
            ),
            (
                Form::Wire,
                Flow {
                    wire_port: 0,
                    ..flow
                },
            ),
        ] {
            assert_eq!(flow.is_request(&flow.request(form), form), None, "{form:?}");
        }
    }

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
