//! Loading the programs over whatever is pinned.
//!
//! Nothing that is serving changes until every program has loaded. A failure
//! up to then leaves the old programs and pins as they were.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use proxy_common::flow::WAYS;
use proxy_common::kernel::Offsets;
use proxy_common::node::{Settings, Signal};
use proxy_common::{LAYOUT_VERSION, fast};

use super::capacity::{self, Limits, Table};
use super::conntrack::Markers;
use super::features::{self, OBJECT};
use super::maps::{self, Maps};
use super::migrate::{self, Layout1};
use super::pins::PinDir;
use super::sys::{Access, RawMap};
use super::{FlowTable, Programs, btf, handover};

static OFFSETS: LazyLock<Offsets> = LazyLock::new(|| {
    btf::kernel_offsets().unwrap_or_else(|error| {
        tracing::warn!("the socket path leaves pods' connections to the other paths: {error:#}");
        Offsets::default()
    })
});

const FLOW_TABLE: &str = "flow_table";
const AFFINITY: &str = "affinity";
const LEAST_AFFINITY_ENTRIES: u32 = 1 << 17;

#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub limits: Limits,
    pub settings: Settings,
    pub extras: Extras,
}

/// The parts of the programs that the kernel leaves out unless they are asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// The programs log their decisions.
    pub log: bool,
    pub fast_path: bool,
}

/// Loaded programs and their maps. Dropping it detaches and unpins nothing.
pub struct Datapath {
    pub maps: Maps,
    pub programs: Programs,
    /// What the programs log, if they do.
    pub log: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
    /// The earlier release's flows, while its programs still serve.
    earlier: Option<Layout1>,
}

impl Datapath {
    /// Adopts the maps in `pins`, makes those that are missing or must change
    /// size, loads the programs, and then pins the new maps.
    pub fn load(pins: &PinDir, options: &LoadOptions) -> Result<Self> {
        let earlier = migrate::begin(pins)?;
        let mut pinned = BTreeMap::new();
        for name in Maps::NAMES {
            pinned.extend(maps::open_pinned(pins.path(), name)?.map(|map| (*name, map)));
        }
        check_shapes(&pinned).with_context(|| {
            format!(
                "can't adopt {}; `ebpf-proxy cleanup` removes it",
                pins.path().display()
            )
        })?;
        let sizes = sizes(
            &pinned,
            options,
            earlier.as_ref().map(Layout1::flow_capacity),
        )?;
        let is_kept = |name: &str| {
            pinned
                .get(name)
                .is_some_and(|map| sizes.get(name).is_none_or(|size| *size == map.capacity))
        };

        let kept = Maps::NAMES.iter().copied().filter(|name| is_kept(name));
        let datapath = Self::create(
            kept.map(|name| (name, pins.path().join(name))),
            &sizes,
            options.extras,
        )?;
        let maps = &datapath.maps;
        maps.settings.put(&0, &options.settings)?;
        match &earlier {
            Some(earlier) => migrate::copy_prefilter(earlier, maps)?,
            None => maps.layout.put(&0, &LAYOUT_VERSION)?,
        }
        let made = || maps.named().filter(|(name, _)| !is_kept(name));
        for (name, new) in made() {
            let moved = match pinned.get(name) {
                Some(old) if name == FLOW_TABLE => handover::drain(&FlowTable(old.clone()), maps),
                Some(old) => copy(old, new).map_err(Into::into),
                None => Ok(()),
            };
            moved.with_context(|| format!("can't move the contents of `{name}`"))?;
        }
        for (name, map) in made() {
            pins.pin(map.fd(), &pins.path().join(name))?;
        }
        Ok(Self {
            earlier,
            ..datapath
        })
    }

    /// Loads the programs with maps of their own, and pins nothing.
    pub fn load_unpinned(options: &LoadOptions) -> Result<Self> {
        let sizes = sizes(&BTreeMap::new(), options, None)?;
        let datapath = Self::create(std::iter::empty(), &sizes, options.extras)?;
        datapath.maps.settings.put(&0, &options.settings)?;
        Ok(datapath)
    }

    /// Loads the programs again, over `maps` and copies of the `larger` tables at their new
    /// sizes. The copies aren't pinned, and lack whatever was written meanwhile.
    pub fn load_larger(
        pins: &PinDir,
        maps: &Maps,
        larger: &BTreeMap<Table, u32>,
        extras: Extras,
    ) -> Result<Self> {
        let grows = |name: &str| larger.keys().any(|table| table.name() == name);
        let is_sized = |name: &str| {
            [FLOW_TABLE, AFFINITY].contains(&name)
                || Table::ALL.iter().any(|table| table.name() == name)
        };
        let present = maps.named().filter(|(name, _)| is_sized(name));
        let mut sizes: BTreeMap<_, _> = present.map(|(name, map)| (name, map.capacity)).collect();
        sizes.extend(larger.iter().map(|(table, size)| (table.name(), *size)));
        let kept = Maps::NAMES.iter().filter(|name| !grows(name));
        let datapath = Self::create(
            kept.map(|name| (*name, pins.path().join(name))),
            &sizes,
            extras,
        )?;
        for ((name, old), (_, new)) in maps.named().zip(datapath.maps.named()) {
            if grows(name) {
                copy(old, new).with_context(|| format!("can't copy `{name}`"))?;
            } else {
                ensure!(
                    old.id == new.id,
                    "something else has replaced the pin `{name}`"
                );
            }
        }
        Ok(datapath)
    }

    fn create(
        kept: impl Iterator<Item = (&'static str, std::path::PathBuf)>,
        sizes: &BTreeMap<&'static str, u32>,
        Extras { log, fast_path }: Extras,
    ) -> Result<Self> {
        let fast_path_flag = u8::from(fast_path);
        let log_level = if log { u8::MAX } else { 0 };
        let has_mptcp = u8::from(features::has_mptcp());
        let reorders_reads = u8::from(!cfg!(target_arch = "x86_64"));
        let mut loader = EbpfLoader::new();
        loader
            // The programs have no relocations that need the kernel's types.
            .btf(None)
            .verifier_log_level(VerifierLogLevel::DEBUG)
            .override_global("FLOW_BUCKETS", &sizes[FLOW_TABLE], true)
            .override_global("FAST_PATH", &fast_path_flag, true)
            .map_max_entries("fast_records", if fast_path { fast::RECORDS } else { 1 })
            .override_global("HAS_MPTCP", &has_mptcp, true)
            .override_global("REORDERS_READS", &reorders_reads, true)
            .override_global("OFFSETS", bytemuck::bytes_of(&*OFFSETS), true)
            .override_global("AYA_LOG_LEVEL", &log_level, true);
        for (name, size) in sizes {
            loader.map_max_entries(name, *size);
        }
        for (name, path) in kept {
            loader.map_pin_path(name, path);
        }
        let mut object = loader
            .load(OBJECT)
            .context("can't create the BPF maps")
            .map_err(features::explain)?;
        let programs = Programs::load(&mut object).map_err(features::explain)?;
        let maps = Maps::collect(|name| take_map(&mut object, name))?;
        let log = log
            .then(|| aya_log::EbpfLogger::init(&mut object))
            .transpose()?;
        Ok(Self {
            maps,
            programs,
            log,
            earlier: None,
        })
    }

    /// Whether an earlier release's programs are still serving.
    pub fn is_upgrade(&self) -> bool {
        self.earlier.is_some()
    }

    /// Call once the conntrack path is serving, and before the programs go on their hooks.
    pub fn relieve_earlier_release(&self) -> Result<()> {
        let markers = Markers::new(&self.maps);
        (self.earlier.as_ref()).map_or(Ok(()), |earlier| earlier.hand_over(Some(markers)))
    }

    /// Call once the programs are on every hook.
    pub fn finish_switch(&mut self, pins: &PinDir) -> Result<()> {
        migrate::finish(pins, &self.maps)?;
        self.earlier = None;
        // An agent that was killed may have left either.
        self.maps.signals().end_lease(Signal::HoldAll)?;
        Ok(self.maps.signals().end_lease(Signal::Draining)?)
    }
}

/// aya would use a pinned map whatever its type and sizes.
fn check_shapes(pinned: &BTreeMap<&str, Arc<RawMap>>) -> Result<()> {
    if pinned.is_empty() {
        return Ok(());
    }
    let object = aya_obj::Object::parse(OBJECT)?;
    for (name, map) in pinned {
        let ours = &object.maps[*name];
        let is_ring = ours.key_size() == 0;
        let same = map.kind == ours.map_type()
            && (is_ring
                || (map.key_size, map.value_size)
                    == (ours.key_size() as usize, ours.value_size() as usize));
        ensure!(
            same,
            "the map `{name}` has another type, key or value than ours"
        );
    }
    Ok(())
}

/// The size of each map whose size isn't fixed. Without a flag, a pinned one keeps its own.
fn sizes(
    pinned: &BTreeMap<&str, Arc<RawMap>>,
    options: &LoadOptions,
    earlier_flows: Option<u32>,
) -> Result<BTreeMap<&'static str, u32>> {
    let present = |name| pinned.get(name).map(|map| map.capacity);
    let mut sizes = BTreeMap::new();
    for table in Table::ALL {
        let mut size = (options.limits.fixed(table))
            .or(present(table.name()))
            .unwrap_or(table.first_size());
        if let Some(old) = pinned.get(table.name()).filter(|old| old.capacity > size) {
            let mut entries = 0;
            old.scan(|_, _| entries += 1)?;
            if entries > size {
                tracing::warn!(
                    "the table `{}` keeps capacity for its {entries} entries, which is more than the {size} asked for",
                    table.name()
                );
                size = entries;
            }
        }
        sizes.insert(table.name(), size);
    }
    let flows = options
        .limits
        .flows
        .or(present(FLOW_TABLE).map(|buckets| buckets * WAYS as u32))
        .or(earlier_flows)
        .unwrap_or_else(capacity::flows_for_machine);
    sizes.insert(FLOW_TABLE, flows.div_ceil(WAYS as u32));
    sizes.insert(
        AFFINITY,
        present(AFFINITY)
            .unwrap_or(0)
            .max(flows)
            .max(LEAST_AFFINITY_ENTRIES),
    );
    Ok(sizes)
}

fn copy(old: &RawMap, new: &RawMap) -> std::io::Result<()> {
    let mut result = Ok(());
    old.scan(|key, value| {
        if result.is_ok() {
            result = new.put_as(Access::Plain, key, value);
        }
    })?;
    result
}

fn take_map(object: &mut Ebpf, name: &str) -> Result<Arc<RawMap>> {
    use aya::maps::Map::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, SkStorage};
    match object.take_map(name) {
        Some(
            Array(map) | HashMap(map) | LpmTrie(map) | LruHashMap(map) | PerCpuArray(map)
            | RingBuf(map) | SkStorage(map),
        ) => Ok(Arc::new(RawMap::new(
            map.fd().as_fd().try_clone_to_owned()?,
        )?)),
        _ => bail!("the object has no map `{name}` of a type that can be pinned"),
    }
}
