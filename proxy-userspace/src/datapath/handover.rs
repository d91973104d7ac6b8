//! Moving the tc path's flows to conntrack, without breaking them.
//!
//! Only the flow table knows their backends. So before it is replaced or removed, each
//! flow is written to conntrack's table as the NAT that kube-proxy would have set up.

use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use bytemuck::Pod;
use proxy_common::flow::{Flow, Form};
use proxy_common::net::{TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::service::{Member, MemberKey, ServicePortId};
use proxy_common::time::SECOND;

use super::conntrack::{Conntrack, Markers, Marking, Translation};
use super::{FlowTable, Map, Maps, Signals};

/// How long a handshake that is under way may take to be answered.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(1);
/// A packet can make a new entry between the removal of the old one and the insertion.
const INSERT_TRIES: usize = 3;

/// Leaves the node to another proxy. Afterwards the programs translate nothing, so they
/// can be detached in any order.
pub fn leave_node(maps: &Maps) -> Result<()> {
    // In this order: with `services` empty, the other two would have packets refused.
    clear(&maps.cluster_ips)?;
    clear(&maps.ranges)?;
    clear(&maps.services)?;
    drain(&maps.flow_table(), maps)
}

/// Empties `table`. The tc path opens no flow until the [`Signal::Draining`] lease ends.
pub(super) fn drain(table: &FlowTable, maps: &Maps) -> Result<()> {
    let (signals, timeouts) = (maps.signals(), maps.settings()?.timeouts);
    signals.lease(Signal::Draining)?;
    await_handshakes(|| {
        let mut is_under_way = false;
        table.scan(|_, flow| is_under_way |= awaits_answer(flow))?;
        Ok(is_under_way)
    })?;
    let mut buckets = Vec::new();
    table.scan(|index, _| buckets.push(index))?;
    buckets.dedup();
    if buckets.is_empty() {
        return Ok(());
    }

    let mut handover = Handover::begin(signals, &maps.members, Some(Markers::new(maps)))?;
    for index in buckets {
        handover.renew_leases()?;
        let mut flows: Vec<_> = table.get(index)?.iter().copied().collect();
        flows.retain(|flow| !flow.is_expired(super::now(), &timeouts));
        // A direct connection's own tuple is free only once the Service's flow has left it.
        flows.sort_by_key(|flow| flow.service_port == ServicePortId::NONE);
        for flow in &flows {
            if handover.is_worth_moving(flow)? {
                let translated = flow.request(Form::Translated);
                handover.move_flow(flow, &translated, None, flow.timeout(&timeouts));
            }
        }
        table.empty(index)?;
    }
    handover.finish()
}

/// Whether this is a TCP handshake that has only just begun.
pub(super) fn awaits_answer(flow: &Flow) -> bool {
    flow.protocol == TCP && !flow.is_answered() && super::now().since(flow.opened) < SECOND
}

pub(super) fn await_handshakes(
    mut any_under_way: impl FnMut() -> io::Result<bool>,
) -> io::Result<()> {
    let deadline = Instant::now() + HANDSHAKE_PATIENCE;
    // Each check follows a pause, in which programs that missed the lease have finished.
    loop {
        thread::sleep(Duration::from_millis(10));
        if !any_under_way()? || Instant::now() >= deadline {
            return Ok(());
        }
    }
}

/// While this lasts, the programs drop the packets of the TCP flows that they still have, and
/// TCP sends them again. A datagram isn't sent again, so none is held: for a moment both
/// tables have its flow, and a reply finds its way through either.
pub(super) struct Handover<'a> {
    pub conntrack: Conntrack,
    signals: Signals,
    members: &'a Map<MemberKey, Member>,
    marking: Option<Marking>,
    renewed: Instant,
    moved: usize,
    failures: Vec<io::Error>,
}

impl<'a> Handover<'a> {
    pub fn begin(
        signals: Signals,
        members: &'a Map<MemberKey, Member>,
        markers: Option<Markers>,
    ) -> Result<Self> {
        let conntrack = Conntrack::open().context("can't reach conntrack")?;
        signals.lease(Signal::HoldAll)?;
        Ok(Self {
            conntrack,
            signals,
            members,
            marking: markers.map(|markers| markers.begin()).transpose()?,
            renewed: Instant::now(),
            moved: 0,
            failures: Vec::new(),
        })
    }

    pub fn renew_leases(&mut self) -> io::Result<()> {
        if self.renewed.elapsed() > Duration::from_secs(1) {
            self.renewed = Instant::now();
            self.signals.lease(Signal::Draining)?;
            self.signals.lease(Signal::HoldAll)?;
        }
        Ok(())
    }

    pub fn is_worth_moving(&self, flow: &Flow) -> io::Result<bool> {
        if flow.protocol == TCP {
            return Ok(flow.is_answered() && !flow.is_closed());
        }
        // An idle flow has yet to notice that its backend has left.
        let backend = MemberKey::new(flow.service_port, (flow.backend, flow.backend_port));
        Ok(flow.service_port == ServicePortId::NONE
            || (self.members.get(&backend)?).is_some_and(|member| member.serving != 0))
    }

    /// Replaces the entry that conntrack has for the flow under the tuple `known_as`.
    /// `leaves_as` is its last form, if the programs gave it one after netfilter.
    pub fn move_flow(
        &mut self,
        flow: &Flow,
        known_as: &Tuple,
        leaves_as: Option<Tuple>,
        millis: u32,
    ) {
        let original = flow.request(Form::Original);
        let moved = self.conntrack.take(known_as).and_then(|old| {
            // The CNI may have masqueraded it.
            let onward = old.filter(|old| old.flow.original == *known_as);
            let translated = leaves_as
                .or(onward.map(|old| old.flow.translated))
                .unwrap_or(*known_as);
            let mark = old.map_or(0, |old| old.mark);
            self.insert(
                &Translation {
                    original,
                    translated,
                },
                mark,
                millis,
            )
        });
        self.note(moved);
    }

    pub fn insert(&mut self, flow: &Translation, mark: u32, millis: u32) -> io::Result<()> {
        if let Some(marking) = &self.marking
            && flow.original.protocol != TCP
        {
            marking.mark(&flow.original);
        }
        for _ in 1..INSERT_TRIES {
            match self
                .conntrack
                .insert_established(flow, mark, millis / SECOND)
            {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    self.conntrack.take(&flow.original)?;
                    self.conntrack.take(&flow.translated.reversed())?;
                }
                outcome => return outcome,
            }
        }
        self.conntrack
            .insert_established(flow, mark, millis / SECOND)
    }

    pub fn note(&mut self, moved: io::Result<()>) {
        match moved {
            Ok(()) => self.moved += 1,
            Err(error) => self.failures.push(error),
        }
    }

    /// A flow that conntrack refused is reported, and doesn't fail the rest.
    pub fn finish(self) -> Result<()> {
        self.signals.end_lease(Signal::HoldAll)?;
        tracing::info!("handed {} open flows to conntrack", self.moved);
        if let Some(cause) = self.failures.first() {
            tracing::warn!(
                "conntrack refused {} flows, which will break: {cause}",
                self.failures.len()
            );
        }
        Ok(())
    }
}

fn clear<K: Pod, V: Pod>(map: &Map<K, V>) -> io::Result<()> {
    map.entries()?
        .iter()
        .try_for_each(|(key, _)| map.remove(key))
}
