//! Loading the programs over whatever is pinned.
//!
//! Nothing that is serving changes until every program has loaded. A failure
//! up to then leaves the old programs and pins as they were.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use proxy_common::LAYOUT_VERSION;
use proxy_common::flow::KEYS_PER_FLOW;
use proxy_common::node::{Settings, Signal};

use super::capacity::{self, Limits, Table};
use super::maps::{self, Maps};
use super::pins::{PinDir, remove_if_present};
use super::sys::{self, RawMap};
use super::{Map, flows};

static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("PROXY_EBPF_OBJECT"));

/// These are only right together. The last two can be rebuilt from the first.
const FLOW_MAPS: [&str; 3] = ["flows", "flow_index", "flow_counts"];
const LEAST_AFFINITY_ENTRIES: u32 = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    Ingress,
    Egress,
    BareIngress,
    BareEgress,
    Loopback,
    Connect4,
    Connect6,
    Peer4,
    Peer6,
    Release,
    Sweep,
    Adopt,
}

impl Program {
    pub const ALL: [Self; 12] = [
        Self::Ingress,
        Self::Egress,
        Self::BareIngress,
        Self::BareEgress,
        Self::Loopback,
        Self::Connect4,
        Self::Connect6,
        Self::Peer4,
        Self::Peer6,
        Self::Release,
        Self::Sweep,
        Self::Adopt,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "proxy_ingress",
            Self::Egress => "proxy_egress",
            Self::BareIngress => "proxy_in_l3",
            Self::BareEgress => "proxy_out_l3",
            Self::Loopback => "proxy_loopback",
            Self::Connect4 => "proxy_connect4",
            Self::Connect6 => "proxy_connect6",
            Self::Peer4 => "proxy_peer4",
            Self::Peer6 => "proxy_peer6",
            Self::Release => "proxy_release",
            Self::Sweep => "proxy_sweep",
            Self::Adopt => "proxy_adopt",
        }
    }
}

/// Every program, loaded, with its id.
#[derive(Clone, Debug)]
pub struct Programs(Arc<BTreeMap<Program, (OwnedFd, u32)>>);

impl Programs {
    pub fn fd(&self, program: Program) -> BorrowedFd<'_> {
        self.0[&program].0.as_fd()
    }

    pub fn id(&self, program: Program) -> u32 {
        self.0[&program].1
    }
}

#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub limits: Limits,
    /// A table to replace with a larger one.
    pub grow: Option<(Table, u32)>,
    pub settings: Settings,
    /// Whether the programs log their decisions.
    pub log: bool,
}

/// Loaded programs and their maps. Dropping it detaches and unpins nothing.
pub struct Datapath {
    pub maps: Maps,
    pub programs: Programs,
    /// What the programs log, if they do.
    pub log: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
    /// The flow table that the programs being replaced still write to.
    old_flows: Option<Map<u32, proxy_common::flow::Flow>>,
}

impl Datapath {
    /// Adopts the maps in `pins`, makes those that are missing or must change
    /// size, loads the programs, and then pins the new maps.
    pub fn load(pins: &PinDir, options: &LoadOptions) -> Result<Self> {
        migrate(pins)?;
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
        let sizes = sizes(&pinned, options)?;
        let fits = |name: &str| {
            pinned
                .get(name)
                .is_some_and(|map| sizes.get(name).is_none_or(|size| *size == map.capacity))
        };
        let is_kept = |name: &str| {
            if FLOW_MAPS.contains(&name) {
                FLOW_MAPS.into_iter().all(fits)
            } else {
                fits(name)
            }
        };

        let kept = Maps::NAMES.iter().copied().filter(|name| is_kept(name));
        let mut datapath = Self::create(
            kept.map(|name| (name, pins.path().join(name))),
            &sizes,
            options,
        )?;
        let made = || datapath.maps.named().filter(|(name, _)| !is_kept(name));
        for (name, new) in made().filter(|(name, _)| !FLOW_MAPS.contains(name)) {
            if let Some(old) = pinned.get(name) {
                copy(old, new).with_context(|| format!("can't move the contents of `{name}`"))?;
            }
        }
        let old_flows = pinned
            .get("flows")
            .filter(|_| !is_kept("flows"))
            .cloned()
            .map(Map::new)
            .transpose()?;
        if let Some(old) = &old_flows {
            datapath.maps.lease(Signal::HoldNew)?;
            flows::adopt(old, &datapath.programs)?;
        }

        // Were the agent stopped part way, a missing pin has the rest rebuilt.
        for (name, _) in made().filter(|(name, _)| FLOW_MAPS[1..].contains(name)) {
            remove_if_present(&pins.path().join(name))?;
        }
        for (name, map) in made() {
            pins.pin(map.fd(), &pins.path().join(name))?;
        }
        datapath.old_flows = old_flows;
        Ok(datapath)
    }

    /// Loads the programs with maps of their own, and pins nothing.
    pub fn load_unpinned(options: &LoadOptions) -> Result<Self> {
        Self::create(
            std::iter::empty(),
            &sizes(&BTreeMap::new(), options)?,
            options,
        )
    }

    fn create(
        kept: impl Iterator<Item = (&'static str, std::path::PathBuf)>,
        sizes: &BTreeMap<&'static str, u32>,
        options: &LoadOptions,
    ) -> Result<Self> {
        let log_level = if options.log { u8::MAX } else { 0 };
        let has_mptcp = u8::from(std::path::Path::new("/proc/sys/net/mptcp").exists());
        let mut loader = EbpfLoader::new();
        loader
            // The programs read no kernel struct, so need none of its type information.
            .btf(None)
            .verifier_log_level(VerifierLogLevel::DEBUG)
            .override_global("FLOW_CAPACITY", &sizes["flows"], true)
            .override_global("KERNEL_HAS_MPTCP", &has_mptcp, true)
            .override_global("AYA_LOG_LEVEL", &log_level, true);
        for (name, size) in sizes {
            loader.map_max_entries(name, *size);
        }
        for (name, path) in kept {
            loader.map_pin_path(name, path);
        }
        let mut object = loader
            .load(OBJECT)
            .context("can't create the BPF maps; the agent needs root, and Linux 6.1 or later")?;
        let programs = load_programs(&mut object)?;
        let maps = Maps::collect(|name| take_map(&mut object, name))?;
        maps.layout.put(&0, &LAYOUT_VERSION)?;
        maps.settings.put(&0, &options.settings)?;
        let log = options
            .log
            .then(|| aya_log::EbpfLogger::init(&mut object))
            .transpose()?;
        Ok(Self {
            maps,
            programs,
            log,
            old_flows: None,
        })
    }

    /// Call once the programs are on every hook. Takes over the flows that the
    /// old ones opened in the meantime, if the flow table was replaced.
    pub fn finish_switch(&mut self) -> Result<()> {
        let adopted = self
            .old_flows
            .take()
            .map_or(Ok(()), |old| flows::adopt(&old, &self.programs));
        self.maps.end_lease(Signal::HoldNew)?;
        adopted
    }
}

/// Brings what is pinned to [`LAYOUT_VERSION`]. Each later version adds its
/// step from the one before here.
fn migrate(pins: &PinDir) -> Result<()> {
    match maps::pinned_version(pins.path())? {
        None | Some(LAYOUT_VERSION) => Ok(()),
        Some(version) => bail!(
            "{} has layout version {version}, and this build knows only version {LAYOUT_VERSION}. What is there keeps serving. Run the build that made it, or its `ebpf-proxy cleanup`",
            pins.path().display()
        ),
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
) -> Result<BTreeMap<&'static str, u32>> {
    let present = |name| pinned.get(name).map(|map| map.capacity);
    let mut sizes = BTreeMap::new();
    for table in Table::ALL {
        let grown = options
            .grow
            .filter(|(grown, _)| *grown == table)
            .map(|(_, size)| size);
        let mut size = grown
            .or(options.limits.fixed(table))
            .or(present(table.name()))
            .unwrap_or(table.first_size());
        if let Some(old) = pinned.get(table.name()).filter(|old| old.capacity > size) {
            let mut entries = 0;
            old.scan(|_, _| entries += 1)?;
            if entries > size {
                tracing::warn!(
                    "the table `{}` keeps room for its {entries} entries, which is more than the {size} asked for",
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
        .or(present("flows"))
        .unwrap_or_else(capacity::flows_for_machine);
    sizes.insert("flows", flows);
    sizes.insert("flow_index", flows.saturating_mul(KEYS_PER_FLOW));
    sizes.insert(
        "affinity",
        present("affinity")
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
            result = new.put(key, value);
        }
    })?;
    result
}

/// Verifying is most of the agent's start, so the programs load side by side.
fn load_programs(object: &mut Ebpf) -> Result<Programs> {
    let mut found: BTreeMap<_, _> = object.programs_mut().collect();
    let loaded = std::thread::scope(|scope| {
        let loading = Program::ALL.map(|program| {
            let found = found.remove(program.name());
            (
                program,
                scope.spawn(move || load_program(found.context("it isn't in the object")?)),
            )
        });
        let finish = |(program, thread): (Program, std::thread::ScopedJoinHandle<Result<_>>)| {
            let loaded = thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok((
                program,
                loaded.with_context(|| {
                    format!("the kernel won't load the program {}", program.name())
                })?,
            ))
        };
        loading.into_iter().map(finish).collect::<Result<_>>()
    })?;
    Ok(Programs(Arc::new(loaded)))
}

fn load_program(program: &mut aya::programs::Program) -> Result<(OwnedFd, u32)> {
    use aya::programs::Program::{CgroupSock, CgroupSockAddr, SchedClassifier};
    match program {
        SchedClassifier(classifier) => classifier.load()?,
        CgroupSockAddr(hook) => hook.load()?,
        CgroupSock(hook) => hook.load()?,
        _ => bail!("it has an unexpected type"),
    }
    let fd = program.fd()?.as_fd().try_clone_to_owned()?;
    let id = sys::program_id(fd.as_fd())?;
    Ok((fd, id))
}

fn take_map(object: &mut Ebpf, name: &str) -> Result<Arc<RawMap>> {
    use aya::maps::Map::{Array, HashMap, LpmTrie, PerCpuArray, RingBuf, SkStorage};
    match object.take_map(name) {
        Some(
            Array(map) | HashMap(map) | LpmTrie(map) | PerCpuArray(map) | RingBuf(map)
            | SkStorage(map),
        ) => Ok(Arc::new(RawMap::new(
            map.fd().as_fd().try_clone_to_owned()?,
        )?)),
        _ => bail!("the object has no map `{name}` of a type that can be pinned"),
    }
}
