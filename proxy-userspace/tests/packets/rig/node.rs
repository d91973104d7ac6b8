//! The programs and their maps, and the state that tests set and read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{bytes_of, pod_read_unaligned};
use proxy_common::flow::{Bucket, Flow, Timeouts};
use proxy_common::net::Subnet;
use proxy_common::node::{Device, Settings, Signal};
use proxy_common::report::Outcome;
use proxy_userspace::config::DetectLocal;
use proxy_userspace::datapath::attach::{Hooks, TcPath};
use proxy_userspace::datapath::conntrack::{Chores, Conntrack, Entry};
use proxy_userspace::datapath::nftables::{self, Keeper};
use proxy_userspace::datapath::sys::{Access, SharedWords};
use proxy_userspace::datapath::writer::{Tables, Writer};
use proxy_userspace::datapath::{Datapath, Limits, LoadOptions, Map, Maps};
use proxy_userspace::metrics::Metrics;
use proxy_userspace::network::Network;
use proxy_userspace::network::netlink::Netlink;

use super::namespace::{Namespace, private_pins};
use super::tap::Tap;
use super::{Net, Port, Service};

/// The size of the flow table.
pub const FLOWS: u16 = 4096;

pub struct Node {
    pub datapath: Datapath,
    pub writer: Writer,
    pub(super) namespace: Namespace,
    _hooks: Hooks,
    pod_device: Device,
    markers: SharedWords,
    outcomes_before: Vec<u64>,
    /// Each test's Services have names of their own, so no scheduler remembers them.
    tests: u32,
}

pub fn options(flows: u16) -> LoadOptions {
    let pods = |net: Net| Subnet::new(net.pod(0).ip(), net.pick(14, 30));
    let settings = Settings {
        pods_v4: pods(Net::V4),
        pods_v6: pods(Net::V6),
        timeouts: Timeouts::KUBE_PROXY,
        node_ports_everywhere: 1,
        ..Settings::default()
    };
    LoadOptions {
        limits: Limits {
            flows: Some(flows.into()),
            ..Limits::default()
        },
        settings,
        ..LoadOptions::default()
    }
}

impl Node {
    pub(super) fn start() -> Self {
        let namespace = Namespace::create();
        let datapath = Datapath::load_unpinned(&options(FLOWS)).unwrap();
        let maps = &datapath.maps;
        let (pins, programs) = (Arc::new(private_pins()), datapath.programs.clone());
        let rules = nftables::Options {
            masquerade_mark: 1 << 14,
            ..nftables::Options::default()
        };
        // The rules outlive their keeper, and then no thread changes anything under a test.
        let (chores, metrics) = (Chores::start(maps.clone()).unwrap(), Metrics::new());
        let keeper = Keeper::start(rules, programs.clone(), pins.clone(), chores, metrics);
        assert_eq!(keeper.unwrap().problem(), None);

        let pod = namespace.taps[Port::Pod as usize].index;
        let mut hooks = Hooks::adopt(pins, programs, None, false).unwrap();
        let failures = hooks
            .reconcile(&BTreeSet::from([pod]), TcPath::On, true)
            .failures;
        assert!(failures.is_empty(), "{failures:?}");
        let network = Network::read(&mut Netlink::open().unwrap()).unwrap();
        Self {
            writer: Writer::new(Tables::adopt(maps).unwrap()),
            markers: maps.conntrack_flows.raw().share().unwrap(),
            pod_device: Device {
                takes_flows: 1,
                ..network.device(network.link(pod).unwrap(), &DetectLocal::ClusterCidr)
            },
            datapath,
            namespace,
            _hooks: hooks,
            outcomes_before: Vec::new(),
            tests: 0,
        }
    }

    pub(super) fn reset(&mut self) {
        self.tests += 1;
        self.configure(|_| ());
        self.configure_device(|_| ());
        self.remove_services();
        self.change_buckets(|bucket| *bucket = Bucket::default());
        (self.markers.words().iter()).for_each(|word| word.store(0, Relaxed));
        let maps = self.maps();
        clear(&maps.affinity);
        clear(&maps.node_addrs);
        for lease in [Signal::FailoverLease, Signal::Draining, Signal::HoldAll] {
            maps.signals().end_lease(lease).unwrap();
        }
        let have_sent = self.namespace.taps.each_ref().map(Tap::reset);
        if have_sent.contains(&true) {
            // Each listing walks the whole machine's table, so only one is made.
            let [mut lister, mut remover] = [(); 2].map(|()| Conntrack::open().unwrap());
            let remove = |entry: Entry| remover.remove(&entry.flow.original);
            lister.scan(None, remove).unwrap();
        }
        self.outcomes_before = (Outcome::ALL.iter())
            .map(|outcome| maps.outcome_count(*outcome).unwrap())
            .collect();
    }

    pub fn maps(&self) -> &Maps {
        &self.datapath.maps
    }

    pub fn tap(&self, port: Port) -> &Tap {
        &self.namespace.taps[port as usize]
    }

    /// Writes the usual settings, with `change` made to them.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = options(FLOWS).settings;
        change(&mut settings);
        self.maps().settings.put(&0, &settings).unwrap();
    }

    /// The same, for what the programs know of the pods' device.
    pub fn configure_device(&self, change: impl FnOnce(&mut Device)) {
        let (index, mut device) = (self.tap(Port::Pod).index, self.pod_device);
        change(&mut device);
        self.maps().interfaces.put(&index, &device).unwrap();
    }

    pub fn serve(&mut self, service: &Service) {
        let (key, rows) = service.rows(&format!("test-{}", self.tests));
        self.writer.write(&key, &rows).unwrap();
        self.maps().signals().advance_epoch().unwrap();
    }

    pub fn remove_services(&mut self) {
        self.writer = Writer::new(Tables::adopt(self.maps()).unwrap());
        (self
            .writer
            .write_service_ranges([].into_iter(), [].into_iter()))
        .unwrap();
        self.writer.prune().unwrap();
        self.writer.tables.tidy_prefilter().unwrap();
        self.maps().signals().advance_epoch().unwrap();
    }

    /// How often `outcome` has come about in this test.
    pub fn count(&self, outcome: Outcome) -> u64 {
        self.maps().outcome_count(outcome).unwrap() - self.outcomes_before[outcome as usize]
    }

    /// The tc path's flows that have not expired.
    pub fn flows(&self) -> Vec<Flow> {
        let mut flows = Vec::new();
        self.maps().scan_flows(|flow| flows.push(flow)).unwrap();
        flows
    }

    pub fn buckets(&self) -> Vec<Bucket> {
        let mut buckets = Vec::new();
        let visit = |_: &[u8], bucket: &[u8]| buckets.push(pod_read_unaligned(bucket));
        self.maps().flow_table.scan(visit).unwrap();
        buckets
    }

    fn change_buckets(&self, change: impl Fn(&mut Bucket)) {
        for (index, mut bucket) in (0_u32..).zip(self.buckets()) {
            if bucket.iter().next().is_some() {
                change(&mut bucket);
                let (key, value) = (bytes_of(&index), bytes_of(&bucket));
                (self.maps().flow_table.put_as(Access::Locked, key, value)).unwrap();
            }
        }
    }

    /// Has `seconds` go by for every flow of the tc path.
    pub fn age(&self, seconds: u32) {
        let back = (seconds * 1000).wrapping_neg();
        self.change_buckets(|bucket| {
            for flow in &mut bucket.flows {
                (flow.opened, flow.last_seen) = (flow.opened.plus(back), flow.last_seen.plus(back));
            }
        });
    }

    /// The same, for every marker.
    pub fn age_markers(&self, seconds: u32) {
        for [_fingerprint, until] in self.markers.words().as_chunks().0 {
            if until.load(Relaxed) != 0 {
                until.fetch_sub(seconds * 1000, Relaxed);
            }
        }
    }
}

fn clear<K: bytemuck::Pod, V: bytemuck::Pod>(map: &Map<K, V>) {
    for (key, _) in map.entries().unwrap() {
        map.remove(&key).unwrap();
    }
}
