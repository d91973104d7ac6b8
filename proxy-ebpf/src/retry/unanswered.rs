//! The SYNs of the conntrack path that no backend has accepted.
//!
//! Conntrack keeps such a SYN's entry for two minutes, long after its opening and its client have
//! gone. A new connection from the same port would follow that entry to the same backend, with no
//! decision and so no retry. Its sequence number tells it from the first SYN coming again.

use proxy_common::policy::Path;

use crate::flow::openings::Place;
use crate::maps::UNANSWERED;
use crate::packet::Packet;
use crate::sys::map::Entries;

subprogram!(
    pub fn note_unanswered(syn: &Packet) -> bool {
        UNANSWERED.put(*syn.tuple(), syn.segment.seq)
    }
);

subprogram!(
    /// A backend has accepted the opening at `index`.
    pub fn forget_unanswered(index: u32) -> Option<()> {
        let opening = Place::at(index)?.opening;
        (opening.field(|opening| &opening.path).read() == Path::Conntrack as u8)
            .then(|| UNANSWERED.delete(opening.field(|opening| &opening.request).read()))
    }
);

subprogram!(
    /// Succeeds if `syn` has the ports of an earlier connection that was never accepted. The caller
    /// then ends that one's conntrack entry.
    pub fn supersedes_unanswered(syn: &Packet) -> Option<()> {
        let request = *syn.tuple();
        (UNANSWERED.value(request)? != syn.segment.seq).then(|| UNANSWERED.delete(request))
    }
);
