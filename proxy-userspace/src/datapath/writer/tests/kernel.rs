//! Stand-in maps that can fail at any write, and that check what a connection would get after
//! each one.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::io;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use proxy_common::prefilter::PREFILTER_WORDS;
use proxy_common::service::{Backend, Feature, Frontend, FrontendKey};
use proxy_common::split::Split;

use crate::datapath::writer::*;

pub type Rows = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Reach = BTreeSet<(ServicePortId, Backend)>;

#[derive(Default)]
pub struct Kernel {
    pub maps: BTreeMap<&'static str, Rows>,
    pub capacities: BTreeMap<&'static str, usize>,
    /// Writes fail once this many more have been made.
    pub writes_left: Option<usize>,
    writes: usize,
    /// The frontends, and what they led to, after each write.
    pub history: Option<Vec<(BTreeSet<FrontendKey>, Reach)>>,
}

impl Kernel {
    pub fn entries<K: Pod, V: Pod>(&self, map: &str) -> impl Iterator<Item = (K, V)> {
        self.maps
            .get(map)
            .into_iter()
            .flatten()
            .map(|(key, value)| (pod_read_unaligned(key), pod_read_unaligned(value)))
    }

    pub fn get<K: Pod, V: Pod>(&self, map: &str, key: &K) -> Option<V> {
        self.maps
            .get(map)?
            .get(bytes_of(key))
            .map(|value| pod_read_unaligned(value))
    }

    /// Follows every frontend as the programs would. Anything missing is a failure.
    pub fn view(&self) -> (BTreeSet<FrontendKey>, Reach) {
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
                let first = BackendKey::new(id, *set, 0);
                let mut branches = vec![frontend.slots(*set)];
                if frontend.has(Feature::Split) {
                    let split: Split = self.get("splits", &first).expect("a split is missing");
                    branches = split.branches.map(|branch| branch.slots).into();
                }
                for (branch, slots) in (0..).zip(branches) {
                    for slot in 0..slots {
                        let key = BackendKey {
                            slot,
                            ..first.in_branch(branch)
                        };
                        reach.insert((id, self.get("backends", &key).expect("a slot is missing")));
                    }
                }
            }
        }
        (frontends, reach)
    }

    /// The contents, less what may differ between equal states: the order of slots.
    pub fn canonical(&self) -> impl PartialEq + std::fmt::Debug + use<> {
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
pub struct Shared(Arc<Mutex<Kernel>>);

pub struct Fake(pub Shared, pub &'static str);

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
    pub fn lock(&self) -> std::sync::MutexGuard<'_, Kernel> {
        self.0.lock().unwrap()
    }

    pub fn cache<K: Pod + Ord + Hash, V: Value<Stored: Pod>>(
        &self,
        name: &'static str,
    ) -> Cache<K, V> {
        Cache::adopt(Fake(self.clone(), name)).unwrap()
    }

    pub fn writer(&self) -> Writer {
        Writer::new(Tables {
            prefilter: self.cache("prefilter"),
            names: self.cache("names"),
            ranges: self.cache("ranges"),
            loads: Cache::adopt_counters(Fake(self.clone(), "loads")).unwrap(),
            members: self.cache("members"),
            ramps: self.cache("ramps"),
            backends: self.cache("backends"),
            splits: self.cache("splits"),
            services: self.cache("services"),
            cluster_ips: self.cache("cluster_ips"),
        })
    }

    /// What an agent does when it starts.
    pub fn start(&self, cluster: &BTreeMap<u8, ServicePlan>) -> Writer {
        let mut writer = self.writer();
        cluster
            .iter()
            .for_each(|(service, plan)| apply(&mut writer, *service, Some(plan)).unwrap());
        writer.prune().unwrap();
        writer
    }

    pub fn writes_made_by(&self, act: impl FnOnce()) -> usize {
        let before = self.lock().writes;
        act();
        self.lock().writes - before
    }
}

pub fn key(service: u8) -> ServiceKey {
    ServiceKey::new("default", &format!("web-{service}"))
}

pub fn apply(writer: &mut Writer, service: u8, plan: Option<&ServicePlan>) -> io::Result<()> {
    match plan {
        Some(plan) => writer.write(&key(service), &ServiceRows::new(&key(service), plan, None)),
        None => writer.remove(&key(service)),
    }
}
