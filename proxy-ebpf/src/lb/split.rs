//! Sending a connection to one of a split port's branches.

use proxy_common::hashing::NO_SET_DIGEST;
use proxy_common::net::mix;
use proxy_common::service::BackendKey;
use proxy_common::split::{BRANCHES, Split, WHOLE};

use super::choice::Choice;
use crate::maps::SPLITS;
use crate::sys::map::Entries;
use crate::sys::{self, shared::Shared};

#[inline(always)]
fn split_of(choice: &Choice) -> Option<Shared<Split>> {
    SPLITS.entry(BackendKey::new(
        choice.frontend.service_port,
        choice.set(),
        0,
    ))
}

subprogram!(
    /// Under consistent hashing, a client always draws the same branch.
    pub fn draw_branch(choice: &mut Choice) -> Option<()> {
        let draw = if choice.frontend.scheduler().is_hashed() {
            (mix(u64::from(choice.bucket()) + 1) >> 32) as u32
        } else {
            sys::random()
        };
        let branch = split_of(choice)?.read().branch_for(draw % WHOLE);
        enter_branch(choice, branch.into())
    }
);

subprogram!(
    /// Has `choice` stand for one branch of its set. Fails if that branch is empty.
    pub fn enter_branch(choice: &mut Choice, branch: u32) -> Option<()> {
        let at = branch as usize % BRANCHES;
        let slots = split_of(choice)?
            .field(|split| &split.branches[at].slots)
            .load();
        (slots != 0).then_some(())?;
        let frontend = &mut choice.frontend;
        (frontend.cluster_backends, frontend.local_backends) = (slots, slots);
        frontend.failover_backends = slots;
        if branch != 0 {
            frontend.hash_digest = NO_SET_DIGEST;
        }
        choice.decision.branch = branch as u8;
        Some(())
    }
);
