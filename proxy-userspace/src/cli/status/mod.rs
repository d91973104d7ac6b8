//! `status`: the state of the proxy on this node, at a glance.

mod accelerators;
mod paths;

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use proxy_common::LAYOUT_VERSION;
use proxy_common::report::Outcome;
use serde::Serialize;

use self::accelerators::Accelerators;
use self::paths::PathStatus;
use super::access::open_maps;
use super::attachments::{self, PodDevice, SOCKET_PROGRAMS};
use super::catalog;
use super::devices::Devices;
use super::ejections::{self, EjectedBackend};
use super::output::{Report, or_dash, some_of};
use crate::admin::{self, Question};
use crate::datapath::Maps;
use crate::datapath::attach::Hook;
use crate::datapath::writer::node_id;
use crate::model::Printable;

#[derive(Serialize)]
pub struct Status {
    pin_dir: String,
    layout_version: u32,
    agent: Agent,
    paths: [PathStatus; 3],
    socket_hooks: Vec<String>,
    device_hooks: DeviceHooks,
    accelerators: Accelerators,
    /// A node's name, or its id in the maps if no agent says.
    ejected_nodes: Vec<String>,
    ejected_backends: Vec<EjectedBackend>,
    tables: Vec<Table>,
    connections: BTreeMap<&'static str, u64>,
    drops: BTreeMap<&'static str, u64>,
}

#[derive(Default, Serialize)]
struct Agent {
    /// Something holds the pin dir's lock.
    running: bool,
    version: Option<String>,
    node: Option<String>,
    /// The resources that it has not listed yet.
    awaiting: Vec<String>,
    /// Why a running agent did not answer.
    error: Option<String>,
}

#[derive(Default, Serialize)]
struct DeviceHooks {
    attached: usize,
    attached_by: Option<&'static str>,
    missing: Vec<String>,
    /// Why they could not be listed.
    error: Option<String>,
}

#[derive(Serialize)]
struct Table {
    name: &'static str,
    entries: u64,
    capacity: u32,
}

pub fn read(pin_dir: &Path) -> Result<Status> {
    let maps = open_maps(pin_dir)?;
    let running = is_locked(pin_dir).context("can't tell whether an agent is running")?;
    let mut agent = Agent {
        running,
        ..Agent::default()
    };
    let mut known_nodes = Vec::new();
    match running.then(|| admin::ask(pin_dir, &Question::default())) {
        Some(Ok(answer)) => {
            (agent.version, agent.node) = (Some(answer.version), Some(answer.node));
            (agent.awaiting, known_nodes) = (answer.awaited, answer.ejected);
        }
        Some(Err(error)) => agent.error = Some(format!("{error:#}")),
        None => {}
    }
    let counts = |drops: bool| -> io::Result<_> {
        let outcomes = Outcome::ALL
            .iter()
            .filter(|outcome| outcome.is_drop() == drops);
        outcomes
            .map(|outcome| Ok((outcome.name(), maps.outcome_count(*outcome)?)))
            .collect()
    };
    let socket_hooks = SOCKET_PROGRAMS.map(Hook::Socket).into_iter();
    let pod_devices =
        Devices::of_node(&maps).and_then(|mut devices| PodDevice::all(&mut devices, pin_dir));
    let tables = maps.usage()?.into_iter();
    Ok(Status {
        pin_dir: Printable(&pin_dir.to_string_lossy()).to_string(),
        // `Maps` opens no other.
        layout_version: LAYOUT_VERSION,
        agent,
        paths: paths::read(&maps, pin_dir, &pod_devices)?,
        socket_hooks: socket_hooks
            .filter(|hook| attachments::our_link(pin_dir, *hook).is_some())
            .map(Hook::name)
            .collect(),
        device_hooks: match &pod_devices {
            Ok(devices) => device_hooks(devices, maps.settings()?.tc_off == 0),
            Err(error) => DeviceHooks {
                error: Some(format!("{error:#}")),
                ..DeviceHooks::default()
            },
        },
        accelerators: Accelerators::read(&maps, pin_dir)?,
        ejected_nodes: ejected_nodes(&maps, &known_nodes)?,
        ejected_backends: ejections::all(&maps)?,
        tables: tables
            .map(|(name, entries, capacity)| Table {
                name,
                entries,
                capacity,
            })
            .collect(),
        connections: counts(false)?,
        drops: counts(true)?,
    })
}

/// Tests the lock by taking it briefly. An agent that is starting waits that long.
fn is_locked(pin_dir: &Path) -> io::Result<bool> {
    match File::open(pin_dir)?.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn device_hooks(devices: &[PodDevice], is_tc_on: bool) -> DeviceHooks {
    let mut summary = DeviceHooks::default();
    for device in devices {
        for (side, attached_by) in &device.sides {
            if attached_by.is_some() {
                (summary.attached, summary.attached_by) = (summary.attached + 1, *attached_by);
            } else if is_tc_on && device.foreign.is_empty() {
                summary.missing.push(format!("{} {side}", device.name));
            }
        }
    }
    summary
}

fn ejected_nodes(maps: &Maps, names: &[String]) -> io::Result<Vec<String>> {
    let mut nodes = Vec::new();
    if catalog::failover_holds(maps)? {
        maps.ejected.scan(|id, _| {
            let name = names.iter().find(|name| node_id(name) == id);
            nodes.push(name.cloned().unwrap_or_else(|| format!("id {}", id.id)));
        })?;
    }
    nodes.sort();
    Ok(nodes)
}

impl Agent {
    fn describe(&self) -> String {
        match (&self.version, &self.node, &self.error) {
            (Some(version), Some(node), _) if self.awaiting.is_empty() => {
                format!("running, version {version}, on {node}")
            }
            (Some(version), Some(node), _) => {
                format!(
                    "running, version {version}, on {node}; still waiting to list {}",
                    self.awaiting.join(", ")
                )
            }
            (.., Some(error)) => format!("running, but {error}"),
            _ => "not running: the kernel keeps serving, but follows no change".into(),
        }
    }
}

impl DeviceHooks {
    fn describe(&self) -> String {
        if let Some(error) = &self.error {
            return format!("unknown: {error}");
        }
        let mut text = format!(
            "{} of {} attached",
            self.attached,
            self.attached + self.missing.len()
        );
        text.extend(self.attached_by.map(|means| format!(", by {means}")));
        if !self.missing.is_empty() {
            text += &format!("; MISSING on {}", some_of(&self.missing));
        }
        text
    }
}

impl Report for Status {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let list = |items: &[String]| {
            if items.is_empty() {
                "none".into()
            } else {
                items.join(", ")
            }
        };
        writeln!(out, "Agent\t{}", self.agent.describe())?;
        writeln!(
            out,
            "Pins\t{}, layout version {}",
            self.pin_dir, self.layout_version
        )?;
        writeln!(out, "Socket hooks\t{}", list(&self.socket_hooks))?;
        writeln!(out, "Device hooks\t{}", self.device_hooks.describe())?;
        writeln!(out, "Accelerators\t{}", self.accelerators.describe())?;
        writeln!(out, "Ejected nodes\t{}", list(&self.ejected_nodes))?;
        if self.ejected_backends.is_empty() {
            writeln!(out, "Ejected backends\tnone")?;
        }
        for EjectedBackend {
            service,
            address,
            terms,
        } in &self.ejected_backends
        {
            writeln!(
                out,
                "Ejected backend\t{address} of {}, {terms}",
                or_dash(service)
            )?;
        }

        writeln!(out, "\nPATH\tSTATE\tCONNECTIONS\tOPEN\tDETAIL")?;
        for PathStatus {
            name,
            state,
            connections,
            open,
            detail,
        } in &self.paths
        {
            writeln!(
                out,
                "{name}\t{state}\t{connections}\t{}\t{detail}",
                or_dash(open)
            )?;
        }

        writeln!(out, "\nTABLE\tENTRIES\tCAPACITY\tUSE")?;
        for Table {
            name,
            entries,
            capacity,
        } in &self.tables
        {
            writeln!(
                out,
                "{name}\t{entries}\t{capacity}\t{}%",
                entries * 100 / u64::from(*capacity).max(1)
            )?;
        }
        for (heading, counts) in [("OUTCOME", &self.connections), ("DROPS", &self.drops)] {
            writeln!(out, "\n{heading}\tCOUNT")?;
            let seen: Vec<_> = counts.iter().filter(|(_, count)| **count != 0).collect();
            if seen.is_empty() {
                writeln!(out, "none\t0")?;
            }
            for (outcome, count) in seen {
                writeln!(out, "{outcome}\t{count}")?;
            }
        }
        Ok(())
    }
}
