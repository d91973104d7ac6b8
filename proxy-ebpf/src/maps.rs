//! The pinned maps. Short-lived state is declared where it is used.
//! Sizes of `SET_AT_LOAD` are chosen by the agent.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, PerCpuArray, RingBuf, SkStorage};
use aya_ebpf::macros::btf_map;
use proxy_common::flow::{Bucket, MARKERS};
use proxy_common::net::Ip;
use proxy_common::node::{
    Device, HANDSHAKE_SLOTS, Handshake, NodeAddress, Settings, Signal, SignalValue, lease_holds,
};
use proxy_common::prefilter::{FilterBit, PREFILTER_WORDS};
use proxy_common::report::{Decision, OUTCOME_SLOTS, TraceLease};
use proxy_common::service::{
    self, Affinity, AffinityKey, Backend, BackendKey, ClusterIp, Frontend, FrontendKey, Load,
    Member, MemberKey, NodeId, PeerSlot, PortName, ServicePortId,
};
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
pub static EJECTED: Table<NodeId, u8, 8192> = Table::new();

// Connections, written by the programs.

#[btf_map(name = "flow_table")]
pub static FLOW_TABLE: Array<Bucket, SET_AT_LOAD> = Array::new();
/// Each word is a [`Marker`](proxy_common::flow::Marker).
#[btf_map(name = "conntrack_flows")]
pub static CONNTRACK_FLOWS: Array<u64, MARKERS, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map(name = "affinity")]
pub static AFFINITY: Table<AffinityKey, Affinity> = Table::new();
#[btf_map(name = "peers")]
pub static PEERS: SkStorage<FrontendKey> = SkStorage::new();
#[btf_map(name = "peer_slots")]
pub static PEER_SLOTS: Array<PeerSlot, { service::PEER_SLOTS }> = Array::new();

// Reports, read by the agent and its commands.

#[btf_map(name = "handshakes")]
pub static HANDSHAKES: Array<Handshake, HANDSHAKE_SLOTS, { BPF_F_MMAPABLE as usize }> =
    Array::new();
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
