//! Which of one port's backends to eject, for whom, and for how long. Pure.
//!
//! A NetworkPolicy can block one client from a healthy backend. So while only one client fails,
//! the backend is ejected for that client alone.

use std::collections::BTreeMap;

use proxy_common::net::Ip;
use proxy_common::outlier::{Ejection, Failure, LONGEST_EJECTION, Scope};
use proxy_common::time::{Moment, SECOND};

/// This many failures eject a backend, if it has accepted no connection in between.
const FAILURES: u32 = 5;
/// They must be spread over this long, unless they are refusals of a single client.
const SHORTEST_STREAK: u32 = SECOND;
/// Each ejection in a row lasts twice as long as the one before.
const FIRST_EJECTION: u32 = 10 * SECOND;
/// A backend is forgotten once it has been back, and hasn't failed, for this long.
const MEMORY: u32 = 60 * SECOND;

pub type Endpoint = (Ip, u16);

/// The backends of one port that have failed lately.
#[derive(Default)]
pub struct Suspects {
    records: BTreeMap<Endpoint, Record>,
    /// When any backend of the port last accepted a connection.
    accepted: Option<Moment>,
}

struct Record {
    ejection: Ejection,
    accepted: Option<Moment>,
    streak: Option<Streak>,
    /// Its latest failure, or the end of its ejection if that is later.
    troubled_until: Moment,
}

/// Failures with no accepted connection among them. The times are when each attempt began.
#[derive(Clone, Copy)]
struct Streak {
    /// `None` once a second client has failed.
    client: Option<Ip>,
    count: u32,
    first: Moment,
    latest: Moment,
    has_silence: bool,
}

fn is_at_or_after(moment: Option<Moment>, other: Moment) -> bool {
    moment.is_some_and(|moment| other.since(moment) == 0)
}

/// `client` is as in a [`Failure`], or `None` for all clients.
fn covers(ejection: &Ejection, client: Option<Ip>, now: Moment) -> bool {
    match client {
        Some(client) => ejection.applies_to(client, client == Ip::default(), now),
        None => ejection.scope_at(now) == Scope::Everyone,
    }
}

impl Suspects {
    pub fn adopt(&mut self, backend: Endpoint, ejection: Ejection, now: Moment) {
        let is_ejected = ejection.scope_at(now) != Scope::Nobody;
        let record = Record {
            ejection,
            accepted: None,
            streak: None,
            troubled_until: if is_ejected { ejection.until } else { now },
        };
        self.records.insert(backend, record);
    }

    pub fn has(&self, backend: Endpoint) -> bool {
        self.records.contains_key(&backend)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn has_streak(&self) -> bool {
        self.records.values().any(|record| record.streak.is_some())
    }

    /// The backend must have been [adopted](Self::adopt).
    pub fn note_failure(&mut self, failure: &Failure, now: Moment) {
        let Some(record) = self.records.get_mut(&failure.backend.endpoint()) else {
            return;
        };
        let Failure { client, begun, .. } = *failure;
        let is_outdated = now.since(begun) > MEMORY || is_at_or_after(record.accepted, begun);
        if is_outdated || covers(&record.ejection, Some(client), now) {
            return;
        }
        if now.since(record.troubled_until) != 0 {
            record.troubled_until = now;
        }
        let is_second_client =
            record.ejection.scope_at(now) != Scope::Nobody && record.accepted.is_none();
        let streak = record.streak.get_or_insert(Streak {
            client: Some(client).filter(|_| !is_second_client),
            count: 0,
            first: begun,
            latest: begun,
            has_silence: false,
        });
        streak.client.take_if(|earlier| *earlier != client);
        streak.count = streak.count.saturating_add(1);
        streak.latest = streak.latest.plus(begun.since(streak.latest));
        streak.has_silence |= failure.is_refusal == 0;
    }

    /// `backend` is `None` for the time at which any backend did.
    pub fn note_acceptance(&mut self, backend: Option<Endpoint>, at: Moment) {
        let Some(backend) = backend else {
            self.accepted = Some(at);
            return;
        };
        let Some(record) = self.records.get_mut(&backend) else {
            return;
        };
        record.accepted = Some(at);
        let ended = record
            .streak
            .take_if(|streak| is_at_or_after(Some(at), streak.first));
        // If one has come back from a silence, so may the others: our own link was down.
        if ended.is_some_and(|streak| streak.has_silence && streak.count > 1) {
            for other in self.records.values_mut() {
                other.streak.take_if(|streak| streak.has_silence);
            }
        }
    }

    /// Ejects the backends that are due, and returns them. At most half of the port's
    /// `backend_count` are ejected for any one client.
    pub fn eject_due(
        &mut self,
        backend_count: impl Fn() -> usize,
        now: Moment,
    ) -> Vec<(Endpoint, Ejection)> {
        let due = self
            .records
            .iter()
            .filter_map(|(backend, record)| Some((*backend, record.streak?)));
        let due = Vec::from_iter(due.filter(|(_, streak)| self.is_conclusive(streak)));
        let mut ejected = Vec::new();
        for (backend, Streak { client, .. }) in due {
            let others = self
                .records
                .values()
                .filter(|other| covers(&other.ejection, client, now));
            let is_within_cap = others.count() < backend_count() / 2;
            let Some(record) = self.records.get_mut(&backend) else {
                continue;
            };
            record.streak = None;
            if is_within_cap {
                record.eject(client, now);
                ejected.push((backend, record.ejection));
            }
        }
        ejected
    }

    fn is_conclusive(&self, streak: &Streak) -> bool {
        let is_long = streak.latest.since(streak.first) >= SHORTEST_STREAK;
        // Silence says nothing of a backend unless another has answered meanwhile.
        let is_its_own = !streak.has_silence || is_at_or_after(self.accepted, streak.latest);
        streak.count >= FAILURES
            && is_its_own
            && (is_long || (streak.client.is_some() && !streak.has_silence))
    }

    /// Forgets the backends that have been well for long enough, or that `is_pardoned`, and returns them.
    pub fn forget(&mut self, now: Moment, is_pardoned: impl Fn(Endpoint) -> bool) -> Vec<Endpoint> {
        let is_over = |backend: &Endpoint, record: &mut Record| {
            now.since(record.troubled_until) > MEMORY || is_pardoned(*backend)
        };
        self.records
            .extract_if(.., is_over)
            .map(|(backend, _)| backend)
            .collect()
    }
}

impl Record {
    fn eject(&mut self, client: Option<Ip>, now: Moment) {
        // One that only widens isn't another in the row.
        let is_new = self.ejection.scope_at(now) == Scope::Nobody;
        let times = self.ejection.times.saturating_add(is_new.into()).max(1);
        let length = (FIRST_EJECTION << (times - 1).min(8)).min(LONGEST_EJECTION);
        let scope = match client {
            None => Scope::Everyone,
            Some(client) if client == Ip::default() => Scope::Node,
            Some(_) => Scope::Client,
        };
        self.ejection = Ejection {
            client: client.unwrap_or_default(),
            until: now.plus(length),
            scope: scope as u8,
            times,
            ..Ejection::default()
        };
        (self.accepted, self.troubled_until) = (None, self.ejection.until);
    }
}

#[cfg(test)]
mod tests;
