//! The inputs and the result of choosing a backend for a new connection.

use proxy_common::report::Decision;
use proxy_common::service::{Backend, BackendKey, Frontend, Set};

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
}

impl Choice {
    #[inline(always)]
    pub(super) fn set(&self) -> Set {
        Set::from_code(self.decision.set)
    }

    #[inline(always)]
    pub(super) fn backend_in(&self, slot: u32) -> Option<Backend> {
        let service_port = self.frontend.service_port;
        let stored = BACKENDS.entry(BackendKey::new(service_port, self.set(), slot))?;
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
