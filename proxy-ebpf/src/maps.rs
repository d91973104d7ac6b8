//! The pinned maps. Short-lived state is declared where it is used.
//! Sizes of `SET_AT_LOAD` are chosen by the agent.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage};
use aya_ebpf::macros::btf_map;
use proxy_common::counters::{BackendCounters, MOST_COUNTERS, PortCounters};
use proxy_common::dsr::{DsrFlow, MOST_DSR_FLOWS, MOST_NODES, NodeIps};
use proxy_common::fast::{Admission, MOST_FAST_FLOWS};
use proxy_common::flow::{Bucket, MARKERS};
use proxy_common::net::{Ip, Tuple};
use proxy_common::node::{
    Device, HANDSHAKE_SLOTS, Handshake, NodeAddress, NodeContact, Settings, Signal, SignalValue,
    lease_holds,
};
use proxy_common::opening::{self, Opening};
use proxy_common::outlier::{Ejection, Failure, MOST_OUTLIERS, MOST_RAMPS, Ramp};
use proxy_common::prefilter::{FilterBit, PREFILTER_WORDS};
use proxy_common::report::{Decision, OUTCOME_SLOTS, TraceLease};
use proxy_common::service::{
    self, Affinity, AffinityKey, Backend, BackendKey, ClusterIp, Frontend, FrontendKey, Load,
    Member, MemberKey, NodeId, PeerRequest, PeerSlot, PortName, ServicePortId,
};
use proxy_common::split::Split;
use proxy_common::time::Moment;

use crate::sys::map::{RangeAddress, Slots};

const SET_AT_LOAD: usize = 1;

/// Entries take memory only while they exist.
pub type Table<K, V, const N: usize = SET_AT_LOAD> =
    HashMap<K, V, N, { BPF_F_NO_PREALLOC as usize }>;

// Services, written by the agent.

#[btf_map(name = "services")]
pub static SERVICES: Table<FrontendKey, Frontend> = Table::new();
#[btf_map(name = "backends")]
pub static BACKENDS: Table<BackendKey, Backend> = Table::new();
#[btf_map(name = "members")]
pub static MEMBERS: Table<MemberKey, Member> = Table::new();
#[btf_map(name = "loads")]
pub static LOADS: Table<MemberKey, Load> = Table::new();
#[btf_map(name = "splits")]
pub static SPLITS: Table<BackendKey, Split> = Table::new();
#[btf_map(name = "ramps")]
pub static RAMPS: Table<MemberKey, Ramp, MOST_RAMPS> = Table::new();
#[btf_map(name = "cluster_ips")]
pub static CLUSTER_IPS: Table<Ip, ClusterIp> = Table::new();
#[btf_map(name = "names")]
static NAMES: Table<ServicePortId, PortName> = Table::new();
#[btf_map(name = "ranges")]
pub static RANGES: LpmTrie<RangeAddress, u8, SET_AT_LOAD> = LpmTrie::new();
#[btf_map(name = "prefilter")]
static PREFILTER: Array<u64, PREFILTER_WORDS> = Array::new();

// The node, written by the agent.

#[btf_map(name = "layout")]
static LAYOUT: Array<u32, 1> = Array::new();
#[btf_map(name = "settings")]
static SETTINGS: Array<Settings, 1> = Array::new();
#[btf_map(name = "signals")]
static SIGNALS: Array<SignalValue, 8> = Array::new();
#[btf_map(name = "interfaces")]
pub static DEVICES: Table<u32, Device, 8192> = Table::new();
#[btf_map(name = "node_addrs")]
pub static NODE_ADDRESSES: Table<Ip, NodeAddress, 8192> = Table::new();
#[btf_map(name = "ejected")]
static EJECTED: Table<NodeId, u8, 8192> = Table::new();
#[btf_map(name = "contacts")]
static CONTACTS: Table<NodeId, NodeContact, 8192> = Table::new();
#[btf_map(name = "ejections")]
pub static EJECTIONS: Table<MemberKey, Ejection, MOST_OUTLIERS> = Table::new();
#[btf_map(name = "nodes")]
pub static NODES: Table<NodeId, NodeIps, MOST_NODES> = Table::new();
#[btf_map(name = "node_ips")]
pub static NODE_IPS: Table<Ip, NodeId, { 2 * MOST_NODES }> = Table::new();
#[btf_map(name = "fast_flows")]
pub static FAST_FLOWS: Table<Tuple, Admission, MOST_FAST_FLOWS> = Table::new();

// Connections, written by the programs.

#[btf_map(name = "flow_table")]
pub static FLOW_TABLE: Array<Bucket, SET_AT_LOAD> = Array::new();
/// Each word is a [`Marker`](proxy_common::flow::Marker).
#[btf_map(name = "conntrack_flows")]
pub static CONNTRACK_FLOWS: Array<u64, MARKERS, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map(name = "affinity")]
pub static AFFINITY: Table<AffinityKey, Affinity> = Table::new();
#[btf_map(name = "dsr_flows")]
pub static DSR_FLOWS: Table<Tuple, DsrFlow, MOST_DSR_FLOWS> = Table::new();
#[btf_map(name = "peers")]
pub static PEERS: SkStorage<FrontendKey> = SkStorage::new();
#[btf_map(name = "peer_slots")]
pub static PEER_SLOTS: Array<PeerSlot, { service::PEER_SLOTS }> = Array::new();
#[btf_map(name = "peer_requests")]
pub static PEER_REQUESTS: Array<PeerRequest, { service::PEER_SLOTS }> = Array::new();
#[btf_map(name = "spare_peers")]
pub static SPARE_PEERS: Table<u64, PeerRequest, { service::SPARE_PEERS }> = Table::new();
#[btf_map(name = "openings")]
pub static OPENINGS: Array<Opening, { opening::OPENINGS }> = Array::new();
/// Each word is the [`State`](opening::State) of the opening in the same position.
#[btf_map(name = "opening_states")]
pub static OPENING_STATES: Array<
    [u64; opening::WAYS],
    { opening::BUCKETS },
    { BPF_F_MMAPABLE as usize },
> = Array::new();
/// Each value is a SYN's sequence number.
#[btf_map(name = "unanswered")]
pub static UNANSWERED: LruHashMap<Tuple, u32, { opening::MOST_UNANSWERED }> = LruHashMap::new();

// Reports, read by the agent and its commands.

#[btf_map(name = "handshakes")]
pub static HANDSHAKES: Array<Handshake, HANDSHAKE_SLOTS, { BPF_F_MMAPABLE as usize }> =
    Array::new();
#[btf_map(name = "failures")]
pub static FAILURES: RingBuf<Failure, { 1 << 16 }> = RingBuf::new();
/// The replies' tuples of flows that the fast path would like to take.
#[btf_map(name = "fast_offers")]
pub static FAST_OFFERS: RingBuf<Tuple, { 1 << 16 }> = RingBuf::new();
#[btf_map(name = "port_counters")]
pub static PORT_COUNTERS: Table<ServicePortId, PortCounters, MOST_COUNTERS> = Table::new();
#[btf_map(name = "backend_counters")]
pub static BACKEND_COUNTERS: Table<MemberKey, BackendCounters, MOST_COUNTERS> = Table::new();
#[btf_map(name = "outcomes")]
pub static OUTCOMES: PerCpuArray<u64, OUTCOME_SLOTS> = PerCpuArray::new();
#[btf_map(name = "trace_lease")]
pub static TRACE_LEASE: Array<TraceLease, 1> = Array::new();
#[btf_map(name = "trace")]
pub static TRACE: RingBuf<Decision, { 1 << 18 }> = RingBuf::new();

#[inline(always)]
pub fn prefilter_has(bit: FilterBit) -> bool {
    PREFILTER
        .slot(bit.word())
        .is_some_and(|word| word.load() & bit.mask() != 0)
}

/// The agent changes these seldom, and a mix of old and new fields does no harm.
#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
fn signal(signal: Signal) -> u32 {
    SIGNALS
        .slot(signal as u32)
        .map_or(0, |signal| signal.field(|signal| &signal.value).load())
}

/// Changes whenever a UDP flow may have to choose again.
#[inline(always)]
pub fn epoch() -> u32 {
    signal(Signal::Epoch)
}

#[inline(always)]
pub fn is_leased(lease: Signal, now: Moment) -> bool {
    lease_holds(signal(lease), now)
}

/// Whether `ejections` has any entry.
#[inline(always)]
pub fn has_outliers() -> bool {
    signal(Signal::Outliers) != 0
}

/// Changes whenever the fast path's records must be made again.
#[inline(always)]
pub fn fast_stamp() -> u32 {
    epoch().wrapping_add(signal(Signal::FastEpoch))
}

/// Whether any Service uses direct server return.
#[inline(always)]
pub fn knows_nodes() -> bool {
    signal(Signal::Nodes) != 0
}
