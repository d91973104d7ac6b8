//! The table of openings. It has no lock: whoever changes an opening's state may write it.

use proxy_common::net::{Ip, Tuple};
use proxy_common::opening::{self, Opening, Phase, State, WAYS};
use proxy_common::report::Outcome;
use proxy_common::service::{FrontendKey, ServicePortId};
use proxy_common::time::Moment;

use crate::maps::{OPENING_STATES, OPENINGS};
use crate::sys::map::Slots;
use crate::sys::shared::{Shared, read_barrier};
use crate::{counters, report, sys};

/// One place in the table, and its state when it was looked at.
#[derive(Clone, Copy)]
pub struct Place {
    pub index: u32,
    pub state: State,
    word: Shared<u64>,
    pub opening: Shared<Opening>,
}

impl Place {
    #[inline(always)]
    pub fn at(index: u32) -> Option<Self> {
        let states = OPENING_STATES.slot(index / WAYS as u32)?;
        let word = states.field(|states| &states[index as usize % WAYS]);
        let state = State(word.load());
        read_barrier();
        let opening = OPENINGS.slot(index)?;
        Some(Self {
            index,
            state,
            word,
            opening,
        })
    }

    /// The place of the opening whose SYN has `seq`.
    #[inline(always)]
    pub fn of(seq: u32) -> Option<Self> {
        Self::at(index_of(seq)?).filter(|place| place.state.is_of(seq))
    }

    /// The same, if that SYN is `request`.
    #[inline(always)]
    pub fn of_syn(request: &Tuple, seq: u32) -> Option<Self> {
        Self::of(seq).filter(
            #[inline(always)]
            |place| place.is_for(request),
        )
    }

    /// Holds a place for a new opening. Fails if a recent one has `seq`, or none can make way.
    #[inline(always)]
    pub fn claim(seq: u32, now: Moment) -> Option<Self> {
        // A second try, in case another CPU or the agent changes the place under the first.
        let claimed = (claim_place(seq, now).or_else(|| claim_place(seq, now))).and_then(Self::at);
        if claimed.is_none() {
            report::count(Outcome::OpeningsFull);
            counters::count_unknown();
        }
        claimed
    }

    /// Fills a place that has just been claimed, but for its backend and its SYN.
    #[inline(always)]
    pub fn begin(&self, request: &Tuple, frontend: FrontendKey) {
        let opening = self.opening;
        opening.field(|opening| &opening.request).write(request);
        opening.field(|opening| &opening.frontend).write(&frontend);
        opening.field(|opening| &opening.failures).write(&0);
        opening.field(|opening| &opening.was_refused).write(&0);
        opening.field(|opening| &opening.syn_gap).store(0);
        opening.field(|opening| &opening.begun_micros).store(0);
    }

    #[inline(always)]
    pub fn send_to(&self, service_port: ServicePortId, backend: (Ip, u16), path: u8, set: u8) {
        let opening = self.opening;
        opening
            .field(|opening| &opening.service_port)
            .write(&service_port);
        opening.field(|opening| &opening.backend).write(&backend.0);
        opening
            .field(|opening| &opening.backend_port)
            .write(&backend.1);
        opening.field(|opening| &opening.path).write(&path);
        opening.field(|opening| &opening.set).write(&set);
        if counters::is_kept() {
            let (begun, now) = (
                opening.field(|opening| &opening.begun_micros),
                sys::micros(),
            );
            opening.field(|opening| &opening.sent_micros).store(now);
            if begun.load() == 0 {
                begun.store(now);
            }
        }
    }

    #[inline(always)]
    pub fn is_for(&self, request: &Tuple) -> bool {
        let own = self.opening.field(|opening| &opening.request).read();
        request.goes(own.from(), own.to())
    }

    #[inline(always)]
    pub fn backend(&self) -> (Ip, u16) {
        let address = self.opening.field(|opening| &opening.backend).read();
        (
            address,
            self.opening.field(|opening| &opening.backend_port).read(),
        )
    }

    #[inline(always)]
    pub fn failures(&self) -> u8 {
        self.opening.field(|opening| &opening.failures).read()
    }

    /// Fails if another program has changed the state since it was looked at.
    #[inline(always)]
    pub fn enter(&mut self, phase: Phase, now: Moment) -> Option<()> {
        self.change(State::new(self.state.seq(), phase, now))
    }

    /// Frees the place, and calls `count` with its index before another can take it.
    #[inline(always)]
    pub fn end(&mut self, count: impl FnOnce(u32)) -> Option<()> {
        self.change(self.state.with(Phase::Held))?;
        count(self.index);
        self.change(self.state.with(Phase::Free));
        Some(())
    }

    #[inline(always)]
    fn change(&mut self, state: State) -> Option<()> {
        self.word.exchange(self.state.0, state.0).then_some(())?;
        self.state = state;
        Some(())
    }
}

subprogram!(
    fn claim_place(seq: u32, now: Moment) -> Option<u32> {
        let mut place = Place::at(index_of(seq).or_else(
            #[inline(always)]
            || spare_place(seq, now),
        )?)?;
        let earlier = place.state;
        let may_go = earlier.is_stale(now) || (earlier.seq() != seq && rank(&place, now) != 0);
        (earlier.is_free() || may_go).then_some(())?;
        place.change(State::new(seq, Phase::Held, now))?;
        counters::count_abandoned(place.index, earlier.phase());
        Some(place.index)
    }
);

subprogram!(
    /// A free one of `seq`'s places, or else the one that is missed least.
    fn spare_place(seq: u32, now: Moment) -> Option<u32> {
        if let Some(free) = find_way(seq, State::is_free) {
            return Some(free);
        }
        let (first, ways) = (opening::bucket_of(seq) * WAYS as u32, WAYS as u32);
        let ranked = (0..ways).map(|way| rank_at(first + way, now) * ways + way);
        Some(first + ranked.fold(0, u32::max) % ways)
    }
);

subprogram!(
    fn rank_at(index: u32, now: Moment) -> u32 {
        Place::at(index).map_or(0, |place| rank(&place, now))
    }
);

#[inline(always)]
fn rank(place: &Place, now: Moment) -> u32 {
    place.state.eviction_rank(place.failures() != 0, now)
}

/// Ends the opening at `index`, if its client has given up. Nothing else would notice that.
#[inline(always)]
pub fn settle(index: u32) -> Option<()> {
    let mut place = Place::at(index)?;
    let (state, gap) = (place.state, place.opening.field(|opening| &opening.syn_gap));
    state.is_abandoned(gap.load(), sys::now()).then_some(())?;
    place.end(|index| counters::count_abandoned(index, state.phase()))
}

/// The first of `seq`'s places whose state `is_wanted`.
#[inline(always)]
fn find_way(seq: u32, is_wanted: impl Fn(State) -> bool) -> Option<u32> {
    let bucket = opening::bucket_of(seq);
    let states = OPENING_STATES.slot(bucket)?;
    let way = (0..WAYS).find(
        #[inline(always)]
        |way| is_wanted(State(states.field(|states| &states[*way]).load())),
    )?;
    Some(bucket * WAYS as u32 + way as u32)
}

#[inline(always)]
pub fn index_of(seq: u32) -> Option<u32> {
    find_way(
        seq,
        #[inline(always)]
        |state| state.is_of(seq),
    )
}

subprogram!(
    /// Whether the backend with this `fingerprint` has failed the opening at `index`.
    pub fn has_tried(index: u32, fingerprint: u32) -> bool {
        OPENINGS.slot(index).is_some_and(|opening| {
            let tried = |at: usize| opening.field(|opening| &opening.tried[at]).load();
            (0..usize::from(opening::MOST_RETRIES)).any(|at| tried(at) == fingerprint)
        })
    }
);
