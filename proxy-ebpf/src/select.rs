//! Finding a frontend and choosing its backend, for both paths.

use proxy_common::filter::Mark;
use proxy_common::net::{Ip, Tuple};
use proxy_common::node::Signal;
use proxy_common::report::{Decision, Outcome};
use proxy_common::service::{
    Affinity, AffinityKey, Backend, BackendKey, COMPARED_BACKENDS, Frontend, FrontendKey,
    FrontendKind, MemberKey, Scheduler, ServicePortId, Set, hash_bucket, hash_score,
};
use proxy_common::time::{Moment, SECOND};

use crate::maps::{
    self, AFFINITY, BACKENDS, CLUSTER_IPS, LOADS, MEMBERS, NODE_ADDRESSES, RANGES, SERVICES,
    is_marked,
};
use crate::report;
use crate::sys::map::{Entries, in_ranges};
use crate::sys::{self, atomic};

/// A new connection on its way to a backend.
#[repr(C)]
#[derive(Default)]
pub struct Choice {
    pub decision: Decision,
    pub frontend: Frontend,
    /// The score of `decision.backend`, while a scheduler compares backends.
    best_score: u64,
}

/// Whether `tuple` may be for a frontend or a Service range, by array tests alone.
#[inline(always)]
pub fn may_be_service(tuple: &Tuple) -> bool {
    is_marked(Mark::cluster_range(tuple.destination))
        || is_marked(Mark::node_port(tuple.destination_port))
        || is_marked(Mark::external(tuple.to()))
}

subprogram!(
    /// Copies the frontend with exactly this key, unless it is a ClusterIP that
    /// the node has bound, as a node-local DNS cache does.
    pub fn read_frontend(key: &FrontendKey, frontend: &mut Frontend) -> bool {
        // A second try, in case the agent replaces the entry under the first.
        for _ in 0..2 {
            let Some(stored) = SERVICES.entry(key) else {
                return false;
            };
            sys::copy(stored, frontend);
            sys::fence();
            if stored.tag == key.tag() {
                return frontend.kind() != FrontendKind::ClusterIp
                    || NODE_ADDRESSES
                        .entry(&key.address)
                        .is_none_or(|bound| bound.overrides_cluster_ip == 0);
            }
        }
        false
    }
);

subprogram!(
    /// Copies the frontend that `tuple` is for.
    pub fn find_frontend(tuple: &Tuple, from_host: bool, frontend: &mut Frontend) -> bool {
        if tuple.destination.is_unspecified() {
            return false;
        }
        let mut key = FrontendKey::new(tuple.protocol, tuple.to());
        let is_marked_address =
            is_marked(Mark::cluster_range(key.address)) || is_marked(Mark::external(tuple.to()));
        if is_marked_address && read_frontend(&key, frontend) {
            return true;
        }
        if !is_marked(Mark::node_port(key.port)) {
            return false;
        }
        if key.address.is_v4_loopback() {
            // A neighbour can put any address in a packet.
            if !from_host {
                return false;
            }
            key.address = Ip::v4_localhost();
        }
        if NODE_ADDRESSES
            .entry(&key.address)
            .is_none_or(|address| address.serves_node_ports == 0)
        {
            return false;
        }
        key.address = key.address.any_of_family();
        read_frontend(&key, frontend)
    }
);

subprogram!(
    /// Why a packet that matches no frontend must not go on to `destination`.
    pub fn judge_stray(destination: &Ip) -> Option<Outcome> {
        if !is_marked(Mark::cluster_range(*destination))
            || NODE_ADDRESSES.entry(destination).is_some()
        {
            return None;
        }
        match CLUSTER_IPS.entry(destination) {
            Some(cluster_ip) => (cluster_ip.foreign == 0).then_some(Outcome::UndefinedPort),
            None => in_ranges(&RANGES, ServicePortId::NONE, *destination)
                .then_some(Outcome::UnallocatedAddress),
        }
    }
);

impl Choice {
    /// Whether the frontend's source ranges admit the client.
    #[inline(always)]
    pub fn admits_client(&self) -> bool {
        self.frontend.restricted == 0
            || in_ranges(
                &RANGES,
                self.frontend.service_port,
                self.decision.tuple.source,
            )
    }

    /// Chooses `decision.backend` from `set`, or says why there is none.
    #[inline(always)]
    pub fn choose(&mut self, set: Set, now: Moment) -> Result<(), Outcome> {
        let set = self
            .frontend
            .set_in_force(set, || maps::is_leased(Signal::FailoverLease, now));
        self.decision.set = set as u8;
        self.decision.service_port = self.frontend.service_port;
        if self.frontend.slots(set) == 0 {
            return Err(if self.frontend.has_endpoints == 0 {
                Outcome::NoEndpoints
            } else {
                Outcome::NoLocalEndpoints
            });
        }
        let chosen = if self.frontend.affinity_seconds == 0 {
            schedule(self)
        } else {
            stick(self, now)
        };
        if chosen {
            Ok(())
        } else {
            Err(Outcome::MissingBackend)
        }
    }

    #[inline(always)]
    fn set(&self) -> Set {
        Set::from_code(self.decision.set)
    }

    #[inline(always)]
    fn backend_in(&self, slot: u32) -> Option<Backend> {
        let service_port = self.frontend.service_port;
        let stored = BACKENDS.entry(&BackendKey::new(service_port, self.set(), slot))?;
        let backend = *stored;
        sys::fence();
        (stored.tag == Backend::tag_of(service_port)).then_some(backend)
    }
}

subprogram!(
    /// Gives a client the backend that it had, if that is still in its set.
    fn stick(choice: &mut Choice, now: Moment) -> bool {
        let service_port = choice.frontend.service_port;
        let key = AffinityKey {
            service_port,
            client: choice.decision.tuple.source,
        };
        let expires = now.plus(choice.frontend.affinity_seconds.wrapping_mul(SECOND));
        if let Some(affinity) = AFFINITY
            .entry(&key)
            .filter(|affinity| affinity.is_live(now))
        {
            choice.decision.backend = affinity.backend;
            affinity.expires = expires;
            let member = MEMBERS.entry(&MemberKey::new(
                service_port,
                choice.decision.backend.endpoint(),
            ));
            if member.is_some_and(|member| member.sets & choice.set().bit() != 0) {
                return true;
            }
        }
        if !schedule(choice) {
            return false;
        }
        if !AFFINITY.put(
            &key,
            &Affinity {
                backend: choice.decision.backend,
                expires,
                _pad: 0,
            },
        ) {
            report::count(Outcome::AffinityFull);
        }
        true
    }
);

subprogram!(
    fn schedule(choice: &mut Choice) -> bool {
        let slots = choice.frontend.slots(choice.set());
        let position = match choice.frontend.scheduler() {
            Scheduler::Random => sys::random(),
            Scheduler::RoundRobin => {
                match LOADS.entry(&MemberKey::turns(choice.frontend.service_port)) {
                    Some(turns) => atomic::add(&mut turns.connections, 1),
                    None => sys::random(),
                }
            }
            Scheduler::Maglev if slots > COMPARED_BACKENDS => {
                hash_bucket(choice.decision.tuple.source)
            }
            Scheduler::Maglev | Scheduler::LeastConnection => {
                return compare_backends(choice, slots);
            }
        };
        let Some(backend) = position
            .checked_rem(slots)
            .and_then(|slot| choice.backend_in(slot))
        else {
            return false;
        };
        choice.decision.backend = backend;
        true
    }
);

/// Takes the best of a run of slots. It starts anywhere, to spread ties.
#[inline(always)]
fn compare_backends(choice: &mut Choice, slots: u32) -> bool {
    choice.best_score = 0;
    let Some(first) = sys::random().checked_rem(slots) else {
        return false;
    };
    for step in 0..COMPARED_BACKENDS {
        if step >= slots {
            break;
        }
        consider_backend(choice, (first + step) % slots);
    }
    choice.best_score != 0
}

subprogram!(
    fn consider_backend(choice: &mut Choice, slot: u32) -> () {
        let Some(backend) = choice.backend_in(slot) else {
            return;
        };
        let score = if choice.frontend.scheduler() == Scheduler::Maglev {
            hash_score(
                hash_bucket(choice.decision.tuple.source),
                backend.endpoint(),
            )
            .max(1)
        } else {
            let load = LOADS.entry(&MemberKey::new(
                choice.frontend.service_port,
                backend.endpoint(),
            ));
            u64::MAX - load.map_or(0, |load| u64::from(load.connections))
        };
        if score > choice.best_score {
            choice.best_score = score;
            choice.decision.backend = backend;
        }
    }
);
