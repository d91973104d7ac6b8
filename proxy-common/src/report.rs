//! What the kernel programs tell the agent and the operator.

use crate::net::Tuple;
use crate::service::{Backend, ServicePortId};
use crate::time::{Moment, SECOND};

coded! {
    /// What became of a new connection or a packet. `outcomes` counts each, per CPU.
    pub enum Outcome {
        /// Given a backend by the tc path or the conntrack path.
        Translated = 0 as "translated",
        /// Given a backend at `connect()`.
        SocketTranslated = 1 as "shortcut",
        /// Refused: the Service has no usable endpoint.
        NoEndpoints = 2 as "no_endpoints",
        /// Refused: the ClusterIP has no such port.
        UndefinedPort = 3 as "undefined_port",
        /// Dropped: the policy is Local, and this node has no endpoint.
        NoLocalEndpoints = 4 as "no_local_endpoints",
        /// Dropped: the client is outside the load balancer's source ranges.
        SourceRange = 5 as "source_range",
        /// Dropped: the address is in a Service range, and no Service has it.
        UnallocatedAddress = 6 as "unallocated_address",
        /// Dropped: a slot of `backends` is missing.
        MissingBackend = 7 as "missing_backend",
        /// Dropped: a direct connection had to change its port, and the flow table had no place for it.
        FlowTableFull = 8 as "flow_table_full",
        /// Dropped: a direct connection had to change its port, and no other was free.
        PortsExhausted = 9 as "ports_exhausted",
        /// Not counted: the kernel routes. The label stays for dashboards that name it.
        NoRoute = 10 as "no_route",
        /// Dropped: it doesn't fit in the tunnel of direct server return, even as two fragments.
        TooBig = 11 as "too_big",
        /// Dropped: the kernel would not let the packet be changed.
        RewriteFailed = 12 as "rewrite_failed",
        /// Not counted, like `NoRoute`: the kernel limits the rate of refusals.
        RateLimited = 13 as "rate_limited",
        /// Served, but the client's backend could not be remembered.
        AffinityFull = 14 as "affinity_full",
        /// A SYN was lost, as a connection that the tc path couldn't see had its tuple.
        /// The next SYN is left to conntrack.
        PortClash = 15 as "port_clash",
        /// Dropped, for TCP to send again: its flow is being handed over to conntrack.
        Held = 16 as "held",
        /// Served by conntrack, since the flow table had no place for it.
        FlowTableOverflow = 17 as "flow_table_overflow",
        /// Dropped: other packets kept overwriting the decision while netfilter read it.
        DecisionLost = 18 as "decision_lost",
        /// Dropped: another machine sent it to a loopback address.
        Martian = 19 as "martian",
        /// An ICMP redirect about a translated flow was kept from the client.
        RedirectHidden = 20 as "redirect_hidden",
        /// Given another backend, after one had failed.
        Retried = 21 as "retried",
        /// The backend refused, or an ICMP error said that it can't be reached. A retry follows.
        BackendRefused = 22 as "backend_refused",
        /// The client sent its SYN again before the backend had answered. A retry follows.
        BackendSilent = 23 as "backend_silent",
        /// A backend answered after it was given up on. That was kept from the client.
        LateAnswerHidden = 24 as "late_answer_hidden",
        /// Served, but it can't be retried, since too many handshakes are unanswered.
        OpeningsFull = 25 as "openings_full",
        /// A connection went uncounted: `port_counters` was full.
        CountersFull = 26 as "counters_full",
        /// A connection went uncounted: its handshake could not be followed.
        EndingUnknown = 27 as "ending_unknown",
        /// Sent to its backend's node, for direct server return.
        SentToNode = 28 as "sent_to_node",
        /// Dropped: it is for the tunnel's port, and is not a node's packet for such a Service.
        ForeignTunnel = 29 as "foreign_tunnel",
    }
}

/// The length of `outcomes`.
pub const OUTCOME_SLOTS: usize = 32;
/// This slot counts the conntrack path's share of [`Outcome::Translated`].
pub const CONNTRACK_SHARE_SLOT: u32 = 31;
/// The tc path's share. It has its own slot: the difference of two counters could
/// decrease between reads, which a Prometheus counter must not.
pub const TC_SHARE_SLOT: u32 = 30;

impl Outcome {
    /// Whether the packet was refused or dropped.
    pub const fn is_drop(self) -> bool {
        !matches!(
            self,
            Self::Translated
                | Self::SocketTranslated
                | Self::AffinityFull
                | Self::FlowTableOverflow
                | Self::RedirectHidden
                | Self::Retried
                | Self::BackendRefused
                | Self::BackendSilent
                | Self::LateAnswerHidden
                | Self::OpeningsFull
                | Self::CountersFull
                | Self::EndingUnknown
                | Self::SentToNode
        )
    }
}

stored! { 8,
    /// The one value of `trace_lease`.
    pub struct TraceLease {
        /// A tracer keeps renewing this, so tracing ends by itself if it dies.
        pub until: Moment,
        pub enabled: u32,
    }
}

/// The longest that the trace lease is granted for.
pub const TRACE_LEASE: u32 = 5 * SECOND;

stored! { 80,
    /// A record of the `trace` ring buffer.
    pub struct Decision {
        /// The original tuple. The source is unknown, and zero, at `connect()`.
        pub tuple: Tuple,
        pub service_port: ServicePortId,
        /// Zero unless one was chosen.
        pub backend: Backend,
        /// An [`Outcome`].
        pub outcome: u8,
        /// The [`Set`](crate::service::Set) that applied.
        pub set: u8,
        pub masquerade: u8,
        /// The [`Path`](crate::policy::Path) that carried it out.
        pub path: u8,
        /// The [branch](crate::split) that the backend is from.
        pub branch: u8,
        /// How many backends have failed this connection before.
        pub failures: u8,
        /// The scheduler's first choice was an ejected backend.
        pub avoids_ejected: u8,
        pub _pad: u8,
    }
}
