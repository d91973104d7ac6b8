//! Writing only the endpoints that have changed must come to the same as writing them all.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::kernel::{Shared, apply, key};
use crate::model::samples::{facts, service, slice};
use crate::model::{Policy, Protocol, Service, Slice};
use crate::plan;

/// Mostly plain endpoints, from so few addresses that slices sometimes share one.
fn any_slice(name: &'static str, first: u8) -> impl Strategy<Value = Slice> {
    const RARE: [&str; 7] = [
        "@here",
        "@far unready",
        "@far draining",
        "@far down",
        "@far zone=a",
        "@here draining",
        "@other",
    ];
    let traits = prop_oneof![6 => Just("@far"), 2 => prop::sample::select(&RARE[..])];
    prop::collection::vec((first..first + 12, traits), 0..8).prop_map(move |mut endpoints| {
        endpoints.sort();
        let text = endpoints
            .iter()
            .map(|(number, traits)| format!("{number} {traits},"));
        slice(name, &String::from_iter(text))
    })
}

fn any_service() -> impl Strategy<Value = Service> {
    let scheduler = prop::sample::select(&["random", "round-robin", "least-connection"][..]);
    (scheduler, any::<[bool; 4]>()).prop_map(
        |(scheduler, [is_udp, sticks, is_local, has_node_port])| {
            let mut service = service();
            service.scheduler = Some(scheduler.into());
            service.affinity_seconds = sticks.then_some(60);
            service.internal_policy = if is_local {
                Policy::Local
            } else {
                Policy::Cluster
            };
            service.ports[0].node_port = has_node_port.then_some(30_000);
            service.ports[0].protocol = if is_udp { Protocol::Udp } else { Protocol::Tcp };
            service
        },
    )
}

/// Whether the change could be written as an amendment.
fn amends_rightly(service: &Service, mut slices: [Slice; 3], writes: Option<usize>) -> bool {
    (slices.iter_mut()).for_each(|slice| slice.ports[0].protocol = service.ports[0].protocol);
    let [other, former, current] = slices;
    let whole = |slice: &Slice| plan::plan(service, &[other.clone(), slice.clone()], &facts());
    let (kernel, fresh) = (Shared::default(), Shared::default());
    let mut writer = kernel.start(&[(0, whole(&former))].into());
    let mut whole_writer = fresh.start(&[(0, whole(&former))].into());
    apply(&mut whole_writer, 0, Some(&whole(&current))).unwrap();
    let Some(amendment) = plan::amendment(
        service,
        &[other.clone(), current.clone()],
        &former,
        &facts(),
    ) else {
        return false;
    };
    let allowed = &kernel.lock().view().1 | &fresh.lock().view().1;
    kernel.lock().history = Some(Vec::new());
    kernel.lock().writes_left = writes;
    let result = writer.amend(&key(0), &amendment);
    kernel.lock().writes_left = None;
    match result {
        Ok(is_enough) => assert!(is_enough),
        Err(_) => apply(&mut writer, 0, Some(&whole(&current))).unwrap(),
    }
    let departed = |writer: &mut super::Writer| {
        let departures = writer.take_departures().into_iter();
        std::collections::BTreeSet::from_iter(departures.map(|gone| gone.backend))
    };
    assert_eq!(departed(&mut writer), departed(&mut whole_writer));
    let kernel = kernel.lock();
    assert_eq!(kernel.canonical(), fresh.lock().canonical());
    assert!((kernel.history.iter().flatten()).all(|(_, reach)| reach.is_subset(&allowed)));
    true
}

#[test]
fn a_plain_change_is_an_amendment_and_one_that_affects_others_is_not() {
    for (former, current, expected) in [
        ("1 @far, 2 @far", "1 @far, 3 @far", true),
        (
            "1 @far, 2 @far, 3 @far, 4 @far",
            "1 @far, 3 @far draining",
            true,
        ),
        ("1 @far", "1 @far, 2 @far, 3 @far", true),
        ("1 @far", "1 @far unready", false),
        ("1 @far", "1 @far, 2 @here", false),
        ("1 @far", "1 @far, 9 @far", false),
        ("1 @far zone=a", "1 @far zone=a, 2 @far", false),
    ] {
        let slices = [
            slice("a", "9 @far"),
            slice("b", former),
            slice("b", current),
        ];
        assert_eq!(
            amends_rightly(&service(), slices, None),
            expected,
            "{current}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, ..ProptestConfig::default() })]

    #[test]
    fn an_amendment_ends_as_the_whole_plan_would(
        service in any_service(),
        (other, mut former, mut current) in (any_slice("a", 11), any_slice("b", 1), any_slice("b", 1)),
        shared in any_slice("b", 30),
        writes in prop::option::weighted(0.3, 0..6_usize),
    ) {
        for slice in [&mut former, &mut current] {
            slice.endpoints = [&slice.endpoints[..], &shared.endpoints].concat().into();
        }
        amends_rightly(&service, [other, former, current], writes);
    }
}
