//! The pinned maps, by name.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use proxy_common::LAYOUT_VERSION;
use proxy_common::counters::{BackendCounters, PortCounters};
use proxy_common::dsr::{DsrFlow, NodeIps};
use proxy_common::fast::Admission;
use proxy_common::flow::Flow;
use proxy_common::net::{Ip, Tuple};
use proxy_common::node::{Device, Handshake, NodeAddress, NodeContact, Settings, SignalValue};
use proxy_common::opening::{self, Opening};
use proxy_common::outlier::{Ejection, Ramp, Scope};
use proxy_common::policy;
use proxy_common::report::{CONNTRACK_SHARE_SLOT, Outcome, TC_SHARE_SLOT, TraceLease};
use proxy_common::service::{
    Affinity, AffinityKey, Backend, BackendKey, ClusterIp, Frontend, FrontendKey, Load, Member,
    MemberKey, NodeId, PeerRequest, PeerSlot, PortName, RangeKey, ServicePortId,
};
use proxy_common::split::Split;

use super::flows::FlowTable;
use super::map::Map;
use super::signals::Signals;
use super::sys::{self, RawMap};

macro_rules! maps {
    ($($name:ident: $key:ty => $value:ty,)+ ; $($untyped:ident),+) => {
        /// `proxy_common` describes each.
        #[derive(Clone, Debug)]
        pub struct Maps {
            $(pub $name: Map<$key, $value>,)+
            $(pub $untyped: Arc<RawMap>,)+
        }

        impl Maps {
            /// In the order in which they are pinned.
            pub const NAMES: &[&str] = &[$(stringify!($name),)+ $(stringify!($untyped),)+];

            pub(super) fn collect(mut find: impl FnMut(&'static str) -> Result<Arc<RawMap>>) -> Result<Self> {
                Ok(Self {
                    $($name: Map::new(find(stringify!($name))?).with_context(|| format!("the map `{}` isn't ours", stringify!($name)))?,)+
                    $($untyped: find(stringify!($untyped))?,)+
                })
            }

            /// Shows `visit` each map's name and entries as text, but for an array's empty slots.
            pub fn describe(&self, mut visit: impl FnMut(&str, String) -> io::Result<()>) -> io::Result<()> {
                $(visit(stringify!($name), self.$name.describe()?)?;)+
                let mut flows = String::new();
                self.flow_table().scan(|_, flow| flows += &format!("{flow:?}\n"))?;
                visit("flow_table", flows)
            }

            pub fn named(&self) -> impl Iterator<Item = (&'static str, &RawMap)> {
                Self::NAMES.iter().copied().zip([$(self.$name.raw(),)+ $(&*self.$untyped,)+])
            }
        }
    };
}

maps! {
    layout: u32 => u32,
    settings: u32 => Settings,
    signals: u32 => SignalValue,
    interfaces: u32 => Device,
    node_addrs: Ip => NodeAddress,
    ejected: NodeId => u8,
    contacts: NodeId => NodeContact,
    ejections: MemberKey => Ejection,
    nodes: NodeId => NodeIps,
    node_ips: Ip => NodeId,
    fast_flows: Tuple => Admission,
    services: FrontendKey => Frontend,
    backends: BackendKey => Backend,
    members: MemberKey => Member,
    loads: MemberKey => Load,
    splits: BackendKey => Split,
    ramps: MemberKey => Ramp,
    cluster_ips: Ip => ClusterIp,
    names: ServicePortId => PortName,
    ranges: RangeKey => u8,
    prefilter: u32 => u64,
    conntrack_flows: u32 => u64,
    affinity: AffinityKey => Affinity,
    dsr_flows: Tuple => DsrFlow,
    peer_slots: u32 => PeerSlot,
    peer_requests: u32 => PeerRequest,
    spare_peers: u64 => PeerRequest,
    openings: u32 => Opening,
    opening_states: u32 => [u64; opening::WAYS],
    unanswered: Tuple => u32,
    handshakes: u32 => Handshake,
    port_counters: ServicePortId => PortCounters,
    backend_counters: MemberKey => BackendCounters,
    outcomes: u32 => u64,
    trace_lease: u32 => TraceLease,
    ; flow_table, peers, trace, failures, fast_offers
}

/// Every name that only layout 1 has.
pub(super) const RETIRED: [&str; 8] = [
    "flows",
    "flow_index",
    "flow_counts",
    "cursors",
    "marks",
    "devices",
    "dialled",
    "dialled_slots",
];

/// The map that is pinned as `name`, if there is one.
pub(super) fn open_pinned(dir: &Path, name: &str) -> Result<Option<Arc<RawMap>>> {
    let path = dir.join(name);
    match sys::open_pin(&path).and_then(RawMap::new) {
        Ok(map) => Ok(Some(Arc::new(map))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("can't open {}", path.display())),
    }
}

pub(super) fn open_typed<K: Pod, V: Pod>(dir: &Path, name: &str) -> Result<Map<K, V>> {
    let path = dir.join(name);
    let raw = open_pinned(dir, name)?.with_context(|| format!("{} is missing", path.display()))?;
    Map::new(raw).with_context(|| format!("{} isn't ours", path.display()))
}

/// The settings that an agent of any release has left in `dir`.
pub fn pinned_settings(dir: &Path) -> Option<Settings> {
    open_typed(dir, "settings").ok()?.get(&0_u32).ok()?
}

/// The layout version of what is pinned in `dir`, if it says.
pub fn pinned_version(dir: &Path) -> Result<Option<u32>> {
    let Some(raw) = open_pinned(dir, "layout")? else {
        return Ok(None);
    };
    Ok(Map::<u32, u32>::new(raw)
        .context("the map `layout` isn't ours")?
        .get(&0)?)
}

impl Maps {
    /// Opens what an agent has pinned in `dir`, whether or not it is running.
    pub fn open(dir: &Path) -> Result<Self> {
        let version = pinned_version(dir)?.with_context(|| {
            format!(
                "nothing is pinned in {}: no agent has run with this --pin-dir",
                dir.display()
            )
        })?;
        ensure!(
            version == LAYOUT_VERSION,
            "{} has layout version {version}, and this build reads version {LAYOUT_VERSION}",
            dir.display()
        );
        Self::collect(|name| {
            open_pinned(dir, name)?
                .with_context(|| format!("{} is missing", dir.join(name).display()))
        })
    }

    pub fn signals(&self) -> Signals {
        Signals(self.signals.clone())
    }

    pub fn flow_table(&self) -> FlowTable {
        FlowTable(self.flow_table.clone())
    }

    pub fn settings(&self) -> io::Result<Settings> {
        Ok(self.settings.get(&0)?.unwrap_or_default())
    }

    /// Fails in any network namespace but the one that these maps serve. Another has its own
    /// devices, nftables tables and conntrack entries.
    pub fn require_node_namespace(&self) -> Result<()> {
        ensure!(
            self.settings()?.host_netns_cookie == sys::netns_cookie()?,
            "this is not the network namespace that the agent serves"
        );
        Ok(())
    }

    pub fn outcome_count(&self, outcome: Outcome) -> io::Result<u64> {
        Ok(self.outcomes.get_per_cpu(&(outcome as u32))?.iter().sum())
    }

    /// The number of connections that `path` has given a backend.
    pub fn connection_count(&self, path: policy::Path) -> io::Result<u64> {
        let slot = match path {
            policy::Path::Socket => Outcome::SocketTranslated as u32,
            policy::Path::Tc => TC_SHARE_SLOT,
            policy::Path::Conntrack => CONNTRACK_SHARE_SLOT,
        };
        Ok(self.outcomes.get_per_cpu(&slot)?.iter().sum())
    }

    /// Shows `visit` each of the tc path's flows that has not expired.
    pub fn scan_flows(&self, mut visit: impl FnMut(Flow)) -> io::Result<()> {
        let timeouts = self.settings()?.timeouts;
        self.flow_table().scan(|_, flow| {
            if !flow.is_expired(super::now(), &timeouts) {
                visit(*flow);
            }
        })
    }

    /// The backends that are ejected now, for some client or for all.
    pub fn ejected_backends(&self) -> io::Result<Vec<(MemberKey, Ejection)>> {
        let mut entries = self.ejections.entries()?;
        entries.retain(|(_, ejection)| ejection.scope_at(super::now()) != Scope::Nobody);
        Ok(entries)
    }

    /// Removes the entries that have expired. The programs ignore them, but never remove them.
    pub fn sweep(&self) -> io::Result<()> {
        (self.affinity).retain(|entry| entry.is_live(super::now()))?;
        (self.dsr_flows).retain(|flow| flow.is_live(super::now()))
    }

    /// The name, entries and capacity of each table that can fill up.
    pub fn usage(&self) -> io::Result<Vec<(&'static str, u64, u32)>> {
        const COUNTED: [&str; 9] = [
            "services",
            "backends",
            "members",
            "ranges",
            "affinity",
            "interfaces",
            "port_counters",
            "fast_flows",
            "dsr_flows",
        ];
        let mut usage = Vec::new();
        for (name, map) in self.named().filter(|(name, _)| COUNTED.contains(name)) {
            let mut entries = 0;
            map.scan(|_, _| entries += 1)?;
            // The metrics keep this table's layout 1 name.
            let name = if name == "interfaces" {
                "devices"
            } else {
                name
            };
            usage.push((name, entries, map.capacity));
        }
        // Only established flows count. The others expire soon, and free their places.
        let mut flows = 0;
        self.scan_flows(|flow| flows += u64::from(flow.is_live()))?;
        usage.push(("flows", flows, self.flow_table().capacity()));
        usage.extend(super::sysctl::usage().map(|(entries, most)| ("conntrack", entries, most)));
        Ok(usage)
    }
}
