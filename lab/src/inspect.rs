//! Looking at a node's proxy from outside: its process, its metrics and its state in the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData, MapInfo};
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use nix::net::if_::if_nametoindex;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::Value;

use crate::{Host, Node, eventually, program};

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

/// A value of the agent's `interfaces` map.
type Device = [u8; 20];

/// What a proxy's process has used. Programs that it started are not counted.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub open_files: usize,
}

impl Node {
    pub fn proxy_usage(&self) -> Result<Usage> {
        let pid = self.running_proxy()?;
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let resident_kib = number_after(&status, "VmRSS:").context("no VmRSS")?;
        Ok(Usage {
            cpu: cpu_time(pid)?,
            resident_bytes: resident_kib * 1024,
            open_files: fs::read_dir(format!("/proc/{pid}/fd"))?.count(),
        })
    }

    /// The proxy's process id, or the end of its log if it has exited.
    pub fn running_proxy(&self) -> Result<u32> {
        let mut proxy = self.proxy();
        let proxy = proxy.as_mut().context("the node runs no proxy")?;
        proxy.check_running()?;
        Ok(proxy.pid())
    }

    /// Runs `ebpf-proxy` with arguments that have no spaces.
    pub fn cli_text(&self, line: &str) -> Result<String> {
        self.run(self.cli()?.args(line.split(' ')))
    }

    pub fn cli_json(&self, line: &str) -> Result<Value> {
        Ok(self.cli_text(&format!("{line} -o json"))?.parse()?)
    }

    pub fn metrics(&self) -> Result<String> {
        Ok(self
            .http_get((Ipv4Addr::LOCALHOST, METRICS_PORT).into(), "/metrics")?
            .1)
    }

    /// The sum of the series that start with `prefix`. It fails if there is none.
    pub fn metric(&self, prefix: &str) -> Result<f64> {
        let page = self.metrics()?;
        let values = (page.lines().filter(|line| line.starts_with(prefix)))
            .filter_map(|line| line.rsplit(' ').next()?.parse().ok());
        let sum = values.reduce(|sum: f64, value| sum + value);
        sum.with_context(|| format!("{} has no metric {prefix}", self.name()))
    }

    /// Waits for this project's agent to pass `/readyz`.
    pub fn wait_until_ready(&self) -> Result<()> {
        eventually(|| {
            if let Err(exited) = self.running_proxy() {
                return Ok(Err(exited));
            }
            let (status, page) =
                self.http_get((Ipv4Addr::LOCALHOST, HEALTH_PORT).into(), "/readyz")?;
            ensure!(status == 200, "{} is not ready: {page}", self.name());
            Ok(Ok(()))
        })?
    }

    /// Fails unless the pod's device has a tc program.
    pub fn has_programs_for(&self, pod: &Host) -> Result<()> {
        let (device, hooks) = (self.veth_of(pod), self.attachments()?);
        let mut devices = hooks.keys().filter_map(|hook| hook.split(' ').next());
        let is_attached = devices.any(|name| name.trim_matches('"') == device);
        ensure!(is_attached, "nothing is attached to {device}: {hooks:?}");
        Ok(())
    }

    /// Conntrack serves a pod at once, but the tc path and the socket path's retries need programs on
    /// its device. A running agent lists the device in `interfaces` when it has attached what it will.
    pub(crate) fn wait_until_device_is_known(&self, pod: &Host) -> Result<()> {
        let launch = self.launch();
        if !launch.proxy.is_ours() || launch.binary.is_some() {
            return Ok(());
        }
        let veth = self.veth_of(pod);
        let index = self.enter(|| Ok(if_nametoindex(veth.as_str())?))?;
        eventually(|| {
            if self.proxy().is_some() {
                let map = Map::HashMap(MapData::from_pin(self.pin("interfaces"))?);
                let device = HashMap::<_, u32, Device>::try_from(map)?.get(&index, 0);
                device.with_context(|| format!("the agent doesn't know {veth}"))?;
            }
            Ok(())
        })
    }

    /// Kills the agent and runs `ebpf-proxy cleanup`.
    pub fn uninstall(&self) -> Result<()> {
        self.kill_proxy();
        self.run(self.cli()?.arg("cleanup")).map(drop)
    }

    /// Runs `bpftool --json` on this node. No output reads as null.
    pub fn bpftool(&self, arguments: &[&str]) -> Result<Value> {
        let output = self.run(program("bpftool")?.arg("--json").args(arguments))?;
        Ok(match output.trim() {
            "" => Value::Null,
            text => serde_json::from_str(text)?,
        })
    }

    /// The path of the agent's pinned map `name`.
    pub fn pin(&self, name: &str) -> String {
        self.pin_dir().join(name).display().to_string()
    }

    /// A pinned map's entries: `key` and `value` as bytes, and `formatted` with named fields.
    pub fn map_entries(&self, name: &str) -> Result<Vec<Value>> {
        let dump = self.bpftool(&["map", "dump", "pinned", &self.pin(name)])?;
        Ok(serde_json::from_value(dump)?)
    }

    /// The agent's loaded programs by name, told from other nodes' by the pinned maps they use.
    pub fn programs(&self) -> Result<BTreeMap<String, ProgramInfo>> {
        let pinned = self.pinned_maps()?;
        let is_ours = |info: &ProgramInfo| maps_of(info).iter().any(|id| pinned.contains(id));
        // Listed oldest first, so a replaced program that is not yet freed gives way.
        let programs = loaded_programs().flatten().filter(is_ours);
        Ok(programs.map(|info| (name_of(&info), info)).collect())
    }

    /// The memory that the kernel charges for all of the agent's maps, pinned or not.
    pub fn map_bytes(&self) -> Result<u64> {
        let mut maps = self.pinned_maps()?;
        maps.extend(self.programs()?.values().flat_map(maps_of));
        let bytes_of = |id: &u32| {
            let shown = self.bpftool(&["map", "show", "id", &id.to_string()])?;
            shown["bytes_memlock"].as_u64().context("no bytes_memlock")
        };
        maps.iter().map(bytes_of).sum()
    }

    fn pinned_maps(&self) -> Result<BTreeSet<u32>> {
        let pins = fs::read_dir(self.pin_dir())?.flatten();
        let maps = pins.filter_map(|pin| MapInfo::from_pin(pin.path()).ok());
        Ok(maps.map(|map| map.id()).collect())
    }

    /// The ids of the programs on each of the node's cgroup and device hooks that has any.
    pub fn attachments(&self) -> Result<BTreeMap<String, Vec<u32>>> {
        let mut hooks = BTreeMap::<_, Vec<_>>::new();
        let mut note = |hook: String, id: Option<u64>| {
            let id = id.context("an attachment has no id")?.try_into()?;
            hooks.entry(hook).or_default().push(id);
            anyhow::Ok(())
        };
        let cgroup = self.cgroup_root().display().to_string();
        for entry in items(&self.bpftool(&["cgroup", "show", &cgroup])?) {
            note(
                format!("cgroup {}", entry["attach_type"]),
                entry["id"].as_u64(),
            )?;
        }
        for entry in items(&self.bpftool(&["net", "show"])?[0]["tc"]) {
            // Only a newer bpftool lists tcx, so that is asked for below.
            if entry["kind"]
                .as_str()
                .is_some_and(|kind| kind.starts_with("clsact"))
            {
                let hook = format!("{} {}", entry["devname"], entry["kind"]);
                note(hook, entry["id"].as_u64())?;
            }
        }
        let devices = self.run(program("ip")?.args(["-json", "link"]))?;
        for device in items(&serde_json::from_str(&devices)?) {
            let device = device["ifname"].as_str().context("a device has no name")?;
            for side in [TcAttachType::Ingress, TcAttachType::Egress] {
                // A kernel without tcx refuses the question.
                let found = self.enter(|| Ok(SchedClassifier::query_tcx(device, side).ok()))?;
                for info in found.into_iter().flat_map(|(_, programs)| programs) {
                    note(format!("{device} {side:?}"), Some(info.id().into()))?;
                }
            }
        }
        Ok(hooks)
    }
}

pub(crate) fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(pid.try_into()?))?
        .now()?
        .into())
}

fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

fn maps_of(program: &ProgramInfo) -> Vec<u32> {
    program.map_ids().ok().flatten().unwrap_or_default()
}

fn name_of(program: &ProgramInfo) -> String {
    String::from_utf8_lossy(program.name()).into_owned()
}

fn number_after(text: &str, label: &str) -> Option<u64> {
    let (_, rest) = text.split_once(label)?;
    rest.split_whitespace().next()?.parse().ok()
}
