//! The pinned maps, by name.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use proxy_common::LAYOUT_VERSION;
use proxy_common::filter::FlowCount;
use proxy_common::flow::{Flow, FlowKey, FlowKind, FlowRef};
use proxy_common::net::Ip;
use proxy_common::node::{
    Device, Handshake, LONGEST_LEASE, NodeAddress, Settings, Signal, SignalValue, lease_holds,
};
use proxy_common::report::{Outcome, TraceLease};
use proxy_common::service::{
    Affinity, AffinityKey, Backend, BackendKey, ClusterIp, DialledSlot, Frontend, FrontendKey,
    Load, Member, MemberKey, NodeId, PortName, RangeKey, ServicePortId,
};

use super::map::Map;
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
    devices: u32 => Device,
    node_addrs: Ip => NodeAddress,
    ejected: NodeId => u8,
    services: FrontendKey => Frontend,
    backends: BackendKey => Backend,
    members: MemberKey => Member,
    loads: MemberKey => Load,
    cluster_ips: Ip => ClusterIp,
    names: ServicePortId => PortName,
    ranges: RangeKey => u8,
    marks: u32 => u64,
    flows: u32 => Flow,
    flow_index: FlowKey => FlowRef,
    flow_counts: u32 => FlowCount,
    cursors: u32 => u32,
    affinity: AffinityKey => Affinity,
    dialled_slots: u32 => DialledSlot,
    handshakes: u32 => Handshake,
    outcomes: u32 => u64,
    trace_lease: u32 => TraceLease,
    ; dialled, trace
}

/// The map that is pinned as `name`, if there is one.
pub(super) fn open_pinned(dir: &Path, name: &str) -> Result<Option<Arc<RawMap>>> {
    let path = dir.join(name);
    match sys::open_pin(&path).and_then(RawMap::new) {
        Ok(map) => Ok(Some(Arc::new(map))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("can't open {}", path.display())),
    }
}

/// The layout version of what is pinned in `dir`, if it says.
pub(super) fn pinned_version(dir: &Path) -> Result<Option<u32>> {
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

    fn signal(&self, signal: Signal) -> io::Result<u32> {
        Ok(self
            .signals
            .get(&(signal as u32))?
            .unwrap_or_default()
            .value)
    }

    fn set_signal(&self, signal: Signal, value: u32) -> io::Result<()> {
        self.signals.put(&(signal as u32), &SignalValue { value })
    }

    /// Starts or renews a lease, which ends by itself if this process dies.
    pub fn lease(&self, signal: Signal) -> io::Result<()> {
        self.set_signal(signal, super::now().plus(LONGEST_LEASE).millis | 1)
    }

    pub fn end_lease(&self, signal: Signal) -> io::Result<()> {
        self.set_signal(signal, 0)
    }

    pub fn is_leased(&self, signal: Signal) -> io::Result<bool> {
        Ok(lease_holds(self.signal(signal)?, super::now()))
    }

    /// Makes each UDP flow check its backend on its next packet.
    pub fn advance_epoch(&self) -> io::Result<()> {
        self.set_signal(Signal::Epoch, self.signal(Signal::Epoch)?.wrapping_add(1))
    }

    pub fn outcome_count(&self, outcome: Outcome) -> io::Result<u64> {
        Ok(self.outcomes.get_per_cpu(&(outcome as u32))?.iter().sum())
    }

    /// Shows `visit` each flow, including those that have expired and await the sweep.
    pub fn scan_flows(&self, mut visit: impl FnMut(Flow)) -> io::Result<()> {
        self.flows.scan(|_, flow| {
            if flow.kind() != FlowKind::Free {
                visit(flow);
            }
        })
    }

    /// The name, entries and capacity of each table that can fill up.
    pub fn usage(&self) -> io::Result<Vec<(&'static str, u64, u32)>> {
        const COUNTED: [&str; 6] = [
            "services", "backends", "members", "ranges", "affinity", "devices",
        ];
        let mut usage = Vec::new();
        for (name, map) in self.named().filter(|(name, _)| COUNTED.contains(name)) {
            let mut entries = 0;
            map.scan(|_, _| entries += 1)?;
            usage.push((name, entries, map.capacity));
        }
        // The others give way, so a table that is full of them is no concern.
        let mut flows = 0;
        self.scan_flows(|flow| flows += u64::from(flow.is_live()))?;
        usage.push(("flows", flows, self.flows.raw().capacity));
        Ok(usage)
    }
}
