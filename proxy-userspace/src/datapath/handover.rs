//! Moving the tc path's flows to conntrack, without breaking them.
//!
//! Only the flow table knows their backends. So before it is replaced or removed, each
//! flow is written to conntrack's table as the NAT that kube-proxy would have set up.

use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use bytemuck::Pod;
use proxy_common::flow::{Flow, Form, Insertion, Timeouts, WAYS};
use proxy_common::net::{TCP, Tuple};
use proxy_common::node::Signal;
use proxy_common::service::{Member, MemberKey, ServicePortId};
use proxy_common::time::SECOND;

use super::conntrack::{Conntrack, Established, Markers, Marking, Translation, Zone};
use super::{FlowTable, Map, Maps, Signals};

/// How long a handshake that is under way may take to be answered.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(1);
/// A packet that was crossing the node at a change has left it after this long.
const IN_TRANSIT: Duration = Duration::from_millis(10);
/// Where an [`interim_flow`] leads. No Service has this port.
const INTERIM_PORT: u16 = 0;
/// No packet is in this zone, so replies don't find an interim flow's entry.
const INTERIM_ZONE: Zone = Zone::OfReplies(0xebf0);

/// Leaves the node to another proxy. Afterwards the programs translate nothing, so they
/// can be detached in any order.
pub fn leave_node(maps: &Maps) -> Result<()> {
    // First, since a UDP flow that finds its Service gone ends.
    let drained = drain(&maps.flow_table(), maps);
    // In this order: with `services` empty, the other two would have packets refused.
    clear(&maps.cluster_ips)?;
    clear(&maps.ranges)?;
    clear(&maps.services)?;
    drained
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
    // TCP is held until its flow has moved, so it goes first.
    for &index in &buckets {
        handover.renew_leases()?;
        let (mut tcp, mut udp) = (Vec::new(), Vec::new());
        for flow in table.get(index)?.iter() {
            // An agent that was killed may have left an interim flow.
            if !flow.is_expired(super::now(), &timeouts)
                && flow.backend_port != INTERIM_PORT
                && handover.is_worth_moving(flow)?
            {
                (if flow.protocol == TCP {
                    &mut tcp
                } else {
                    &mut udp
                })
                .push(*flow);
            }
        }
        tcp.sort_by_key(is_direct);
        for flow in &tcp {
            let translated = flow.request(Form::Translated);
            handover.move_flow(flow, &translated, None, flow.timeout(&timeouts));
        }
        table.change(index, |bucket| {
            bucket.retain(|flow| {
                flow.superseded = 0;
                udp.iter().any(|kept| is_same(kept, flow))
            });
        })?;
    }
    for _ in 0..WAYS {
        buckets = move_a_udp_flow_each(table, &buckets, &mut handover, &timeouts)?;
    }
    handover.finish()
}

/// A direct connection's own tuple is free only once the Service's flow has left it, so
/// it moves after that one.
fn is_direct(flow: &Flow) -> bool {
    flow.service_port == ServicePortId::NONE
}

fn is_same(one: &Flow, other: &Flow) -> bool {
    one.request(Form::Translated) == other.request(Form::Translated)
}

/// Takes the requests of `flow` to its own frontend, at a port that conntrack leads on to
/// the backend.
fn interim_flow(flow: &Flow, epoch: u32) -> Flow {
    Flow {
        service_port: ServicePortId::NONE,
        backend: flow.frontend,
        backend_port: INTERIM_PORT,
        translated_port: flow.client_port,
        epoch,
        counted: 0,
        ..*flow
    }
}

/// Moves one flow out of each of `buckets`, and returns those that had one.
///
/// A datagram isn't sent again, so it can't be held. Conntrack's old entry for a flow and its
/// new one have the same reply, so they can't both exist. And a request that met the wrong
/// one would get another source port, or another backend. So while the entry is replaced,
/// requests take an [`interim_flow`] that needs neither. Replies find their way through either.
fn move_a_udp_flow_each(
    table: &FlowTable,
    buckets: &[u32],
    handover: &mut Handover,
    timeouts: &Timeouts,
) -> Result<Vec<u32>> {
    let (epoch, mut moving) = (handover.signals.epoch()?, Vec::new());
    for &index in buckets {
        handover.renew_leases()?;
        let Some(flow) = table.get(index)?.iter().copied().min_by_key(is_direct) else {
            continue;
        };
        let interim = interim_flow(&flow, epoch);
        // Without conntrack zones, or a free place in the bucket, the flow moves all the same.
        if handover.add_interim_entry(&flow, &interim).is_ok() {
            table.change(index, |bucket| {
                let mut diverted = *bucket;
                diverted.retain(|other| {
                    other.superseded |= u8::from(is_same(other, &flow));
                    true
                });
                if diverted.insert(&interim) == Insertion::Inserted {
                    *bucket = diverted;
                }
            })?;
        }
        moving.push((index, flow, interim));
    }
    if moving.is_empty() {
        return Ok(Vec::new());
    }

    thread::sleep(IN_TRANSIT);
    for (_, flow, _) in &moving {
        handover.renew_leases()?;
        let translated = flow.request(Form::Translated);
        handover.move_flow(flow, &translated, None, flow.timeout(timeouts));
    }
    thread::sleep(IN_TRANSIT);
    for (index, flow, interim) in &moving {
        handover.renew_leases()?;
        table.change(*index, |bucket| {
            bucket.retain(|other| !is_same(other, flow) && !is_same(other, interim));
        })?;
    }
    thread::sleep(IN_TRANSIT);
    for (_, _, interim) in &moving {
        handover.renew_leases()?;
        (handover.conntrack).remove(&interim.request(Form::Translated))?;
    }
    Ok(moving.into_iter().map(|(index, ..)| index).collect())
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
        thread::sleep(IN_TRANSIT);
        if !any_under_way()? || Instant::now() >= deadline {
            return Ok(());
        }
    }
}

/// While this lasts, the programs drop the packets of the TCP flows that they still have, and
/// TCP sends them again.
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
        let moved = successor(&mut self.conntrack, flow, known_as).and_then(|mut new| {
            new.flow.translated = leaves_as.unwrap_or(new.flow.translated);
            new.seconds = millis / SECOND;
            self.replace(*known_as, &new)
        });
        self.note(moved);
    }

    fn add_interim_entry(&mut self, flow: &Flow, interim: &Flow) -> io::Result<()> {
        let mut entry = successor(&mut self.conntrack, flow, &flow.request(Form::Translated))?;
        entry.flow.original = interim.request(Form::Translated);
        self.conntrack.replace(None, &entry, INTERIM_ZONE)
    }

    pub fn replace(&mut self, known_as: Tuple, connection: &Established) -> io::Result<()> {
        if let Some(marking) = &self.marking
            && connection.flow.original.protocol != TCP
        {
            marking.mark(&connection.flow.original);
        }
        (self.conntrack).replace(Some(known_as), connection, Zone::Default)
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

/// An entry that does what the programs and the entry `known_as` now do between them.
fn successor(conntrack: &mut Conntrack, flow: &Flow, known_as: &Tuple) -> io::Result<Established> {
    let original = flow.request(Form::Original);
    let old = conntrack.find(known_as)?;
    // The CNI may have masqueraded it.
    let onward = match old.filter(|old| old.flow.original == *known_as) {
        // An agent that was killed may have moved it, and not ended it.
        None => conntrack.find(&original)?.filter(|moved| {
            moved.flow.original == original
                && moved.flow.translated != original
                && moved.flow.translated.to() == (flow.backend, flow.backend_port)
        }),
        found => found,
    };
    Ok(Established {
        flow: Translation {
            original,
            translated: onward.map_or(*known_as, |onward| onward.flow.translated),
        },
        mark: onward.or(old).map_or(0, |entry| entry.mark),
        seconds: Timeouts::KUBE_PROXY.udp_stream,
    })
}

fn clear<K: Pod, V: Pod>(map: &Map<K, V>) -> io::Result<()> {
    map.entries()?
        .iter()
        .try_for_each(|(key, _)| map.remove(key))
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;
    use crate::testing::private_network;

    #[test]
    #[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
    fn a_flow_that_is_moved_twice_keeps_the_cnis_masquerade_and_mark() {
        private_network();
        let ip = |last| IpAddr::from([10, 0, 0, last]).into();
        let flow = Flow {
            protocol: TCP,
            client: ip(1),
            client_port: 40000,
            translated_port: 40000,
            frontend: ip(2),
            frontend_port: 80,
            backend: ip(3),
            backend_port: 8080,
            ..Flow::default()
        };
        let known_as = flow.request(Form::Translated);
        let masqueraded = Tuple::new(TCP, (ip(4), 50000), known_as.to());
        let by_cni = Established {
            flow: Translation {
                original: known_as,
                translated: masqueraded,
            },
            mark: 7,
            seconds: 60,
        };
        let mut conntrack = Conntrack::open().unwrap();
        conntrack.replace(None, &by_cni, Zone::Default).unwrap();

        for attempt in 1..=2 {
            let new = successor(&mut conntrack, &flow, &known_as).unwrap();
            (conntrack.replace(Some(known_as), &new, Zone::Default)).unwrap();
            let entry = conntrack.find(&flow.request(Form::Original)).unwrap();
            let kept = entry.map(|entry| (entry.flow.translated, entry.mark));
            assert_eq!(kept, Some((masqueraded, 7)), "attempt {attempt}");
        }
    }
}
