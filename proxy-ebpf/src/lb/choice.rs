//! The inputs and the result of choosing a backend for a new connection.

use proxy_common::report::Decision;
use proxy_common::service::{Frontend, Set};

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
}
