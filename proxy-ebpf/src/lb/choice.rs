//! The inputs and the result of choosing a backend for a new connection.

use proxy_common::hashing;
use proxy_common::report::Decision;
use proxy_common::service::{Backend, BackendKey, Frontend, Scheduler, Set};

use crate::maps::BACKENDS;
use crate::sys::map::Entries;
use crate::sys::shared::read_barrier;

#[repr(C)]
#[derive(Default)]
pub struct Choice {
    pub decision: Decision,
    pub frontend: Frontend,
    /// The slot of `decision.backend` in its set, if a scheduler chose it.
    pub(super) slot: u32,
    /// The index of the connection's opening, if `decision.failures` isn't zero.
    pub opening: u16,
    /// The backend will see the node's address as the client's.
    pub(super) is_seen_as_node: bool,
}

impl Choice {
    #[inline(always)]
    pub(super) fn set(&self) -> Set {
        Set::from_code(self.decision.set)
    }

    /// Tells the set from the port's others, in every branch.
    #[inline(always)]
    pub(super) fn set_id(&self) -> u64 {
        u64::from(self.decision.branch) << 2 | u64::from(self.decision.set)
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> u32 {
        self.frontend.slots(self.set())
    }

    /// The client's bucket, for consistent hashing.
    #[inline(always)]
    pub(super) fn bucket(&self) -> u32 {
        let (client, port) = self.decision.tuple.from();
        let has_port = self.frontend.scheduler() == Scheduler::MaglevPort;
        hashing::bucket_with_port(client, if has_port { port } else { 0 })
    }

    #[inline(always)]
    pub(super) fn backend_in(&self, slot: u32) -> Option<Backend> {
        let service_port = self.frontend.service_port;
        let key = BackendKey::new(service_port, self.set(), slot);
        let stored = BACKENDS.entry(key.in_branch(self.decision.branch))?;
        let backend = stored.read();
        read_barrier();
        (stored.read().tag == Backend::tag_of(service_port)).then_some(backend)
    }

    /// Chooses the backend in `slot`, if there is one.
    #[inline(always)]
    pub(super) fn take_slot(&mut self, slot: u32) -> bool {
        let Some(backend) = self.backend_in(slot) else {
            return false;
        };
        (self.slot, self.decision.backend) = (slot, backend);
        true
    }
}
