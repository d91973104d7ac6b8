//! Every map. Sizes of `SET_AT_LOAD` are chosen by the agent.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage};
use aya_ebpf::macros::btf_map;
use proxy_common::filter::{FLOW_CELLS, FlowCount, MARK_WORDS, Mark};
use proxy_common::flow::{Flow, FlowKey, FlowRef};
use proxy_common::net::Ip;
use proxy_common::node::{
    Device, HANDSHAKE_CELLS, Handshake, NodeAddress, Settings, Signal, SignalValue, lease_holds,
};
use proxy_common::report::{Decision, OUTCOME_SLOTS, TraceLease};
use proxy_common::service::{
    self, Affinity, AffinityKey, Backend, BackendKey, ClusterIp, DialledSlot, Frontend,
    FrontendKey, Load, Member, MemberKey, NodeId, PortName, ServicePortId,
};
use proxy_common::time::Moment;

use crate::packet::Work;
use crate::packet::answer::BUDGET_CELLS;
use crate::packet::fragments::{Datagram, DatagramKey, HELD_FRAGMENTS, HeldFragment};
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
#[btf_map(name = "marks")]
static MARKS: Array<u64, MARK_WORDS> = Array::new();

// The node, written by the agent.

#[btf_map(name = "layout")]
static LAYOUT: Array<u32, 1> = Array::new();
#[btf_map(name = "settings")]
static SETTINGS: Array<Settings, 1> = Array::new();
#[btf_map(name = "signals")]
static SIGNALS: Array<SignalValue, 8> = Array::new();
#[btf_map(name = "devices")]
pub static DEVICES: Table<u32, Device, 8192> = Table::new();
#[btf_map(name = "node_addrs")]
pub static NODE_ADDRESSES: Table<Ip, NodeAddress, 8192> = Table::new();
#[btf_map(name = "ejected")]
pub static EJECTED: Table<NodeId, u8, 8192> = Table::new();

// Connections, written by the programs.

#[btf_map(name = "flows")]
pub static FLOWS: Array<Flow, SET_AT_LOAD> = Array::new();
#[btf_map(name = "flow_index")]
pub static FLOW_INDEX: Table<FlowKey, FlowRef> = Table::new();
#[btf_map(name = "flow_counts")]
pub static FLOW_COUNTS: Array<FlowCount, FLOW_CELLS> = Array::new();
#[btf_map(name = "affinity")]
pub static AFFINITY: Table<AffinityKey, Affinity> = Table::new();
#[btf_map(name = "dialled")]
pub static DIALLED: SkStorage<FrontendKey> = SkStorage::new();
#[btf_map(name = "dialled_slots")]
pub static DIALLED_SLOTS: Array<DialledSlot, { service::DIALLED_SLOTS }> = Array::new();
/// Indexed by [`Cursor`].
#[btf_map(name = "cursors")]
static CURSORS: Array<u32, 4> = Array::new();

// Reports, read by the agent and its commands.

#[btf_map(name = "handshakes")]
pub static HANDSHAKES: Array<Handshake, HANDSHAKE_CELLS, { BPF_F_MMAPABLE as usize }> =
    Array::new();
#[btf_map(name = "outcomes")]
pub static OUTCOMES: PerCpuArray<u64, OUTCOME_SLOTS> = PerCpuArray::new();
#[btf_map(name = "trace_lease")]
pub static TRACE_LEASE: Array<TraceLease, 1> = Array::new();
#[btf_map(name = "trace")]
pub static TRACE: RingBuf<Decision, { 1 << 18 }> = RingBuf::new();

// Short-lived state, which is not pinned.

#[btf_map(name = "work")]
pub static WORK: PerCpuArray<Work, 1> = PerCpuArray::new();
#[btf_map(name = "datagrams")]
pub static DATAGRAMS: LruHashMap<DatagramKey, Datagram, 8192> = LruHashMap::new();
#[btf_map(name = "held_fragments")]
pub static HELD: Array<HeldFragment, { HELD_FRAGMENTS as usize }> = Array::new();
#[btf_map(name = "answer_budgets")]
pub static ANSWER_BUDGETS: Array<u64, { BUDGET_CELLS as usize + 1 }> = Array::new();

#[inline(always)]
pub fn is_marked(mark: Mark) -> bool {
    MARKS
        .slot(mark.word())
        .is_some_and(|word| *word & mark.mask() != 0)
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn is_expired(flow: &Flow, now: Moment) -> bool {
    settings().is_some_and(|settings| flow.is_expired(now, &settings.timeouts))
}

#[inline(always)]
fn signal(signal: Signal) -> u32 {
    SIGNALS.slot(signal as u32).map_or(0, |signal| signal.value)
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

/// Positions that go round a table.
pub enum Cursor {
    NewFlow,
    Sweep,
    HeldFragment,
}

impl Cursor {
    /// Moves on by `steps`, and returns the position before.
    #[inline(always)]
    pub fn advance(self, steps: u32) -> u32 {
        CURSORS
            .slot(self as u32)
            .map_or(0, |position| crate::sys::atomic::add(position, steps))
    }
}
