//! What must hold through any changes, failed writes and restarts.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::kernel::{Kernel, Shared, apply};
use super::plans::any_plan;
use crate::plan::ServicePlan;

#[derive(Clone, Debug)]
enum Mishap {
    None,
    /// A write fails, and the same agent tries again.
    Error {
        after: usize,
    },
    /// The agent dies, and another starts.
    Crash {
        after: usize,
    },
}

fn any_change() -> impl Strategy<Value = (u8, Option<ServicePlan>, Mishap)> {
    let mishap = prop_oneof![
        Just(Mishap::None),
        (0..20_usize).prop_map(|after| Mishap::Error { after }),
        (0..20_usize).prop_map(|after| Mishap::Crash { after })
    ];
    (0..3_u8, prop::option::weighted(0.8, any_plan()), mishap)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 150, ..ProptestConfig::default() })]

    #[test]
    fn any_changes_and_stops_end_as_a_fresh_start_would(changes in prop::collection::vec(any_change(), 1..12), gives_up: bool) {
        let (kernel, mut cluster) = (Shared::default(), BTreeMap::new());
        // Recording it checks that no frontend ever leads to a missing slot.
        kernel.lock().history = Some(Vec::new());
        let mut writer = kernel.start(&cluster);
        let mut backlog = BTreeSet::new();
        for (service, plan, mishap) in changes {
            cluster.remove(&service);
            cluster.extend(plan.clone().map(|plan| (service, plan)));
            if let Mishap::Error { after } | Mishap::Crash { after } = mishap {
                kernel.lock().writes_left = Some(after);
            }
            let result = apply(&mut writer, service, plan.as_ref());
            kernel.lock().writes_left = None;
            prop_assert_eq!(kernel.writes_made_by(|| writer.pack()), 0);
            match mishap {
                Mishap::Crash { .. } => writer = kernel.start(&cluster),
                // The next change may come before the retry.
                _ if gives_up => backlog.extend(result.is_err().then_some(service)),
                _ => apply(&mut writer, service, plan.as_ref()).unwrap(),
            }
        }
        backlog.into_iter().for_each(|service| apply(&mut writer, service, cluster.get(&service)).unwrap());
        writer.tables.tidy_prefilter().unwrap();

        let fresh = Shared::default();
        fresh.start(&cluster);
        prop_assert_eq!(kernel.lock().canonical(), fresh.lock().canonical());
        cluster.keys().for_each(|service| apply(&mut writer, *service, None).unwrap());
        writer.tables.tidy_prefilter().unwrap();
        prop_assert_eq!(kernel.lock().canonical(), Kernel::default().canonical());
    }

    #[test]
    fn after_each_write_a_connection_gets_an_old_or_a_new_backend(old in any_plan(), new in any_plan()) {
        let kernel = Shared::default();
        let mut writer = kernel.start(&[(0, old)].into());
        let (old_frontends, old_reach) = kernel.lock().view();
        kernel.lock().history = Some(Vec::new());
        apply(&mut writer, 0, Some(&new)).unwrap();

        let kernel = kernel.lock();
        let (new_frontends, new_reach) = kernel.view();
        for (frontends, reach) in kernel.history.iter().flatten() {
            prop_assert!(frontends.is_superset(&(&old_frontends & &new_frontends)));
            prop_assert!(reach.is_subset(&(&old_reach | &new_reach)));
        }
    }
}
