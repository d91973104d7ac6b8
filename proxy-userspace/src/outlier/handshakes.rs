//! Reading the unanswered handshakes that the kernel programs have recorded.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use proxy_common::service::NodeId;
use proxy_common::time::Moment;

use crate::datapath::Maps;
use crate::datapath::sys::SharedWords;

/// The `handshakes` map, in this process's memory. Each slot is a
/// [`Handshake`](proxy_common::node::Handshake).
pub struct Handshakes(SharedWords);

/// The result of one pass over the slots.
#[derive(Default)]
pub struct Reading {
    /// Nodes that connections have been sent to.
    pub in_use: BTreeSet<NodeId>,
    /// The node of each slot whose handshake was overdue. Those slots are now empty.
    pub overdue: Vec<NodeId>,
}

impl Handshakes {
    pub fn open(maps: &Maps) -> io::Result<Self> {
        maps.handshakes.raw().share().map(Self)
    }

    fn slots(&self) -> impl Iterator<Item = (NodeId, &[AtomicU32; 2])> {
        let slots = self.0.words().as_chunks::<2>().0.iter();
        slots
            .map(|slot| {
                (
                    NodeId {
                        id: slot[0].load(Relaxed),
                    },
                    slot,
                )
            })
            .filter(|(node, _)| node.is_remote())
    }

    /// `patience` gives the milliseconds that a node may take to answer. Slots that
    /// aren't waiting are emptied once read, unless `keeps` their node.
    pub fn read(
        &self,
        now: Moment,
        patience: impl Fn(NodeId) -> u32,
        keeps: impl Fn(NodeId) -> bool,
    ) -> Reading {
        let mut reading = Reading::default();
        for (node, [stored_node, waiting_since]) in self.slots() {
            reading.in_use.insert(node);
            let millis = waiting_since.load(Relaxed);
            if millis != 0 && now.since(Moment { millis }) > patience(node) {
                reading.overdue.push(node);
                // In this order: the kernel writes a slot only once its time is zero.
                stored_node.store(0, Relaxed);
                waiting_since.store(0, Release);
            } else if millis == 0 && !keeps(node) {
                stored_node.store(0, SeqCst);
                // Had a handshake just begun, it would wait for ever with no node.
                if waiting_since.load(SeqCst) != 0 {
                    stored_node.store(node.id, Relaxed);
                }
            }
        }
        reading
    }

    /// The slots in which `node`'s backends have answered since they were last emptied.
    pub fn answered(&self, node: NodeId) -> usize {
        self.slots()
            .filter(|(found, [_, waiting_since])| {
                *found == node && waiting_since.load(Relaxed) == 0
            })
            .count()
    }
}
