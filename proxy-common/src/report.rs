//! What the kernel programs tell the agent and the operator.

use crate::net::Tuple;
use crate::service::{Backend, ServicePortId};
use crate::time::{Moment, SECOND};

coded! {
    /// What became of a new connection or a packet. `outcomes` counts each, per CPU.
    pub enum Outcome {
        /// Given a backend on the packet path.
        Translated = 0 as "translated",
        /// Given a backend at `connect()`.
        Shortcut = 1 as "shortcut",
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
        /// Dropped: every flow that could have made room is live.
        FlowTableFull = 8 as "flow_table_full",
        /// Dropped: no source port towards the backend is free.
        PortsExhausted = 9 as "ports_exhausted",
        /// Dropped: the node has no route to the backend, or no address to send from.
        NoRoute = 10 as "no_route",
        /// Answered with an ICMP error: too big for the route to the backend.
        TooBig = 11 as "too_big",
        /// Dropped: the kernel would not let the packet be changed.
        RewriteFailed = 12 as "rewrite_failed",
        /// A refusal was not sent, as too many had been.
        RateLimited = 13 as "rate_limited",
        /// Served, but the client's backend could not be remembered.
        AffinityFull = 14 as "affinity_full",
        /// A SYN was lost, as another connection, such as one that the CNI
        /// masquerades, had its source port. The next SYN gets another.
        PortClash = 15 as "port_clash",
        /// Dropped, for TCP to send again: the flow table is being replaced or handed over.
        Held = 16 as "held",
    }
}

/// The length of `outcomes`, with room for later ones.
pub const OUTCOME_SLOTS: usize = 32;

impl Outcome {
    /// Whether the packet did not go on.
    pub const fn is_drop(self) -> bool {
        !matches!(self, Self::Translated | Self::Shortcut | Self::AffinityFull)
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
        /// As dialled. The source is unknown, and zero, at `connect()`.
        pub tuple: Tuple,
        pub service_port: ServicePortId,
        /// Zero unless one was chosen.
        pub backend: Backend,
        /// An [`Outcome`].
        pub outcome: u8,
        /// The [`Set`](crate::service::Set) that applied.
        pub set: u8,
        pub masquerade: u8,
        pub _pad: [u8; 5],
    }
}
