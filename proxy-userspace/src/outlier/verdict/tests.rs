use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proxy_common::service::{MemberKey, ServicePortId};

use super::*;

const NODE: u32 = 0;

/// A port and a clock, which is about to wrap.
struct Story {
    suspects: Suspects,
    backends: usize,
    now: Moment,
}

fn backend(number: u16) -> Endpoint {
    (Ip::from_v4(7), number)
}

fn client(number: u32) -> Ip {
    if number == NODE {
        Ip::default()
    } else {
        Ip::from_v4(number)
    }
}

impl Story {
    fn of(backends: usize) -> Self {
        let now = Moment {
            millis: u32::MAX - 700,
        };
        Self {
            suspects: Suspects::default(),
            backends,
            now,
        }
    }

    /// Each step takes 300 ms. Returns the ejections that follow, with their lengths in seconds.
    fn fails(&mut self, number: u16, from: u32, is_refusal: bool) -> Vec<(Scope, u32)> {
        if !self.suspects.has(backend(number)) {
            self.suspects
                .adopt(backend(number), Ejection::default(), self.now);
        }
        let failure = Failure {
            backend: MemberKey::new(ServicePortId::NONE, backend(number)),
            client: client(from),
            begun: self.now,
            is_refusal: is_refusal.into(),
            _pad: [0; 3],
        };
        self.suspects.note_failure(&failure, self.now);
        self.step()
    }

    fn accepts(&mut self, number: u16) -> Vec<(Scope, u32)> {
        self.suspects.note_acceptance(None, self.now);
        self.suspects
            .note_acceptance(Some(backend(number)), self.now);
        self.step()
    }

    fn step(&mut self) -> Vec<(Scope, u32)> {
        self.now = self.now.plus(300);
        let ejected = self
            .suspects
            .eject_due(|| self.backends, self.now)
            .into_iter();
        let told =
            |(_, it): (_, Ejection)| (it.scope_at(self.now), it.until.since(self.now) / SECOND);
        ejected.map(told).collect()
    }

    fn refuses(&mut self, number: u16, clients: &[u32]) -> Vec<(Scope, u32)> {
        clients
            .iter()
            .flat_map(|from| self.fails(number, *from, true))
            .collect()
    }
}

#[test]
fn five_failures_eject_a_backend_for_those_who_had_them() {
    for (clients, expected) in [
        (&[1, 1, 1, 1][..], &[][..]),
        (&[1; 5], &[(Scope::Client, 10)]),
        (&[1; 50][..20], &[(Scope::Client, 10)]),
        (&[NODE; 5], &[(Scope::Node, 10)]),
        (&[1, 1, 1, 1, 2], &[(Scope::Everyone, 10)]),
        (
            &[1, 1, 1, 1, 1, 2, 2, 2, 2, 2],
            &[(Scope::Client, 10), (Scope::Everyone, 10)],
        ),
    ] {
        assert_eq!(Story::of(3).refuses(1, clients), expected, "{clients:?}");
    }
}

#[test]
fn a_client_that_gets_through_keeps_a_backend_in() {
    let mut story = Story::of(3);
    for _ in 0..10 {
        assert_eq!(story.refuses(1, &[1, 2, 1, 2]), []);
        story.accepts(1);
    }
}

#[test]
fn each_ejection_in_a_row_is_longer_until_the_backend_is_forgotten() {
    let mut story = Story::of(3);
    for seconds in [10, 20, 40, 80, 160, 300, 300, 300, 300, 300, 300] {
        assert_eq!(story.refuses(1, &[1; 5]), [(Scope::Client, seconds)]);
        story.now = story.now.plus(seconds * SECOND);
        assert_eq!(story.suspects.forget(story.now, |_| false), []);
    }
    story.now = story.now.plus(MEMORY + 1);
    assert_eq!(story.suspects.forget(story.now, |_| false), [backend(1)]);
    assert_eq!(story.refuses(1, &[1; 5]), [(Scope::Client, 10)]);
}

#[test]
fn silence_counts_only_once_another_backend_has_answered() {
    let mut story = Story::of(3);
    assert!((0..9).all(|_| story.fails(1, 1, false).is_empty()));
    assert_eq!(story.accepts(2), [(Scope::Client, 10)]);
}

#[test]
fn a_lost_link_ejects_nothing_when_it_comes_back() {
    let mut story = Story::of(3);
    assert!((0..30).all(|turn| story.fails(turn % 3, 1, false).is_empty()));
    assert_eq!(story.accepts(2), []);
    assert_eq!(story.accepts(2), []);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_client_that_never_fails_keeps_half_of_the_backends_and_all_if_only_one_other_fails(
        backends in 1..7_u16,
        failing_clients in 1..4_u32,
        events in prop::collection::vec((0..7_u16, 0..3_u32, 0..10_u8), 0..200),
    ) {
        let mut story = Story::of(backends.into());
        for (number, from, kind) in events {
            match kind {
                0 => story.accepts(number % backends),
                _ => story.fails(number % backends, 1 + from % failing_clients, kind > 3),
            };
            let records = story.suspects.records.values();
            let lost = records.filter(|record| covers(&record.ejection, Some(client(9)), story.now));
            let most = if failing_clients == 1 { 0 } else { backends / 2 };
            prop_assert!(lost.count() <= most.into());
        }
    }
}
