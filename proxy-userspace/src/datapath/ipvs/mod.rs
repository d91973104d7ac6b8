//! Taking a node over from kube-proxy's IPVS mode, without breaking its connections.
//!
//! IPVS translates a connection itself. Conntrack has an entry for it too, with the backend
//! and any masquerade, so that entry can be written again as ordinary NAT. But IPVS removes
//! whatever entry has a connection's tuple when it forgets the connection. So the
//! connections wait in a [`shelter`], which is another conntrack zone, while IPVS is emptied.
//!
//! Any step can be repeated, so a run that is killed is followed by one that finishes.

pub mod addresses;
pub mod table;

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use proxy_common::net::{TCP, UDP};

use super::Maps;
use super::conntrack::{Conntrack, Entry, Established, Markers, Zone};
use super::nftables::shelter;
use crate::network::Network;
use crate::network::netlink::Netlink;

/// IPVS tries again after a minute to forget a connection that a packet was using.
const EXPIRY_PATIENCE: Duration = Duration::from_secs(75);
/// A packet that was crossing the node at a change has left it after this long.
const IN_TRANSIT: Duration = Duration::from_millis(10);

/// Moves IPVS's connections to conntrack, and removes its virtual servers and `kube-ipvs0`.
/// The conntrack path must be serving.
pub fn leave(maps: &Maps) -> Result<()> {
    let mut netlink = Netlink::open()?;
    // Without the device, any virtual servers are another program's.
    if Network::read(&mut netlink)?.ipvs_device().is_some() {
        move_into_shelter().context("IPVS keeps serving its connections")?;
        table::flush().context("can't remove IPVS's virtual servers")?;
        await_expiry()?;
        move_out_of_shelter()?;
        // With the device gone, the tc path would take these flows for new ones.
        Markers::new(maps).mark_all()?;
        addresses::remove_device(&mut netlink).context("can't remove kube-ipvs0")?;
    }
    let kept = addresses::release_unused(&mut netlink)?;
    if kept > 0 {
        tracing::info!(
            "{kept} Service addresses stay local, since sockets of the node have them as their source: run this again once those have closed"
        );
    }
    Ok(())
}

/// Removes what [`leave`] may have left in the kernel.
pub fn remove_traces() -> Result<()> {
    if shelter::is_open() {
        move_out_of_shelter()?;
    }
    Ok(addresses::release_all(&mut Netlink::open()?)?)
}

fn move_into_shelter() -> Result<()> {
    // A connection of ours may have the tuple of one that IPVS has yet to forget.
    let listed: HashSet<_> = table::connections()?.into_iter().collect();
    let is_at_risk = |entry: &Entry| !entry.is_dnat || listed.contains(&entry.flow.original);
    let mut conntrack = Conntrack::open()?;
    let connections = open_connections(&mut conntrack, Zone::Default, is_at_risk)?;
    for connection in &connections {
        conntrack.replace(None, connection, shelter::ZONE).context(
            "conntrack refused a connection; it needs zones, and capacity for a second entry for each",
        )?;
    }
    let tuples = (connections.iter()).flat_map(|connection| {
        [
            connection.flow.original,
            connection.flow.translated.reversed(),
        ]
    });
    shelter::admit(&Vec::from_iter(tuples)).context("can't write an nftables table")?;
    thread::sleep(IN_TRANSIT);
    Ok(())
}

fn await_expiry() -> Result<()> {
    let deadline = Instant::now() + EXPIRY_PATIENCE;
    let mut left = usize::MAX;
    while left > 0 {
        ensure!(
            Instant::now() < deadline,
            "IPVS still has {left} connections. They are served meanwhile: stop kube-proxy, and run this again"
        );
        left = table::connections()?.len();
        thread::sleep(10 * IN_TRANSIT);
    }
    Ok(())
}

fn move_out_of_shelter() -> Result<()> {
    let mut conntrack = Conntrack::open()?;
    let connections = open_connections(&mut conntrack, shelter::ZONE, |_| true)?;
    for connection in &connections {
        conntrack
            .replace(None, connection, Zone::Default)
            .context("conntrack refused a connection. All are served meanwhile: run this again")?;
    }
    shelter::close()?;
    thread::sleep(IN_TRANSIT);
    for protocol in [TCP, UDP] {
        conntrack.remove_where(protocol, |entry| {
            Ok(entry.zone() == shelter::ZONE && entry.flow.changes_destination())
        })?;
    }
    tracing::info!(
        "handed {} of IPVS's connections to conntrack",
        connections.len()
    );
    Ok(())
}

/// Those in `zone` that have a backend. An unanswered SYN is sent again, and gets a new one.
fn open_connections(
    conntrack: &mut Conntrack,
    zone: Zone,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Result<Vec<Established>> {
    let mut connections = Vec::new();
    conntrack.scan(None, |entry| {
        let is_open = match entry.flow.original.protocol {
            TCP => entry.is_answered && entry.is_open(),
            protocol => protocol == UDP,
        };
        if is_open && entry.zone() == zone && entry.flow.changes_destination() && is_wanted(&entry)
        {
            connections.push(Established {
                flow: entry.flow,
                mark: entry.mark,
                seconds: entry.seconds_left + 1,
            });
        }
        Ok(())
    })?;
    Ok(connections)
}
