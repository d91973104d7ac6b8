//! Services as the kernel sees them: frontends that lead to sets of backends.

use crate::net::{Ip, Tuple};
use crate::time::Moment;

stored! { 8,
    /// One port of one Service in one family. It is a digest of those names,
    /// so every agent arrives at the same one with nothing to remember.
    pub struct ServicePortId {
        pub id: u64,
    }
}

impl ServicePortId {
    /// Belongs to no Service.
    pub const NONE: Self = Self { id: 0 };
}

stored! { 4,
    /// A digest of another node's name.
    pub struct NodeId {
        pub id: u32,
    }
}

impl NodeId {
    /// This node.
    pub const LOCAL: Self = Self { id: 0 };
    /// An endpoint that names no node.
    pub const UNKNOWN: Self = Self { id: 1 };

    #[inline(always)]
    pub const fn is_remote(self) -> bool {
        self.id > Self::UNKNOWN.id
    }
}

coded! {
    /// In order of precedence, when two Services claim one address.
    pub enum FrontendKind {
        ClusterIp = 0 as "ClusterIP",
        NodePort = 1 as "NodePort",
        LoadBalancer = 2 as "LoadBalancer",
        ExternalIp = 3 as "ExternalIP",
    }
}

coded! {
    /// How a new connection picks among a set of backends.
    pub enum Scheduler {
        Random = 0 as "random",
        RoundRobin = 1 as "round-robin",
        LeastConnection = 2 as "least-connection",
        Maglev = 3 as "maglev",
        MaglevPort = 4 as "maglev-port",
    }
}

impl Scheduler {
    /// Takes our names and IPVS's, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        const IPVS: [(&str, Scheduler); 4] = [
            ("rr", Scheduler::RoundRobin),
            ("lc", Scheduler::LeastConnection),
            ("mh", Scheduler::MaglevPort),
            ("sh", Scheduler::Maglev),
        ];
        let ours = Self::ALL
            .iter()
            .map(|scheduler| (scheduler.name(), *scheduler));
        ours.chain(IPVS)
            .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()))
            .map(|(_, scheduler)| scheduler)
    }

    /// Whether it uses [`hashing`](crate::hashing), and so gives one connection the same
    /// backend each time that it is asked.
    #[inline(always)]
    pub const fn is_hashed(self) -> bool {
        matches!(self, Self::Maglev | Self::MaglevPort)
    }
}

coded! {
    /// The backend sets that a port can have.
    pub enum Set {
        Cluster = 0 as "cluster",
        Local = 1 as "local",
        /// Stands in for `Cluster` while nodes are ejected. Its label is a released JSON value.
        Failover = 2 as "detour",
    }
}

impl Set {
    /// This set's bit in [`Member::sets`].
    #[inline(always)]
    pub const fn bit(self) -> u8 {
        1 << self as u8
    }
}

stored! { 24,
    /// Key of `services`. A NodePort has its family's unspecified address.
    pub struct FrontendKey {
        pub address: Ip,
        pub port: u16,
        pub protocol: u8,
        pub _pad: [u8; 5],
    }
}

impl FrontendKey {
    #[inline(always)]
    pub fn new(protocol: u8, (address, port): (Ip, u16)) -> Self {
        Self {
            address,
            port,
            protocol,
            _pad: [0; 5],
        }
    }

    #[inline(always)]
    pub fn hash(&self) -> u64 {
        self.address
            .hash_with(u64::from(self.port) << 8 | u64::from(self.protocol))
    }

    /// See [`Frontend::tag`].
    #[inline(always)]
    pub fn tag(&self) -> u32 {
        (self.hash() >> 32) as u32
    }
}

stored! { 32,
    /// A slot of `peer_slots`: the address that a socket asked for, before the socket path
    /// changed it. A socket whose slot is taken keeps that in `peers`, which costs an allocation.
    pub struct PeerSlot {
        /// The socket's cookie until it is closed, and then zero.
        pub socket: u64,
        pub frontend: FrontendKey,
    }
}

stored! { 80,
    /// The rest of what is known of such a socket. It is in the same slot of `peer_requests`, or
    /// else in `spare_peers` under the socket's cookie.
    pub struct PeerRequest {
        /// What the socket sends, once its SYN has been seen.
        pub request: Tuple,
        pub frontend: FrontendKey,
        pub service_port: ServicePortId,
        /// The [`Set`] that the backend is from.
        pub set: u8,
        /// Its SYN is to get an [`Opening`](crate::opening::Opening).
        pub is_followed: u8,
        pub awaits_syn: u8,
        pub _pad: [u8; 5],
    }
}

pub const SPARE_PEERS: usize = 1 << 16;
pub const PEER_SLOTS: usize = 1 << 14;

impl PeerSlot {
    /// Cookies count up, so sockets that are open together seldom share a slot.
    #[inline(always)]
    pub const fn index_of(socket: u64) -> u32 {
        socket as u32 % PEER_SLOTS as u32
    }
}

stored! { 40,
    /// Value of `services`.
    pub struct Frontend {
        /// A hash of the key. The kernel reuses a replaced entry's memory at
        /// once, so a reader checks this after it has copied the rest.
        pub tag: u32,
        /// Zero without session affinity.
        pub affinity_seconds: u32,
        pub service_port: ServicePortId,
        pub cluster_backends: u32,
        pub local_backends: u32,
        pub failover_backends: u32,
        /// The port of a backend on this node, or zero. A pod that listens on
        /// it may be about to reach itself.
        pub hairpin_port: u16,
        /// A [`FrontendKind`].
        pub kind: u8,
        /// The traffic policy for this kind of frontend is Local.
        pub local_policy: u8,
        /// An empty set drops if this is set, and refuses otherwise.
        pub has_endpoints: u8,
        /// Clients must be in `ranges`.
        pub restricted: u8,
        /// A [`Scheduler`].
        pub scheduler: u8,
        /// A bit for each [`Feature`], and the number of retries in bits 4 to 6.
        pub options: u8,
        /// The [digest](crate::hashing::set_digest) of the set whose hash results the programs
        /// may cache, or zero if there is none.
        pub hash_digest: u32,
    }
}

/// A bit of [`Frontend::options`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// The Service is annotated to take the conntrack path, after the node's own NAT rules.
    ConntrackOnly = 1,
    /// Backends that keep failing are ejected.
    Ejection = 2,
    /// New backends are in `ramps`.
    SlowStart = 4,
    /// The port is in `splits`.
    Split = 8,
    /// Outside clients' packets go to the backend's node unchanged, and it answers them itself.
    DirectReturn = 128,
}

impl Frontend {
    const RETRIES_SHIFT: u32 = 4;

    pub fn options(features: impl IntoIterator<Item = Feature>, retries: u8) -> u8 {
        let add = |options, feature| options | feature as u8;
        (features.into_iter()).fold(retries << Self::RETRIES_SHIFT, add)
    }

    #[inline(always)]
    pub const fn has(&self, feature: Feature) -> bool {
        self.options & feature as u8 != 0
    }

    /// How many other backends a failed handshake is tried on.
    #[inline(always)]
    pub const fn retries(&self) -> u8 {
        self.options >> Self::RETRIES_SHIFT & 7
    }

    /// Whether its TCP connections get an [`Opening`](crate::opening::Opening).
    #[inline(always)]
    pub const fn follows_handshakes(&self) -> bool {
        self.retries() != 0 || self.has(Feature::Ejection)
    }

    #[inline(always)]
    pub const fn kind(&self) -> FrontendKind {
        FrontendKind::from_code(self.kind)
    }

    #[inline(always)]
    pub const fn scheduler(&self) -> Scheduler {
        Scheduler::from_code(self.scheduler)
    }

    /// The set that takes the connections meant for `set`.
    #[inline(always)]
    pub fn set_in_force(&self, set: Set, failover_holds: impl FnOnce() -> bool) -> Set {
        if set == Set::Cluster && self.failover_backends != 0 && failover_holds() {
            Set::Failover
        } else {
            set
        }
    }

    /// The number of slots in `set`.
    #[inline(always)]
    pub const fn slots(&self, set: Set) -> u32 {
        match set {
            Set::Cluster => self.cluster_backends,
            Set::Local => self.local_backends,
            Set::Failover => self.failover_backends,
        }
    }
}

stored! { 16,
    /// Key of `backends`. A set's slots are numbered from zero, with no gaps.
    pub struct BackendKey {
        pub service_port: ServicePortId,
        /// A [`Set`], plus 256 times the number of its [branch](crate::split).
        pub set: u32,
        pub slot: u32,
    }
}

impl BackendKey {
    #[inline(always)]
    pub const fn new(service_port: ServicePortId, set: Set, slot: u32) -> Self {
        Self {
            service_port,
            set: set as u32,
            slot,
        }
    }

    #[inline(always)]
    pub const fn in_branch(self, branch: u8) -> Self {
        Self {
            set: self.set & 0xff | (branch as u32) << 8,
            ..self
        }
    }
}

stored! { 24,
    /// Value of `backends`.
    pub struct Backend {
        /// Part of the key's [`ServicePortId`], for the same reason as [`Frontend::tag`].
        pub tag: u16,
        pub port: u16,
        pub node: NodeId,
        pub address: Ip,
    }
}

impl Backend {
    #[inline(always)]
    pub const fn tag_of(service_port: ServicePortId) -> u16 {
        service_port.id as u16
    }

    #[inline(always)]
    pub fn endpoint(&self) -> (Ip, u16) {
        (self.address, self.port)
    }
}

stored! { 32,
    /// Key of `members` and `loads`: a backend of a port, by its address.
    pub struct MemberKey {
        pub service_port: ServicePortId,
        pub address: Ip,
        pub port: u16,
        pub _pad: [u8; 6],
    }
}

impl MemberKey {
    #[inline(always)]
    pub fn new(service_port: ServicePortId, (address, port): (Ip, u16)) -> Self {
        Self {
            service_port,
            address,
            port,
            _pad: [0; 6],
        }
    }

    /// The entry of `loads` that counts the round-robin turns of one [branch](crate::split).
    #[inline(always)]
    pub fn turns(service_port: ServicePortId, branch: u8) -> Self {
        Self::new(service_port, (Ip::default(), branch.into()))
    }

    #[inline(always)]
    pub fn endpoint(&self) -> (Ip, u16) {
        (self.address, self.port)
    }

    /// Some entries stand for the whole port.
    pub fn is_backend(&self) -> bool {
        self.address != Ip::default()
    }
}

stored! { 4,
    /// Value of `members`. Only UDP ports and ports with affinity have them:
    /// nothing else asks after a backend that it has already chosen.
    pub struct Member {
        /// [`Set::bit`] of each set that holds it.
        pub sets: u8,
        /// UDP flows stay with it.
        pub serving: u8,
        pub protocol: u8,
        pub _pad: u8,
    }
}

stored! { 4,
    /// Value of `loads`. The agent makes the entry, and the kernel counts.
    pub struct Load {
        pub connections: u32,
    }
}

stored! { 24,
    /// Key of `affinity`.
    pub struct AffinityKey {
        pub service_port: ServicePortId,
        pub client: Ip,
    }
}

stored! { 32,
    /// Value of `affinity`.
    pub struct Affinity {
        pub backend: Backend,
        pub expires: Moment,
        pub _pad: u32,
    }
}

/// The API's longest affinity timeout.
pub const LONGEST_AFFINITY_SECONDS: u32 = 86_400;

impl Affinity {
    #[inline(always)]
    pub const fn is_live(&self, now: Moment) -> bool {
        now.is_before(
            self.expires,
            (LONGEST_AFFINITY_SECONDS + 1) * crate::time::SECOND,
        )
    }
}

stored! { 28,
    /// Key of the `ranges` prefix trie: a port's allowed sources or, under
    /// [`ServicePortId::NONE`], the cluster's Service ranges.
    pub struct RangeKey {
        /// Counts the 64 bits of `service_port` too.
        pub prefix_len: u32,
        pub service_port: [u32; 2],
        pub network: [u8; 16],
    }
}

impl RangeKey {
    /// `prefix_len` is of the stored, 128-bit form of `network`.
    #[inline(always)]
    pub fn new(service_port: ServicePortId, network: Ip, prefix_len: u32) -> Self {
        Self {
            prefix_len: 64 + prefix_len,
            service_port: bytemuck::cast(service_port),
            network: network.octets,
        }
    }

    pub fn owner(&self) -> ServicePortId {
        bytemuck::cast(self.service_port)
    }
}

stored! { 1,
    /// Value of `cluster_ips`.
    pub struct ClusterIp {
        /// Another proxy serves it, so its traffic is left alone. Otherwise
        /// its undefined ports are refused.
        pub foreign: u8,
    }
}

stored! { 192,
    /// Value of `names`: `namespace/name:port`, padded with zeros. The kernel
    /// programs never read it; it lets tools work with the API server down.
    pub struct PortName {
        pub text: [u8; 192],
    }
}

impl PortName {
    pub fn new(name: &str) -> Self {
        let mut stored = Self::default();
        let len = name.floor_char_boundary(stored.text.len());
        stored.text[..len].copy_from_slice(&name.as_bytes()[..len]);
        stored
    }

    /// The namespace, the Service and the port, which may have no name.
    pub fn parts(&self) -> [&str; 3] {
        let (namespace, rest) = self.as_str().split_once('/').unwrap_or(("", self.as_str()));
        let (name, port) = rest.split_once(':').unwrap_or((rest, ""));
        [namespace, name, port]
    }

    pub fn as_str(&self) -> &str {
        let text = self
            .text
            .utf8_chunks()
            .next()
            .map_or("", |chunk| chunk.valid());
        text.trim_end_matches('\0')
    }
}
