//! The connections that the tc path translates, and when they end.
//!
//! A request has two forms. Routing and netfilter see only the second.
//!
//! ```text
//! original     client -> frontend   as the pod sends it
//! translated   client -> backend    after DNAT
//! ```

mod bucket;
mod marker;

pub use self::bucket::{Bucket, Insertion, Place, WAYS, bpf_spin_lock, has_tag};
pub use self::marker::{MARKERS, Marker, MarkerKey};
use crate::net::{Ip, TCP, Tuple};
use crate::service::{NodeId, ServicePortId};
use crate::tcp::{self, Segment, TcpState, Tracker};
use crate::time::{Moment, SECOND};

coded! {
    pub enum Form {
        Original = 0 as "original",
        Translated = 1 as "translated",
    }
}

stored! { 104,
    /// One connection, in both directions.
    pub struct Flow {
        /// [`ServicePortId::NONE`] if the client connected to `backend` itself.
        pub service_port: ServicePortId,
        pub client: Ip,
        pub frontend: Ip,
        pub backend: Ip,
        pub client_port: u16,
        pub frontend_port: u16,
        pub backend_port: u16,
        /// The source port after translation. It differs from `client_port` only for a
        /// direct connection whose tuple a Service's flow already had.
        pub translated_port: u16,
        pub node: NodeId,
        pub opened: Moment,
        pub last_seen: Moment,
        /// The epoch when a UDP flow last checked its backend.
        pub epoch: u32,
        /// For UDP, `server_sent` says that there has been a reply.
        pub tcp: Tracker,
        /// The index of the bridge that the client is on, or zero.
        pub bridge: u32,
        pub protocol: u8,
        /// An [`Ownership`].
        pub ownership: u8,
        /// Set while the flow counts in `loads`.
        pub counted: u8,
        /// It has only its replies. Its client has connected again from the same port, or
        /// it is being handed to conntrack.
        pub superseded: u8,
    }
}

coded! {
    /// Whether a new TCP flow is alone on its translated tuple. A direct connection
    /// whose socket the tc path can't see, as in a virtual machine, may have it too.
    pub enum Ownership {
        Presumed = 0 as "presumed",
        /// A closed flow of ours had the tuple last, so whatever comes back is ours.
        Inherited = 1 as "inherited",
        /// Another connection's packets have come back on it. They pass unchanged,
        /// and the client's next SYN is left to conntrack.
        Contested = 2 as "contested",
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
    /// The longest that a [`Moment`] can measure, less a safety margin.
    pub const LONGEST: u32 = 20 * 86_400;

    /// How long a UDP flow's [`Marker`] lasts, in milliseconds. No marker lasts longer.
    #[inline(always)]
    pub fn marker_lifetime(&self) -> u32 {
        // Unless we set it, conntrack uses the node's own timeout. This is old kernels' default.
        const KERNEL_UDP_STREAM: u32 = 180;
        let seconds = self.udp.max(self.udp_stream).max(KERNEL_UDP_STREAM);
        seconds.wrapping_mul(SECOND)
    }
}

/// A UDP flow that is still answered this long after it began is a stream.
const UDP_STREAM_AGE: u32 = 2 * SECOND;
/// How far another CPU's reading of the clock may be ahead of this one's.
const CLOCK_SKEW: u32 = SECOND;

impl Flow {
    /// A request in the given form.
    #[inline(always)]
    pub fn request(&self, form: Form) -> Tuple {
        let (source_port, destination, destination_port) = match form {
            Form::Original => (self.client_port, self.frontend.bits(), self.frontend_port),
            Form::Translated => (self.translated_port, self.backend.bits(), self.backend_port),
        };
        Tuple::new(
            self.protocol,
            (self.client, source_port),
            (Ip::from_bits(destination), destination_port),
        )
    }

    /// Whether `request` is this flow's, in the given form.
    #[inline(always)]
    pub fn has(&self, request: &Tuple, form: Form) -> bool {
        let own = self.request(form);
        (form == Form::Translated || self.superseded == 0)
            && self.protocol == request.protocol
            && request.goes(own.from(), own.to())
    }

    #[inline(always)]
    pub const fn ownership(&self) -> Ownership {
        Ownership::from_code(self.ownership)
    }

    #[inline(always)]
    pub const fn is_answered(&self) -> bool {
        self.tcp.server_sent != 0
    }

    #[inline(always)]
    pub const fn is_closed(&self) -> bool {
        self.protocol == TCP && matches!(self.tcp.state(), TcpState::TimeWait | TcpState::Reset)
    }

    /// Whether this is an open TCP connection, or a UDP stream.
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

    /// How long the flow outlasts its last packet: as long as conntrack's would.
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

    /// Nothing sweeps the table, so this stays true for as long as the clock allows.
    #[inline(always)]
    pub const fn is_expired(&self, now: Moment, timeouts: &Timeouts) -> bool {
        let idle = now.millis.wrapping_sub(self.last_seen.millis);
        idle.wrapping_add(CLOCK_SKEW) > self.timeout(timeouts) + CLOCK_SKEW
    }

    /// Whether the flow was made for this very SYN, a moment ago.
    #[inline(always)]
    pub fn is_first_syn(&self, syn: &Segment, now: Moment) -> bool {
        self.opened == now
            && self.tcp.after_syn == syn.seq.wrapping_add(1)
            && !self.is_answered()
            && self.ownership() != Ownership::Contested
    }

    /// The Service port whose count in `loads` is now too high by one, or none.
    #[inline(always)]
    pub const fn take_count_if_closed(&mut self) -> ServicePortId {
        if self.counted == 0 || !self.is_closed() {
            return ServicePortId::NONE;
        }
        self.counted = 0;
        self.service_port
    }

    /// Notes a packet from the client. A UDP packet's `segment` is all zeros.
    #[inline(always)]
    pub fn client_sends(&mut self, segment: &Segment, now: Moment) {
        // A SYN is no sign that the connection before it is alive.
        if !(tcp::opens(segment.flags) && self.is_live()) {
            self.last_seen = now;
        }
        if self.protocol == TCP {
            self.tcp.client_sends(segment);
        }
    }

    /// Notes a packet from the backend, unless it belongs to another connection on the
    /// same tuple. Returns whether it is this flow's.
    #[inline(always)]
    pub fn backend_sends(&mut self, segment: &Segment, now: Moment) -> bool {
        if self.protocol != TCP {
            self.tcp.server_sent = 1;
        } else if tcp::opens(segment.flags) {
            return false;
        } else if self.is_answered()
            || self.ownership() == Ownership::Inherited
            || self.tcp.is_answered_by(segment)
        {
            self.tcp.server_sends(segment);
        } else {
            self.ownership = Ownership::Contested as u8;
            return false;
        }
        self.last_seen = now;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::UDP;

    const DAY: u32 = 86_400 * SECOND;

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
        flow.last_seen = flow.opened.plus(SECOND);
        assert!(!flow.is_live());
        flow.last_seen = flow.opened.plus(30 * DAY);
        assert!(flow.is_live());
    }

    #[test]
    fn a_flow_expires_at_its_timeout_and_stays_expired() {
        let flow = Flow {
            protocol: UDP,
            ..Flow::default()
        };
        let is_expired = |idle| flow.is_expired(flow.last_seen.plus(idle), &Timeouts::KUBE_PROXY);
        let slightly_earlier = u32::MAX - 4;
        assert!(!is_expired(30 * SECOND) && !is_expired(slightly_earlier));
        assert!(is_expired(30 * SECOND + 1) && is_expired(45 * DAY));
    }
}
