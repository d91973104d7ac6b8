//! Whether each of the three paths is serving, and how much.

use std::path::Path as Folder;

use anyhow::Result;
use proxy_common::policy::Path;
use serde::Serialize;

use crate::cli::attachments::{self, PodDevice};
use crate::cli::output::some_of;
use crate::datapath::attach::Hook;
use crate::datapath::connections::{self, Connection};
use crate::datapath::{Maps, Program, nftables};

#[derive(Serialize)]
pub struct PathStatus {
    pub name: &'static str,
    /// `on`, `partial`, `off`, `down` or `unknown`.
    pub state: &'static str,
    /// Given a backend since the maps were made.
    pub connections: u64,
    /// `None` if they can't be read.
    pub open: Option<u64>,
    pub detail: String,
}

/// A state and its detail.
type State = (&'static str, String);

pub fn read(
    maps: &Maps,
    pin_dir: &Folder,
    pod_devices: &Result<Vec<PodDevice>>,
) -> Result<[PathStatus; 3]> {
    let status = |path: Path, (state, detail), open: Option<[u64; 3]>| {
        anyhow::Ok(PathStatus {
            name: path.name(),
            state,
            connections: maps.connection_count(path)?,
            open: open.map(|open| open[path as usize]),
            detail,
        })
    };
    let on_tc = count_open(|visit| connections::scan_tc(maps, visit));
    let tracked = count_open(|visit| connections::scan_conntrack(maps, visit));
    Ok([
        status(Path::Socket, socket(maps, pin_dir)?, tracked)?,
        status(Path::Tc, tc(maps, pod_devices)?, on_tc)?,
        status(Path::Conntrack, conntrack(maps), tracked)?,
    ])
}

/// By path.
fn count_open(scan: impl FnOnce(&mut dyn FnMut(Connection)) -> Result<()>) -> Option<[u64; 3]> {
    let mut open = [0; 3];
    scan(&mut |flow| open[flow.path as usize] += u64::from(flow.is_open_to_a_service())).ok()?;
    Some(open)
}

fn socket(maps: &Maps, pin_dir: &Folder) -> Result<State> {
    let hooks = [Program::Connect4, Program::Connect6].map(Hook::Socket);
    let (state, detail) = match hooks.map(|hook| attachments::our_link(pin_dir, hook).is_some()) {
        [false, false] => ("off", "no connect hook is attached"),
        [true, false] | [false, true] => ("partial", "one family's connect hook is missing"),
        _ if maps.settings()?.socket_host_only != 0 => {
            ("on", "for the node only: --socket-lb is host")
        }
        _ => ("on", "for the node and its pods"),
    };
    Ok((state, detail.into()))
}

fn tc(maps: &Maps, pod_devices: &Result<Vec<PodDevice>>) -> Result<State> {
    let devices = match pod_devices {
        _ if maps.settings()?.tc_off != 0 => return Ok(("off", "--tc-lb is off".into())),
        Err(error) => return Ok(("unknown", format!("{error:#}"))),
        Ok(devices) => devices,
    };
    let mut left_out = Vec::new();
    for device in devices {
        let obstacle = device.obstacle(maps)?;
        left_out.extend(obstacle.map(|reason| format!("{} {reason}", device.name)));
    }
    let served = format!(
        "on {} of {} pod devices",
        devices.len() - left_out.len(),
        devices.len()
    );
    Ok(if left_out.is_empty() {
        ("on", served)
    } else {
        ("partial", format!("{served}; {}", some_of(left_out)))
    })
}

fn conntrack(maps: &Maps) -> State {
    if let Err(error) = maps.require_node_namespace() {
        return ("unknown", format!("{error:#}"));
    }
    let (table, unserved) = (nftables::TABLE, nftables::unserved_families());
    if unserved.is_empty() {
        ("on", format!("in the nftables table {table}"))
    } else {
        let families = some_of(unserved);
        (
            "down",
            format!("the nftables table {table} is missing for {families}: run `ebpf-proxy check`"),
        )
    }
}
