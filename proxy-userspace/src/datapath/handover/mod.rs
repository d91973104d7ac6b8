//! Leaving a node to kube-proxy without breaking its connections.
//!
//! Only the flow table knows where a connection on the packet path leads. Before the programs go,
//! each one is written to netfilter's table as the NAT that kube-proxy would have set up.

mod conntrack;

use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use bytemuck::Pod;
use proxy_common::flow::{Flow, FlowKind, Form, Timeouts};
use proxy_common::net::{TCP, UDP};
use proxy_common::node::Signal;
use proxy_common::service::{MemberKey, ServicePortId};

use self::conntrack::{Conntrack, Entry};
use crate::datapath::{Map, Maps};

/// For handshakes and UDP replies that are on their way.
const DRAIN: Duration = Duration::from_secs(1);
/// A reply can make a new entry between the removal of the old one and the insertion.
const INSERT_TRIES: usize = 3;
const FLOWS_PER_LEASE: usize = 1000;

/// Afterwards the programs translate nothing, so they can be detached in any order.
pub fn to_netfilter(maps: &Maps) -> Result<()> {
    // The first two would have packets refused once the third is empty.
    clear(&maps.cluster_ips)?;
    clear(&maps.ranges)?;
    clear(&maps.services)?;
    let flows = service_flows(maps)?;
    if flows.is_empty() {
        return Ok(());
    }

    let timeouts = maps.settings.get(&0)?.unwrap_or_default().timeouts;
    let mut conntrack = Conntrack::open().context("can't reach conntrack")?;
    let datagrams = move_udp_flows(maps, &mut conntrack, &timeouts, flows);
    thread::sleep(DRAIN);

    let connections = move_connections(maps, &mut conntrack, &timeouts);
    end_flows(maps)?;
    maps.end_lease(Signal::HoldAll)?;
    connections.and(datagrams)
}

/// A datagram isn't sent again, so none is held. For a moment both tables have the flow, and a
/// reply finds its way through either. That can't be had where the programs change the source
/// behind netfilter's back, so those flows choose a backend again.
fn move_udp_flows(
    maps: &Maps,
    conntrack: &mut Conntrack,
    timeouts: &Timeouts,
    mut flows: Vec<Flow>,
) -> Result<()> {
    let now = crate::datapath::now();
    flows.retain(|flow| flow.protocol == UDP);
    // That moment is shortest for the last, which should be those that go on sending.
    flows.sort_by_key(Flow::is_live);

    let mut outcome = Ok(());
    for flow in flows.iter().filter(|flow| {
        flow.kind() == FlowKind::Forwarded
            && flow.masquerades == 0
            && !flow.is_expired(now, timeouts)
    }) {
        // An idle flow has yet to notice that its backend has left.
        let backend = MemberKey::new(flow.service_port, (flow.backend, flow.backend_port));
        if (maps.members.get(&backend)?).is_some_and(|member| member.serving != 0) {
            outcome = outcome.and(move_flow(conntrack, flow, timeouts));
        }
    }
    // The programs let go of each flow at its next datagram.
    maps.advance_epoch()?;
    // Netfilter has seen these untranslated, and would keep them so for as long as they are used.
    for flow in flows.iter().filter(|flow| flow.kind() == FlowKind::Host) {
        conntrack.take(&flow.request(Form::Dialled))?;
    }
    outcome.context("netfilter refused a UDP flow")
}

/// Their packets are dropped meanwhile, and TCP sends them again.
fn move_connections(maps: &Maps, conntrack: &mut Conntrack, timeouts: &Timeouts) -> Result<()> {
    maps.lease(Signal::HoldAll)?;
    let mut flows = service_flows(maps)?;
    let now = crate::datapath::now();
    flows.retain(|flow| {
        flow.protocol == TCP
            && flow.is_answered()
            && !flow.is_closed()
            && !flow.is_expired(now, timeouts)
    });

    let (mut lost, mut cause) = (0, None);
    for batch in flows.chunks(FLOWS_PER_LEASE) {
        maps.lease(Signal::HoldAll)?;
        for flow in batch {
            if let Err(error) = move_flow(conntrack, flow, timeouts) {
                (lost, cause) = (lost + 1, Some(error));
            }
        }
    }
    tracing::info!(
        "handed {} open TCP connections to netfilter",
        flows.len() - lost
    );
    cause
        .map_or(Ok(()), Err)
        .with_context(|| format!("netfilter refused {lost} of them"))
}

fn move_flow(conntrack: &mut Conntrack, flow: &Flow, timeouts: &Timeouts) -> io::Result<()> {
    let seconds = flow.timeout(timeouts) / 1000;
    let (dialled, inside) = (flow.request(Form::Dialled), flow.request(Form::Inside));
    let is_host = flow.kind() == FlowKind::Host;
    let old = conntrack.take(if is_host { &dialled } else { &inside })?;
    let leaves_as = match &old {
        _ if flow.wire_port != 0 => flow.request(Form::Wire),
        // The CNI may have masqueraded it.
        Some(old) if !is_host && old.request == inside => old.leaves_as,
        _ => inside,
    };
    let entry = Entry {
        request: dialled,
        leaves_as,
        mark: old.map_or(0, |old| old.mark),
    };
    for _ in 1..INSERT_TRIES {
        match conntrack.insert_established(&entry, seconds) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                conntrack.take(&dialled)?;
                conntrack.take(&leaves_as.reversed())?;
            }
            outcome => return outcome,
        }
    }
    conntrack.insert_established(&entry, seconds)
}

/// A packet can find its flow without the index, so the slots are emptied too.
fn end_flows(maps: &Maps) -> io::Result<()> {
    clear(&maps.flow_index)?;
    let mut taken = Vec::new();
    maps.flows.scan(|slot, flow| {
        taken.extend((flow.kind() != FlowKind::Free).then_some((slot, flow.generation)))
    })?;
    taken.into_iter().try_for_each(|(slot, generation)| {
        let free = Flow {
            generation: generation.wrapping_add(1),
            ..Flow::default()
        };
        maps.flows.put(&slot, &free)
    })
}

fn service_flows(maps: &Maps) -> io::Result<Vec<Flow>> {
    let mut flows = Vec::new();
    maps.scan_flows(|flow| {
        flows.extend((flow.service_port != ServicePortId::NONE).then_some(flow))
    })?;
    Ok(flows)
}

fn clear<K: Pod, V: Pod>(map: &Map<K, V>) -> io::Result<()> {
    map.entries()?
        .iter()
        .try_for_each(|(key, _)| map.remove(key))
}
