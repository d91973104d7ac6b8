//! The writer against stand-in maps that can fail at any write, and that check
//! what a connection would get after each one.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proxy_common::prefilter::PREFILTER_WORDS;
use proxy_common::service::{Backend, Frontend, FrontendKey, MemberKey};

use super::*;
use crate::datapath::Table;
use crate::model::{Family, Name};
use crate::plan::{self, FrontendKind, Policy, PortPlan, Protocol, Scheduler};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;
type Reach = BTreeSet<(ServicePortId, Backend)>;

#[derive(Default)]
struct Kernel {
    maps: BTreeMap<&'static str, Rows>,
    capacities: BTreeMap<&'static str, usize>,
    /// Writes fail once this many more have been made.
    writes_left: Option<usize>,
    writes: usize,
    /// The frontends, and what they led to, after each write.
    history: Option<Vec<(BTreeSet<FrontendKey>, Reach)>>,
}

impl Kernel {
    fn entries<K: Pod, V: Pod>(&self, map: &str) -> impl Iterator<Item = (K, V)> {
        self.maps
            .get(map)
            .into_iter()
            .flatten()
            .map(|(key, value)| (pod_read_unaligned(key), pod_read_unaligned(value)))
    }

    fn get<K: Pod, V: Pod>(&self, map: &str, key: &K) -> Option<V> {
        self.maps
            .get(map)?
            .get(bytes_of(key))
            .map(|value| pod_read_unaligned(value))
    }

    /// Follows every frontend as the programs would. Anything missing is a failure.
    fn view(&self) -> (BTreeSet<FrontendKey>, Reach) {
        let (mut frontends, mut reach) = (BTreeSet::new(), Reach::new());
        for (key, frontend) in self.entries::<FrontendKey, Frontend>("services") {
            let (bit, id) = (frontend_bit(&key, &frontend), frontend.service_port);
            assert_ne!(
                self.get("prefilter", &bit.word()).unwrap_or(0_u64) & bit.mask(),
                0,
                "{key:?} would not pass the prefilter"
            );
            frontends.insert(key);
            for set in Set::ALL {
                for slot in 0..frontend.slots(*set) {
                    reach.insert((
                        id,
                        self.get("backends", &BackendKey::new(id, *set, slot))
                            .expect("a slot is missing"),
                    ));
                }
            }
        }
        (frontends, reach)
    }

    /// The contents, less what may differ between equal states: the order of slots.
    fn canonical(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let mut maps = self.maps.clone();
        maps.entry("prefilter")
            .or_default()
            .retain(|_, word| *word != [0; 8]);
        maps.retain(|name, rows| *name != "backends" && !rows.is_empty());
        let backends = self.entries::<BackendKey, Backend>("backends");
        let mut backends: Vec<_> = backends
            .map(|(key, backend)| (key.service_port, key.set, backend))
            .collect();
        backends.sort();
        (maps, backends)
    }
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Kernel>>);

struct Fake(Shared, &'static str);

impl Fake {
    fn write(&self, change: impl FnOnce(&mut Rows)) -> io::Result<()> {
        let mut kernel = self.0.lock();
        if let Some(left) = &mut kernel.writes_left {
            *left = left.checked_sub(1).ok_or(io::ErrorKind::OutOfMemory)?;
        }
        change(kernel.maps.entry(self.1).or_default());
        assert!(
            kernel.maps[self.1].len()
                <= kernel.capacities.get(self.1).copied().unwrap_or(usize::MAX),
            "{} overflowed",
            self.1
        );
        kernel.writes += 1;
        if let Some(view) = kernel.history.is_some().then(|| kernel.view()) {
            kernel.history.get_or_insert_default().push(view);
        }
        Ok(())
    }
}

impl<K: Pod, V: Pod> Store<K, V> for Fake {
    fn get(&self, key: &K) -> io::Result<Option<V>> {
        Ok(self.0.lock().get(self.1, key))
    }

    fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.write(|rows| drop(rows.insert(bytes_of(key).to_vec(), bytes_of(value).to_vec())))
    }

    fn remove(&self, key: &K) -> io::Result<()> {
        self.write(|rows| drop(rows.remove(bytes_of(key))))
    }

    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        self.0
            .lock()
            .entries(self.1)
            .for_each(|(key, value)| visit(key, value));
        Ok(())
    }

    fn capacity(&self) -> usize {
        self.0
            .lock()
            .capacities
            .get(self.1)
            .copied()
            .unwrap_or(PREFILTER_WORDS * 100)
    }
}

impl Shared {
    fn lock(&self) -> std::sync::MutexGuard<'_, Kernel> {
        self.0.lock().unwrap()
    }

    fn cache<K: Pod + Ord + Hash, V: Value<Stored: Pod>>(&self, name: &'static str) -> Cache<K, V> {
        Cache::adopt(Fake(self.clone(), name)).unwrap()
    }

    fn writer(&self) -> Writer {
        Writer::new(Tables {
            prefilter: self.cache("prefilter"),
            names: self.cache("names"),
            ranges: self.cache("ranges"),
            loads: Cache::adopt_counters(Fake(self.clone(), "loads")).unwrap(),
            members: self.cache("members"),
            backends: self.cache("backends"),
            services: self.cache("services"),
            cluster_ips: self.cache("cluster_ips"),
        })
    }

    /// What an agent does when it starts.
    fn start(&self, cluster: &BTreeMap<u8, ServicePlan>) -> Writer {
        let mut writer = self.writer();
        cluster
            .iter()
            .for_each(|(service, plan)| apply(&mut writer, *service, Some(plan)).unwrap());
        writer.prune().unwrap();
        writer
    }

    fn writes_made_by(&self, act: impl FnOnce()) -> usize {
        let before = self.lock().writes;
        act();
        self.lock().writes - before
    }
}

fn key(service: u8) -> ServiceKey {
    ServiceKey::new("default", &format!("web-{service}"))
}

fn apply(writer: &mut Writer, service: u8, plan: Option<&ServicePlan>) -> io::Result<()> {
    match plan {
        Some(plan) => writer.write(&key(service), &ServiceRows::new(&key(service), plan, None)),
        None => writer.remove(&key(service)),
    }
}

fn backend(number: u16) -> plan::Backend {
    let [high, low] = number.to_be_bytes();
    let local = number.is_multiple_of(3);
    plan::Backend {
        address: ([10, 244, high, low], 8080).into(),
        node: Some(Name::new("far")),
        local,
        in_cluster_set: true,
        in_local_set: local,
        serving: true,
    }
}

fn frontend(kind: FrontendKind, address: SocketAddr) -> plan::Frontend {
    plan::Frontend {
        kind,
        address,
        policy: Policy::Cluster,
        source_ranges: None,
    }
}

/// A Service with one TCP port at 10.96.0.`octet`.
fn simple(octet: u8, backends: impl IntoIterator<Item = u16>) -> ServicePlan {
    let address = SocketAddr::from(([10, 96, 0, octet], 80));
    let port = PortPlan {
        name: Name::new("http"),
        protocol: Protocol::Tcp,
        family: Family::V4,
        frontends: vec![frontend(FrontendKind::ClusterIp, address)],
        backends: backends.into_iter().map(backend).collect(),
        has_endpoints: true,
        affinity_seconds: None,
        scheduler: Scheduler::Random,
        conntrack_only: false,
    };
    ServicePlan {
        cluster_ips: vec![address.ip()],
        ports: vec![port],
        ..ServicePlan::default()
    }
}

prop_compose! {
    /// Addresses come from small pools, so that Services and ports clash and swap.
    fn any_port()(
        backends in prop::collection::btree_set(0..8_u16, 0..6),
        (is_udp, is_local, is_sticky, has_node_port) in any::<(bool, bool, bool, bool)>(),
        balancer in prop::option::of((1..3_u8, prop::option::of(prop::collection::vec(8..11_u8, 0..3)))),
        scheduler in prop::sample::select(&[Scheduler::Random, Scheduler::RoundRobin, Scheduler::LeastConnection, Scheduler::Maglev]),
    ) -> PortPlan {
        let mut port = simple(0, backends).ports.remove(0);
        port.frontends.extend(has_node_port.then(|| frontend(FrontendKind::NodePort, ([0; 4], 0).into())));
        port.frontends.extend(balancer.map(|(octet, lengths)| plan::Frontend {
            policy: if is_local { Policy::Local } else { Policy::Cluster },
            source_ranges: lengths.map(|lengths| lengths.into_iter().map(|length| IpNet::new([192, 0, 0, 0].into(), length).unwrap()).collect()),
            ..frontend(FrontendKind::LoadBalancer, ([10, 96, 0, octet + 10], 0).into())
        }));
        PortPlan { protocol: if is_udp { Protocol::Udp } else { Protocol::Tcp }, affinity_seconds: is_sticky.then_some(60), scheduler, ..port }
    }
}

prop_compose! {
    fn any_plan()(octet in 1..4_u8, mut ports in prop::collection::vec(any_port(), 0..3), names in Just(["a", "b", "c"]).prop_shuffle()) -> ServicePlan {
        let plan = simple(octet, []);
        for ((port, name), number) in ports.iter_mut().zip(names).zip(80..) {
            port.name = Name::new(name);
            port.frontends[0].address.set_ip(plan.cluster_ips[0]);
            port.frontends.iter_mut().for_each(|frontend| frontend.address.set_port(number));
        }
        ServicePlan { ports, ..plan }
    }
}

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
