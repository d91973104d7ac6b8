//! The writer against stand-in maps, one case at a time.

mod amendments;
mod kernel;
mod plans;
mod properties;

use std::collections::BTreeMap;

use bytemuck::bytes_of;
use proxy_common::service::{Frontend, FrontendKey, MemberKey};

use self::kernel::{Fake, Shared, apply, key};
use self::plans::{frontend, simple};
use super::*;
use crate::datapath::Table;
use crate::model::Family;
use crate::plan::{FrontendKind, Protocol, Scheduler};

#[test]
fn one_backend_of_five_thousand_changes_in_a_few_writes() {
    let kernel = Shared::default();
    let mut writer = kernel.start(&[(0, simple(1, 0..5000))].into());
    let mut writes_for = |backends: Vec<u16>| {
        kernel.writes_made_by(|| apply(&mut writer, 0, Some(&simple(1, backends))).unwrap())
    };
    assert_eq!(writes_for((0..5000).collect()), 0);
    assert_eq!(
        writes_for((0..5001).filter(|number| *number != 7).collect()),
        1,
        "a replacement"
    );
    assert_eq!(writes_for((0..5001).collect()), 2, "a slot and the count");
    assert_eq!(
        writes_for((0..5001).filter(|number| *number != 8).collect()),
        3,
        "the hole, the count and the last slot"
    );
}

#[test]
fn a_cluster_ip_keeps_its_frontend_from_a_service_that_names_it_as_external() {
    let mut usurper = simple(2, [2]);
    usurper.ports[0].frontends.push(frontend(
        FrontendKind::ExternalIp,
        "10.96.0.1:80".parse().unwrap(),
    ));
    let contested = FrontendKey::new(
        proxy_common::net::TCP,
        (IpAddr::from([10, 96, 0, 1]).into(), 80),
    );
    let kernel = Shared::default();
    let mut writer = kernel.start(&[(0, usurper), (1, simple(1, [1]))].into());
    let owner = || {
        kernel
            .lock()
            .get::<_, Frontend>("services", &contested)
            .unwrap()
            .service_port
    };
    assert_eq!(
        owner(),
        service_port_id(&key(1), "http", Protocol::Tcp, Family::V4)
    );
    apply(&mut writer, 1, None).unwrap();
    assert_eq!(
        owner(),
        service_port_id(&key(0), "http", Protocol::Tcp, Family::V4)
    );
}

#[test]
fn a_service_that_cannot_grow_still_sheds_its_old_backends() {
    let kernel = Shared::default();
    kernel.lock().capacities.insert("backends", 3);
    let mut writer = kernel.start(&[(0, simple(1, [1, 2]))].into());
    for (service, plan) in [(0, simple(1, [4, 5, 7, 8])), (1, simple(2, [10, 11]))] {
        let mut rows = ServiceRows::new(&key(service), &plan, None);
        assert_eq!(
            writer.shortfall(&rows),
            Some(Shortfall {
                table: Table::Backends,
                needed: 4
            })
        );
        writer.trim(&mut rows);
        writer.write(&key(service), &rows).unwrap();
    }
    let (frontends, reach) = kernel.lock().view();
    assert_eq!(frontends.len(), 1);
    assert_eq!(
        reach
            .iter()
            .map(|(_, backend)| backend.address.octets[15])
            .collect::<Vec<_>>(),
        [4, 5]
    );
}

#[test]
fn an_audit_undoes_deleted_altered_and_added_entries() {
    let kernel = Shared::default();
    let mut writer = kernel.start(&[(0, simple(1, [1, 2, 4]))].into());
    let intact = kernel.lock().canonical();
    {
        let maps = &mut kernel.lock().maps;
        maps.get_mut("services").unwrap().clear();
        maps.get_mut("backends")
            .unwrap()
            .first_entry()
            .unwrap()
            .get_mut()[2] ^= 1;
        maps.entry("members")
            .or_default()
            .insert(bytes_of(&MemberKey::default()).to_vec(), vec![0; 4]);
    }
    assert!(!writer.tables.services.spot_check().unwrap());
    let mut repairs = Vec::new();
    for (name, table) in writer.tables.audited() {
        let found = table.begin_audit()().unwrap();
        if !table.passes_audit(&found) {
            repairs.push((name, table.repair().unwrap()));
        }
    }
    assert_eq!(repairs, [("members", 1), ("backends", 1), ("services", 1)]);
    assert_eq!(kernel.lock().canonical(), intact);
}

#[test]
fn an_audit_that_overlaps_writes_finds_damage_and_nothing_else() {
    for is_damaged in [false, true] {
        let kernel = Shared::default();
        let mut writer = kernel.start(&[(0, simple(1, 0..100))].into());
        if is_damaged {
            kernel.lock().maps.get_mut("backends").unwrap().pop_last();
        }
        let scan = writer.tables.backends.begin_audit();
        apply(&mut writer, 0, Some(&simple(1, 1..101))).unwrap();
        let found = scan().unwrap();
        apply(&mut writer, 1, Some(&simple(2, 0..5))).unwrap();
        assert_eq!(writer.tables.backends.passes_audit(&found), !is_damaged);
    }
}

#[test]
fn a_table_that_grows_during_writes_loses_none_of_them() {
    let kernel = Shared::default();
    kernel
        .lock()
        .capacities
        .extend([("small", 4), ("large", 8)]);
    let mut cache: Cache<u32, u32> = kernel.cache("small");
    let contents = |name| BTreeMap::<u32, u32>::from_iter(kernel.lock().entries(name));
    cache.replace(&[(1, 1), (2, 2), (3, 3)].into()).unwrap();

    cache.begin_growth();
    let copy = kernel.lock().maps["small"].clone();
    let during_copy = [(1, 1), (2, 20), (4, 4)].into();
    cache.replace(&during_copy).unwrap();
    kernel.lock().maps.insert("large", copy);
    cache.catch_up(&Fake(kernel.clone(), "large")).unwrap();
    assert_eq!(contents("large"), during_copy);

    cache.switch_to(Fake(kernel.clone(), "large"));
    let during_switch = [(2, 200), (4, 4), (5, 5)].into();
    cache.replace(&during_switch).unwrap();
    assert_eq!(contents("small"), during_switch);
    assert_eq!(contents("large"), during_switch);
    assert_eq!(cache.shortfall(2), Some(5));

    cache.end_growth();
    assert_eq!(cache.shortfall(2), None);
}

#[test]
fn a_hashed_set_takes_a_slot_for_each_backend_and_changes_in_a_few_writes() {
    let hashed = |backends| {
        let mut plan = simple(1, backends);
        plan.ports[0].scheduler = Scheduler::Maglev;
        plan
    };
    let kernel = Shared::default();
    let mut writer = kernel.start(&[(0, hashed(0..40))].into());
    assert_eq!(kernel.lock().maps["backends"].len(), 40);
    assert_eq!(
        kernel.writes_made_by(|| apply(&mut writer, 0, Some(&hashed(1..41))).unwrap()),
        2,
        "the slot and the digest"
    );
}

#[test]
fn a_layout_1_hash_table_is_not_trusted_once_it_is_being_overwritten() {
    let mut plan = simple(1, 0..40);
    plan.ports[0].scheduler = Scheduler::Maglev;
    let id = service_port_id(&key(0), "http", Protocol::Tcp, Family::V4);
    let slot = |slot| BackendKey::new(id, Set::Cluster, slot);
    let kernel = Shared::default();
    let Tables {
        mut services,
        mut backends,
        ..
    } = kernel.start(&[(0, plan.clone())].into()).tables;
    let set: Vec<_> = (0..40)
        .map(|at| *backends.get(&slot(at)).unwrap())
        .collect();
    let in_table = |bucket: u32| set[bucket as usize / 2 % set.len()];
    for bucket in 0..hashing::BUCKETS {
        backends.put(slot(bucket), in_table(bucket)).unwrap();
    }
    let (address, frontend) = services
        .iter()
        .map(|(key, value)| (*key, *value))
        .next()
        .unwrap();
    let as_table = Frontend {
        cluster_backends: hashing::BUCKETS,
        hash_digest: 0,
        ..frontend
    };
    services.put(address, as_table).unwrap();

    // Each agent is killed after one write.
    for _ in 0..4 {
        kernel.lock().writes_left = Some(1);
        apply(&mut kernel.writer(), 0, Some(&plan)).unwrap_err();
        let kernel = kernel.lock();
        let found: Frontend = kernel.get("services", &address).unwrap();
        let is_intact = (0..40).all(|at| kernel.get("backends", &slot(at)) == Some(in_table(at)));
        assert!(is_intact || found.hash_digest == hashing::NO_SET_DIGEST);
    }
    kernel.lock().writes_left = None;
    kernel.start(&[(0, plan)].into());
    assert_eq!(kernel.lock().get("services", &address), Some(frontend));
    assert_eq!(kernel.lock().maps["backends"].len(), 40);
}

#[test]
fn a_refused_service_does_not_overflow_the_members() {
    let sticky = |backends| {
        let mut plan = simple(1, backends);
        plan.ports[0].affinity_seconds = Some(60);
        plan
    };
    let kernel = Shared::default();
    kernel.lock().capacities.insert("members", 3);
    let mut writer = kernel.start(&[(0, sticky(0..2))].into());
    let mut rows = ServiceRows::new(&key(0), &sticky(0..9), None);
    assert_eq!(writer.shortfall(&rows).unwrap().table, Table::Members);
    writer.trim(&mut rows);
    writer.write(&key(0), &rows).unwrap();
    assert_eq!(kernel.lock().maps["members"].len(), 2);
}
