//! The flows of pin layout 1, and how they are handed to conntrack.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use proxy_common::flow::{Flow, Form, Timeouts};
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::Settings;
use proxy_common::service::{Member, MemberKey, NodeId, ServicePortId};
use proxy_common::tcp::Tracker;
use proxy_common::time::{Moment, SECOND};

use crate::datapath::conntrack::{Established, Markers, Translation};
use crate::datapath::handover::{self, Handover};
use crate::datapath::{self, Map, Signals, maps};

const FREE: u8 = 0;
/// From one of the node's own sockets. Netfilter saw it only before translation.
const HOST: u8 = 2;
/// Not a Service's. Its source port was changed after netfilter, on a clash.
const OUTGOING: u8 = 3;

/// A slot of `flows`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Slot {
    lock: u32,
    generation: u32,
    service_port: ServicePortId,
    client: Ip,
    frontend: Ip,
    backend: Ip,
    masquerade: Ip,
    client_port: u16,
    frontend_port: u16,
    backend_port: u16,
    translated_port: u16,
    /// Zero unless the programs masqueraded it after netfilter.
    masquerade_port: u32,
    node: NodeId,
    opened: Moment,
    last_seen: Moment,
    epoch_and_count: [u32; 2],
    tcp: Tracker,
    bridge: [u8; 10],
    protocol: u8,
    kind: u8,
    flags: [u8; 4],
}

impl Slot {
    fn flow(&self) -> Flow {
        Flow {
            service_port: self.service_port,
            client: self.client,
            frontend: self.frontend,
            backend: self.backend,
            client_port: self.client_port,
            frontend_port: self.frontend_port,
            backend_port: self.backend_port,
            translated_port: self.translated_port,
            opened: self.opened,
            last_seen: self.last_seen,
            tcp: self.tcp,
            protocol: self.protocol,
            ..Flow::default()
        }
    }

    fn masqueraded(&self, port: u16) -> Tuple {
        let backend = (self.backend, self.backend_port);
        Tuple::new(self.protocol, (self.masquerade, port), backend)
    }

    /// A flow that has changed its port gives way to the Service's flow that it clashed
    /// with. Conntrack must be given whichever of the two frees the other's tuple first.
    fn turn(&self) -> u8 {
        match (self.kind, self.service_port) {
            (OUTGOING, _) => 0,
            (_, ServicePortId::NONE) => 2,
            _ => 1,
        }
    }
}

pub struct Layout1 {
    pub(super) prefilter: Map<u32, u64>,
    flows: Map<u32, Slot>,
    members: Map<MemberKey, Member>,
    settings: Map<u32, Settings>,
    signals: Signals,
}

impl Layout1 {
    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self {
            prefilter: maps::open_typed(dir, "marks")?,
            flows: maps::open_typed(dir, "flows")?,
            members: maps::open_typed(dir, "members")?,
            settings: maps::open_typed(dir, "settings")?,
            signals: Signals(maps::open_typed(dir, "signals")?),
        })
    }

    pub fn flow_capacity(&self) -> u32 {
        self.flows.raw().capacity
    }

    fn taken_slots(&self) -> io::Result<Vec<(u32, Slot)>> {
        let mut slots = Vec::new();
        (self.flows)
            .scan(|index, slot| slots.extend((slot.kind != FREE).then_some((index, slot))))?;
        Ok(slots)
    }

    /// Afterwards the old programs translate nothing, and leave every packet to netfilter.
    pub fn hand_over(&self, markers: Option<Markers>) -> Result<()> {
        // With an empty prefilter, they take no address for a Service's.
        for (index, _) in self
            .prefilter
            .entries()?
            .into_iter()
            .filter(|(_, word)| *word != 0)
        {
            self.prefilter.put(&index, &0)?;
        }
        handover::await_handshakes(|| {
            let slots = self.taken_slots()?;
            Ok(slots
                .iter()
                .any(|(_, slot)| handover::awaits_answer(&slot.flow())))
        })?;
        let mut slots = self.taken_slots()?;
        if slots.is_empty() {
            return Ok(());
        }
        // TCP is held until its flow has moved, so it goes first.
        slots.sort_by_key(|(_, slot)| (slot.protocol != TCP, slot.turn()));

        let timeouts = self.settings.get(&0)?.unwrap_or_default().timeouts;
        let mut handover = Handover::begin(self.signals.clone(), &self.members, markers)?;
        for (index, _) in slots {
            handover.renew_leases()?;
            self.move_slot(&mut handover, index, &timeouts)
                .context("can't end a flow of the earlier release")?;
        }
        handover.finish()
    }

    fn move_slot(
        &self,
        handover: &mut Handover,
        index: u32,
        timeouts: &Timeouts,
    ) -> io::Result<()> {
        let Some(slot) = self.flows.get(&index)?.filter(|slot| slot.kind != FREE) else {
            return Ok(());
        };
        let end = || {
            let free = Slot {
                generation: slot.generation.wrapping_add(1),
                ..Slot::zeroed()
            };
            self.flows.put(&index, &free)
        };
        let flow = slot.flow();
        let (original, translated) = (flow.request(Form::Original), flow.request(Form::Translated));
        let millis = flow.timeout(timeouts);
        if original == translated || flow.is_expired(datapath::now(), timeouts) {
            return end();
        }
        if !handover.is_worth_moving(&flow)? {
            // Conntrack has seen it untranslated, and would keep it so.
            if slot.kind == HOST {
                let _ = handover.conntrack.remove(&original);
            }
            return end();
        }
        match slot.kind {
            HOST => {
                // The old programs would take a datagram that conntrack has translated
                // for another flow's, so a UDP flow must end first.
                if flow.protocol != TCP {
                    end()?;
                }
                let leaves_as = slot.masqueraded(slot.translated_port);
                handover.move_flow(&flow, &original, Some(leaves_as), millis);
            }
            OUTGOING => {
                let moved = handover
                    .conntrack
                    .find(&original.reversed())
                    .and_then(|old| {
                        let own = old.filter(|old| old.flow.translated == original);
                        let flow = Translation {
                            original: own.map_or(original, |old| old.flow.original),
                            translated,
                        };
                        let connection = Established {
                            flow,
                            mark: old.map_or(0, |old| old.mark),
                            seconds: millis / SECOND,
                        };
                        handover.replace(original.reversed(), &connection)
                    });
                handover.note(moved);
            }
            _ => {
                let leaves_as = (slot.masquerade_port != 0)
                    .then(|| slot.masqueraded(slot.masquerade_port as u16));
                handover.move_flow(&flow, &translated, leaves_as, millis);
            }
        }
        end()
    }
}
