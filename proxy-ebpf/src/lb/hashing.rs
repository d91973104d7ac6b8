//! Consistent hashing: finding the backend that scores highest for a client's bucket.
//!
//! The agent writes a hashed set like any other, so a change costs it nothing extra. The
//! programs score the backends, and cache the result if the set is large.

use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;
use proxy_common::hashing::{self, BUCKETS};
use proxy_common::net::mix;

use super::choice::Choice;
use crate::sys::map::Slots;

/// The verifier follows a loop step by step, so two short loops are nested to cover a set.
/// Backends beyond `RUN * RUN` get no client.
const RUN: u32 = 128;
const SLOT_MASK: u64 = (RUN * RUN - 1) as u64;

const CACHE_WORDS: u32 = 1 << 17;

/// Each word holds a winner's slot. Its other bits are the winner's score, mixed with the set's
/// digest, so a word for another bucket, backend or set doesn't match.
#[btf_map(name = "hash_cache")]
static CACHE: Array<u64, { CACHE_WORDS as usize }> = Array::new();

/// A pass over a set, so far.
#[repr(C)]
#[derive(Default)]
struct Scan {
    best_score: u64,
    bucket: u32,
    digest_sum: u32,
}

/// Sets `decision.backend`. Fails if the agent has just emptied the set.
#[inline(always)]
pub fn choose(choice: &mut Choice) -> bool {
    let mut scan = Scan {
        bucket: choice.bucket(),
        ..Scan::default()
    };
    if recall_winner(choice, scan.bucket) {
        return true;
    }
    for run in 0..RUN {
        if !score_run(choice, run * RUN, &mut scan) {
            break;
        }
    }
    remember_winner(choice, &scan);
    scan.best_score != 0
}

/// Where a bucket's word is, and what its score is mixed with. One set's buckets never collide.
#[inline(always)]
fn cache_key(choice: &Choice, bucket: u32) -> (u32, u64) {
    let set = u64::from(choice.frontend.hash_digest) << 8 | choice.set_id();
    let salt = mix(choice.frontend.service_port.id ^ set);
    (
        ((salt >> 32) as u32).wrapping_add(bucket) % CACHE_WORDS,
        salt,
    )
}

subprogram!(
    fn recall_winner(choice: &mut Choice, bucket: u32) -> bool {
        if choice.frontend.hash_digest == 0 {
            // Pin layout 1 kept a large set as a slot for each bucket. Such a set serves until
            // the agent has written it again.
            return choice.slots() == BUCKETS && choice.take_slot(bucket);
        }
        let (index, salt) = cache_key(choice, bucket);
        let word = CACHE.slot(index).map_or(0, |word| word.load());
        choice.take_slot((word & SLOT_MASK) as u32)
            && word ^ salt ^ hashing::score(bucket, choice.decision.backend.endpoint()) <= SLOT_MASK
    }
);

subprogram!(
    /// A pass that overlapped the agent's writes saw another digest, and isn't cached.
    fn remember_winner(choice: &Choice, scan: &Scan) -> () {
        let (index, salt) = cache_key(choice, scan.bucket);
        if hashing::set_digest(choice.set(), scan.digest_sum) == choice.frontend.hash_digest
            && let Some(word) = CACHE.slot(index)
        {
            word.store((scan.best_score ^ salt) & !SLOT_MASK | u64::from(choice.slot));
        }
    }
);

subprogram!(
    /// Scores up to [`RUN`] slots from `first`. Returns false at the end of the set.
    fn score_run(choice: &mut Choice, first: u32, scan: &mut Scan) -> bool {
        (0..RUN).all(|step| score_slot(choice, first.wrapping_add(step), scan))
    }
);

subprogram!(
    /// Returns false at the end of the set.
    fn score_slot(choice: &mut Choice, slot: u32, scan: &mut Scan) -> bool {
        if slot >= choice.slots() {
            return false;
        }
        if let Some(backend) = choice.backend_in(slot) {
            let score = hashing::score(scan.bucket, backend.endpoint()).max(1);
            let term = hashing::digest_term(backend.endpoint());
            scan.digest_sum = scan.digest_sum.wrapping_add(term);
            if score > scan.best_score {
                (scan.best_score, choice.slot, choice.decision.backend) = (score, slot, backend);
            }
        }
        true
    }
);
