//! The flow table is an array of small buckets, each under its own spin lock.
//!
//! Both forms of a flow, in both directions, hash to one bucket. So a flow is
//! made, found and ended in one step, and two flows can never share a tuple.

use super::{Flow, Form, Ownership, Timeouts};
use crate::net::Tuple;
use crate::service::ServicePortId;
use crate::time::{Moment, SECOND};

/// The number of flows in a bucket.
pub const WAYS: usize = 8;
/// A closed flow gives up its place this long after its last packet, if there is no other.
const CLOSED_GRACE: u32 = 2 * SECOND;

stored! { 4,
    /// The kernel finds a map value's lock by this type name.
    pub struct bpf_spin_lock {
        pub val: u32,
    }
}

stored! { 872,
    /// Value of `flow_table`.
    pub struct Bucket {
        pub lock: bpf_spin_lock,
        pub _pad: u32,
        /// By [`Form`], each flow's [`Place::tag`], or zero for a free way. They are read
        /// without the lock, to pass the packets that belong to no flow.
        pub tags: [[u16; WAYS]; 2],
        pub flows: [Flow; WAYS],
    }
}

/// Where a request's flow is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    client_hash: u32,
    /// A hash of the destination too. It is never zero.
    pub tag: u16,
}

impl Place {
    /// The bits of a source port that choose the bucket. A moved port differs in the others.
    pub const PORT_BITS: u32 = 14;

    #[inline(always)]
    pub fn of(request: &Tuple) -> Self {
        let port = u64::from(request.source_port) & ((1 << Self::PORT_BITS) - 1);
        let client = request
            .source
            .hash_with(port | u64::from(request.protocol) << 16);
        let server = request
            .destination
            .hash_with(client ^ u64::from(request.destination_port));
        Self {
            client_hash: (client >> 32) as u32,
            tag: (server >> 48) as u16 | 1,
        }
    }

    /// The index of the bucket, in a table of `buckets`.
    #[inline(always)]
    pub const fn bucket(self, buckets: u32) -> u32 {
        ((self.client_hash as u64 * buckets as u64) >> 32) as u32
    }
}

/// Whether `tag` is among a bucket's tags, which are given as two words.
#[inline(always)]
pub const fn has_tag([first, second]: [u64; 2], tag: u16) -> bool {
    const LOWEST_BITS: u64 = 0x0001_0001_0001_0001;
    let wanted = tag as u64 * LOWEST_BITS;
    let (first, second) = (first ^ wanted, second ^ wanted);
    // Subtracting one borrows into the top bit of a lane only if some lane is zero.
    let borrows =
        (first.wrapping_sub(LOWEST_BITS) & !first) | (second.wrapping_sub(LOWEST_BITS) & !second);
    borrows & (LOWEST_BITS << 15) != 0
}

coded! {
    pub enum Insertion {
        Inserted = 0 as "inserted",
        /// Another CPU has just made a flow for the same request.
        Exists = 1 as "exists",
        /// An open flow has the same translated tuple.
        Clash = 2 as "clash",
        Full = 3 as "full",
    }
}

impl Bucket {
    #[inline(always)]
    const fn is_free(&self, way: usize) -> bool {
        self.tags[0][way] == 0
    }

    /// The way of the flow that has `request` in `form`, even if it has expired.
    #[inline(always)]
    fn way_of(&self, request: &Tuple, form: Form) -> Option<usize> {
        (0..WAYS).find(|&way| !self.is_free(way) && self.flows[way].has(request, form))
    }

    /// The way of the flow that has `request` in `form`. An expired one is ended instead.
    #[inline(always)]
    pub fn find(
        &mut self,
        request: &Tuple,
        form: Form,
        now: Moment,
        timeouts: &Timeouts,
    ) -> Option<usize> {
        let way = self.way_of(request, form)? % WAYS;
        if self.flows[way].is_expired(now, timeouts) {
            self.end(way);
            return None;
        }
        Some(way)
    }

    #[inline(always)]
    pub const fn end(&mut self, way: usize) {
        (self.tags[0][way % WAYS], self.tags[1][way % WAYS]) = (0, 0);
    }

    /// Ends the flow in `way` if it has expired.
    #[inline(always)]
    pub const fn expire(&mut self, way: usize, now: Moment, timeouts: &Timeouts) {
        if self.flows[way % WAYS].is_expired(now, timeouts) {
            self.end(way);
        }
    }

    /// Adds `flow`. A flow that may still get a reply is never evicted for it.
    ///
    /// A Service's flow can go to conntrack instead, and a direct connection that must
    /// change its port can't. So the last way is kept for those.
    #[inline(always)]
    pub fn insert(&mut self, flow: &Flow) -> Insertion {
        let original = flow.request(Form::Original);
        if self.way_of(&original, Form::Original).is_some() {
            return Insertion::Exists;
        }
        let translated = flow.request(Form::Translated);
        let (way, ownership) = match self.way_of(&translated, Form::Translated) {
            Some(way) if self.flows[way % WAYS].is_closed() => (way, Ownership::Inherited),
            Some(_) => return Insertion::Clash,
            None => match self.spare_way(flow) {
                Some(way) => (way, Ownership::Presumed),
                None => return Insertion::Full,
            },
        };
        let way = way % WAYS;
        self.flows[way] = *flow;
        self.flows[way].ownership = ownership as u8;
        // Keeping both tuples until here would take more stack than the programs have.
        let flow = core::hint::black_box(flow);
        for form in [Form::Original, Form::Translated] {
            self.tags[form as usize][way] = Place::of(&flow.request(form)).tag;
        }
        Insertion::Inserted
    }

    #[inline(always)]
    fn spare_way(&self, flow: &Flow) -> Option<usize> {
        let ways = WAYS - usize::from(flow.service_port != ServicePortId::NONE);
        let has_ended =
            |old: &Flow| old.is_closed() && flow.opened.since(old.last_seen) >= CLOSED_GRACE;
        (0..ways)
            .find(|&way| self.is_free(way))
            .or_else(|| (0..ways).find(|&way| has_ended(&self.flows[way])))
    }

    /// Ends each flow that `keep`, which may also change it, returns false for.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Flow) -> bool) {
        for way in 0..WAYS {
            if !self.is_free(way) && !keep(&mut self.flows[way]) {
                self.end(way);
            }
        }
    }

    /// Every flow, including those that have expired.
    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        (0..WAYS)
            .filter(|way| !self.is_free(*way))
            .map(|way| &self.flows[way])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::net::{Ip, TCP};
    use crate::tcp::RST;

    fn flow(frontend: u32, backend: u32) -> Flow {
        Flow {
            service_port: ServicePortId { id: 1 },
            client: Ip::from_v4(1),
            frontend: Ip::from_v4(frontend),
            backend: Ip::from_v4(backend),
            protocol: TCP,
            ..Flow::default()
        }
    }

    #[test]
    fn two_open_flows_never_share_a_tuple() {
        let mut bucket = Bucket::default();
        assert_eq!(bucket.insert(&flow(10, 20)), Insertion::Inserted);
        assert_eq!(bucket.insert(&flow(10, 21)), Insertion::Exists);
        assert_eq!(bucket.insert(&flow(11, 20)), Insertion::Clash);

        bucket.flows[0].tcp.server_sent = RST;
        assert_eq!(bucket.insert(&flow(11, 20)), Insertion::Inserted);
        let ownerships: Vec<_> = bucket.iter().map(Flow::ownership).collect();
        assert_eq!(ownerships, [Ownership::Inherited]);
    }

    #[test]
    fn a_full_bucket_evicts_only_a_flow_that_has_been_closed_for_a_while() {
        let mut bucket = Bucket::default();
        for n in 0..7 {
            assert_eq!(bucket.insert(&flow(10 + n, 20 + n)), Insertion::Inserted);
        }
        let later = Flow {
            opened: Moment::default().plus(CLOSED_GRACE),
            ..flow(30, 40)
        };
        assert_eq!(bucket.insert(&later), Insertion::Full);
        let direct = Flow {
            service_port: ServicePortId::NONE,
            ..flow(50, 50)
        };
        assert_eq!(bucket.insert(&direct), Insertion::Inserted);

        bucket.flows[3].tcp.server_sent = RST;
        assert_eq!(bucket.insert(&flow(30, 40)), Insertion::Full);
        assert_eq!(bucket.insert(&later), Insertion::Inserted);
        assert_eq!(bucket.flows[3], later);
    }

    #[test]
    fn a_clients_ports_spread_over_the_buckets_and_a_moved_port_stays_in_its_own() {
        let place = |port| {
            let request = Tuple::new(TCP, (Ip::from_v4(0x0500_f40a), port), (Ip::from_v4(9), 80));
            Place::of(&request)
        };
        let buckets: HashSet<_> = (40_000..41_000)
            .map(|port| place(port).bucket(8192))
            .collect();
        assert!(buckets.len() > 900, "{}", buckets.len());
        assert_eq!(place(40_000), place(40_000 ^ 3 << Place::PORT_BITS));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_tag_is_found_exactly_when_it_is_there(tags: [u16; WAYS], way in 0..WAYS, change in 0..3_u16) {
            let tag = tags[way] ^ change;
            prop_assert_eq!(has_tag(bytemuck::cast(tags), tag), tags.contains(&tag));
        }
    }
}
