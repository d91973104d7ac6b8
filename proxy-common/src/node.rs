//! What the kernel programs know of the node that they run on.

use crate::flow::Timeouts;
use crate::net::{Ip, Subnet};
use crate::service::NodeId;
use crate::time::{Moment, SECOND};

/// The loopback device has this index in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// The number of sidecar ports that the socket hook looks for.
pub const MESH_PORTS: usize = 4;

stored! { 112,
    /// The one value of `settings`.
    pub struct Settings {
        pub pods_v4: Subnet,
        pub pods_v6: Subnet,
        /// Identifies the node's own network namespace.
        pub host_netns_cookie: u64,
        /// Outbound ports of mesh sidecars, ended by a zero.
        pub mesh_ports: [u16; MESH_PORTS],
        pub timeouts: Timeouts,
        /// Not read. Layout 1 had a port range here, and the fields below keep their places.
        pub _unused: [u8; 4],
        /// Pods are told by [`Device::leads_to_pods`], not by their address.
        pub detect_by_device: u8,
        pub masquerade_all: u8,
        /// The socket path serves only the node's own namespace.
        pub socket_host_only: u8,
        /// The kernel's file system clients lose their server's address
        /// if a socket hook changes it, as they do before Linux 6.6.
        pub socket_spares_mounts: u8,
        /// NodePorts are served on a local address that `node_addrs` doesn't list.
        pub node_ports_everywhere: u8,
        /// `--tc-lb off`, for the commands. The programs go by [`Device::takes_flows`].
        pub tc_off: u8,
        /// The programs keep [counters](crate::counters).
        pub keeps_counters: u8,
        pub _pad: [u8; 5],
    }
}

coded! {
    /// What local-traffic detection says of a client.
    pub enum Source {
        /// No detection is configured for the family.
        Unknown = 0 as "unknown",
        Pod = 1 as "pod",
        NotPod = 2 as "not a pod",
    }
}

impl Settings {
    /// `from_pod_device`: the client's packet came in by a device that leads to pods.
    #[inline(always)]
    pub fn detect(&self, client: Ip, from_pod_device: bool) -> Source {
        let pods = if client.is_v4() {
            &self.pods_v4
        } else {
            &self.pods_v6
        };
        let is_pod = if self.detect_by_device != 0 {
            from_pod_device
        } else if pods.is_set() {
            pods.contains(client)
        } else {
            return Source::Unknown;
        };
        if is_pod { Source::Pod } else { Source::NotPod }
    }
}

stored! { 4,
    /// A value of `signals`, an array indexed by [`Signal`].
    pub struct SignalValue {
        pub value: u32,
    }
}

coded! {
    pub enum Signal {
        /// Changes after each write that may take a backend from a UDP flow,
        /// so that flows check their backend only then.
        Epoch = 0 as "epoch",
        /// The [`Moment`] until which failover sets hold. The agent keeps renewing
        /// it, so an ejection ends by itself if the agent dies.
        FailoverLease = 1 as "failover lease",
        /// The [`Moment`] until which the tc path leaves every new flow to conntrack.
        Draining = 4 as "draining",
        /// The [`Moment`] until which the tc path drops the packets of its TCP flows,
        /// while those are handed over to conntrack.
        HoldAll = 3 as "hold all",
        /// The number of entries in `ejections`. While it is zero, the programs don't look there.
        Outliers = 5 as "outliers",
        /// The number of entries in `nodes`, which is zero unless a Service uses direct server return.
        Nodes = 2 as "nodes",
        /// The [`Moment`] until which the fast path may make records.
        FastLease = 6 as "fast lease",
        /// Changes when the fast path's records may no longer be what the stack would do.
        FastEpoch = 7 as "fast epoch",
    }
}

/// The longest that a signal's lease is granted for.
pub const LONGEST_LEASE: u32 = 10 * SECOND;

/// Whether a signal's value is a lease that is running. Zero is none.
#[inline(always)]
pub const fn lease_holds(value: u32, now: Moment) -> bool {
    // The agent's clock may be a little ahead of the reader's.
    value != 0 && now.is_before(Moment { millis: value }, LONGEST_LEASE + SECOND)
}

stored! { 20,
    /// Value of `interfaces`, by interface index.
    pub struct Device {
        /// The index of the bridge that this is a port of, or zero.
        pub bridge: u32,
        /// The id of the namespace at its far end, or [`Device::NO_PEER`].
        pub peer_netns: i32,
        pub bridge_mac: [u8; 6],
        /// Local-traffic detection by device counts its packets as pods'.
        pub leads_to_pods: u8,
        /// The tc path may open flows here. It serves those that it has in any case.
        pub takes_flows: u8,
        /// A [`Handoff`](crate::fast::Handoff). With `Never`, the fast path takes no packet from it either.
        pub handoff: u8,
        /// Direct server return may take clients' packets from it, and send them out by it.
        pub forwards: u8,
        /// It leads to other machines.
        pub is_uplink: u8,
        pub _pad: u8,
    }
}

impl Device {
    pub const NO_PEER: i32 = -1;
}

stored! { 2,
    /// Value of `node_addrs`, which holds each of the node's own addresses.
    pub struct NodeAddress {
        pub serves_node_ports: u8,
        /// A ClusterIP with this address is left to the conntrack path, since whoever
        /// bound it, such as a node-local DNS cache, takes its traffic with netfilter rules.
        /// IPVS would take the other paths' replies for those of its own connections.
        pub overrides_cluster_ip: u8,
    }
}

stored! { 8,
    /// A slot of `handshakes`, which tells the agent of unanswered connections.
    pub struct Handshake {
        /// The node of the backend that last used this slot.
        pub node: NodeId,
        /// When the oldest unanswered attempt began, or zero.
        pub waiting_since: Moment,
    }
}

pub const HANDSHAKE_SLOTS: usize = 4096;

/// The slot of a backend. Its address is all that its answer carries.
#[inline(always)]
pub fn handshake_slot(backend: Ip) -> u32 {
    (backend.hash_with(0) >> (64 - HANDSHAKE_SLOTS.ilog2())) as u32
}

stored! { 24,
    /// Value of `contacts`: where another node has answered a probe. The programs never
    /// read it. It lets the next agent find that node dead.
    pub struct NodeContact {
        pub address: Ip,
        pub round_trip_micros: u32,
        pub port: u16,
        pub _pad: [u8; 2],
    }
}
