//! Draws proxy flags, Services, edits and targets from a seed.

use std::fmt::Write;

use fastrand::Rng;
use lab::addresses::CLUSTER_CIDRS;
use lab::{Cluster, Cni, Endpoint, Family, Host, Ips, Kind, Policy, Proxy, SocketLb, Spec};
use lab::{Target, Targets, tcp, udp};

use crate::side::{Client, Side};
use crate::uplink;

const MOST_ENDPOINTS: usize = 5;
const PORTS: [u16; 2] = [80, 81];

pub struct Dice<'a> {
    pub rng: Rng,
    /// Both sides have the same hosts at the same addresses, so either will do.
    pub side: &'a Side,
}

/// A Service, with the addresses that it has whenever it has externalIPs.
pub struct Draft {
    pub spec: Spec,
    spare_ips: Ips,
}

impl<'a> Dice<'a> {
    pub fn new(seed: u64, side: &'a Side) -> Self {
        let rng = Rng::with_seed(seed);
        Self { rng, side }
    }

    fn cluster(&self) -> &'a Cluster {
        &self.side.cluster
    }

    pub fn one_in(&mut self, times: u8) -> bool {
        self.rng.u8(..times) == 0
    }

    pub fn pick<'t, T>(&mut self, choices: &'t [T]) -> &'t T {
        &choices[self.rng.usize(..choices.len())]
    }

    /// One of the three settings for each node. With the socket path on, it may be for the node only.
    pub fn paths(&mut self) -> [Proxy; 3] {
        let mut paths = Proxy::PATHS;
        if self.one_in(8) {
            paths[0] = Proxy::Ours(SocketLb::Host);
        }
        self.rng.shuffle(&mut paths);
        paths
    }

    /// Flags that both proxies take.
    pub fn flags(&mut self) -> Vec<&'static str> {
        let by_interface: &[&str] = match self.cluster().config().cni {
            Cni::Routed => &[
                "--detect-local-mode=InterfaceNamePrefix",
                "--pod-interface-name-prefix=veth",
            ],
            _ => &[
                "--detect-local-mode=BridgeInterface",
                "--pod-bridge-interface=cni0",
            ],
        };
        let detectors: [&[&str]; 6] = [
            &[],
            &[],
            // The other family has no detector.
            &["--cluster-cidr=10.240.0.0/12"],
            &["--cluster-cidr=fd00:10::/48"],
            &["--detect-local-mode=NodeCIDR"],
            by_interface,
        ];
        let mut flags = self.pick(&detectors).to_vec();
        flags.extend(self.one_in(5).then_some("--masquerade-all"));
        flags.push(*self.pick(&[
            "--nodeport-addresses=primary",
            "--nodeport-addresses=0.0.0.0/0,::/0",
            "--nodeport-addresses=192.168.0.0/16,172.20.0.0/24,fd00:192::/64",
        ]));
        flags.push("--proxy-mode=nftables");
        flags
    }

    pub fn service(&mut self) -> Draft {
        use Family::{V4, V6};
        let mut spec = self.cluster().spec("random");
        let families: [&[Family]; 4] = [&[V4], &[V6], &[V4, V6], &[V6, V4]];
        spec.families = self.pick(&families).to_vec();
        spec.allocate_node_ports = !self.one_in(4);
        // Chosen here, since each side would choose for itself.
        let first = 30000 + (spec.cluster_ips.v4.to_bits() % 900) as u16 * 3;
        spec.node_ports = PORTS.into_iter().zip(first..).collect();
        spec.health_check_port = Some(first + 2);
        if self.one_in(8) {
            keep_on_conntrack(&mut spec);
        }
        let spare_ips = self.cluster().external_ips();
        let mut draft = Draft { spec, spare_ips };
        for aspect in Self::ASPECTS {
            aspect(self, &mut draft);
        }
        draft
    }

    /// Draws the endpoints, or one or two other aspects, again.
    pub fn edit(&mut self, draft: &mut Draft) {
        if self.rng.bool() {
            return self.endpoints(draft);
        }
        for _ in 0..2 {
            self.pick(&Self::ASPECTS)(self, draft);
        }
    }

    const ASPECTS: [fn(&mut Self, &mut Draft); 8] = [
        Self::kind,
        Self::ports,
        Self::policies,
        Self::external_ips,
        Self::source_ranges,
        Self::endpoints,
        Self::conditions,
        Self::hints,
    ];

    fn kind(&mut self, Draft { spec, .. }: &mut Draft) {
        use Kind::{ClusterIp, LoadBalancer, NodePort};
        spec.kind = *self.pick(&[ClusterIp, NodePort, LoadBalancer, LoadBalancer]);
        spec.balancer_proxies = self.one_in(8);
    }

    fn ports(&mut self, Draft { spec, .. }: &mut Draft) {
        let [first, second] = PORTS;
        let choices = [
            vec![tcp(first), udp(first)],
            vec![tcp(first), udp(first), tcp(second)],
            vec![tcp(first), udp(second)],
            vec![udp(first), tcp(second), udp(second)],
        ];
        spec.ports = self.pick(&choices).clone();
        for endpoint in &mut spec.endpoints {
            endpoint.only_port = None;
        }
    }

    fn policies(&mut self, Draft { spec, .. }: &mut Draft) {
        spec.internal_policy = *self.pick(&[Policy::Cluster, Policy::Cluster, Policy::Local]);
        spec.external_policy = *self.pick(&[Policy::Cluster, Policy::Local]);
    }

    fn external_ips(&mut self, Draft { spec, spare_ips }: &mut Draft) {
        let has_some = self.one_in(3);
        spec.external_ips(spare_ips.both().into_iter().filter(|_| has_some));
    }

    fn source_ranges(&mut self, Draft { spec, .. }: &mut Draft) {
        spec.source_ranges.clear();
        for _ in 0..*self.pick(&[0, 0, 1, 2, 3]) {
            let node = self.pick(self.cluster().nodes());
            let choices = [
                self.pick(&self.side.clients).host.ips().cidrs(),
                node.ips().cidrs(),
                node.pod_cidrs(),
                CLUSTER_CIDRS.map(String::from),
                ["192.168.0.0/16", "fd00:192::/64"].map(String::from),
                ["0.0.0.0/0", "::/0"].map(String::from),
            ];
            let families = self.pick(&[0..2, 0..2, 0..1, 1..2]).clone();
            let ranges = &self.pick(&choices)[families];
            spec.source_ranges.extend_from_slice(ranges);
        }
    }

    fn endpoints(&mut self, draft: &mut Draft) {
        let mut backends: Vec<_> = self.side.backends.iter().collect();
        self.rng.shuffle(&mut backends);
        backends.truncate(*self.pick(&[0, 1, 1, 2, 2, 3, 3, 4, MOST_ENDPOINTS]));
        draft.spec.backends(backends);
        for endpoint in &mut draft.spec.endpoints {
            endpoint.slice = (*self.pick(&["main", "main", "more"])).into();
            endpoint.only_port =
                (self.one_in(8)).then(|| self.pick(&draft.spec.ports).name.clone());
            endpoint.node.take_if(|_| self.one_in(16));
        }
        self.conditions(draft);
        self.hints(draft);
    }

    fn conditions(&mut self, Draft { spec, .. }: &mut Draft) {
        const ANY: [Option<bool>; 3] = [None, Some(false), Some(true)];
        for endpoint in &mut spec.endpoints {
            (endpoint.ready, endpoint.serving, endpoint.terminating) = match self.rng.u8(..5) {
                0 => (*self.pick(&ANY), *self.pick(&ANY), *self.pick(&ANY)),
                1 => (Some(false), Some(true), Some(true)),
                _ => (Some(true), Some(true), Some(false)),
            };
        }
    }

    fn hints(&mut self, Draft { spec, .. }: &mut Draft) {
        let (by_zone, by_node) = (self.one_in(3), self.one_in(5));
        let nodes = self.cluster().nodes();
        for endpoint in &mut spec.endpoints {
            let zone = (by_zone && !self.one_in(10)).then(|| self.pick(nodes).zone().into());
            let node = (by_node && !self.one_in(10)).then(|| self.pick(nodes).name().into());
            endpoint.for_zones = zone.into_iter().collect();
            endpoint.for_nodes = node.into_iter().collect();
        }
    }

    /// The index of a client, and its target. Mostly that is a frontend. Otherwise it is
    /// anything that the Service had, or could have after an edit.
    pub fn probe(&mut self, Draft { spec, spare_ips }: &Draft) -> (usize, Target) {
        let index = self.rng.usize(..self.side.clients.len());
        let Client { node, .. } = self.side.clients[index];
        let other = self.rng.usize(..self.cluster().nodes().len());
        let nodes = [node, other].map(|index| match self.one_in(5) {
            true => self.cluster().node(index).at(uplink::addresses(index)),
            false => Host::clone(self.cluster().node(index)),
        });
        let is_arbitrary = self.one_in(8);

        let mut targets = Targets::default();
        for port in PORTS {
            if is_arbitrary {
                let ips = [spec.cluster_ips.both(), spare_ips.both()].concat();
                targets = targets + Targets::new([ips, spec.balancer_ips.clone()].concat(), port);
                targets = targets + Targets::new(nodes[1].ips().both(), spec.node_ports[&port]);
                continue;
            }
            targets = targets + spec.cluster_ip(port) + spec.external_ip(port);
            if spec.kind == Kind::LoadBalancer {
                targets = targets + spec.balancer(port) + spec.balancer(port);
            }
            if spec.kind == Kind::NodePort
                || spec.kind == Kind::LoadBalancer && spec.allocate_node_ports
            {
                targets =
                    targets + spec.node_port(&nodes[0], port) + spec.node_port(&nodes[1], port);
            }
        }
        (index, *self.pick(&targets))
    }
}

/// kube-proxy ignores the annotation.
pub fn keep_on_conntrack(spec: &mut Spec) {
    spec.annotation("ebpf-proxy/datapath", "conntrack");
}

/// What decides a Service's behaviour, for the report of a difference.
pub fn describe(spec: &Spec) -> String {
    let mut text = format!(
        "  {:?} {:?}, internal {:?}, external {:?}, proxying balancer {}, ranges {:?}, {:?}\n",
        spec.kind,
        spec.families,
        spec.internal_policy,
        spec.external_policy,
        spec.balancer_proxies,
        spec.source_ranges,
        spec.annotations
    );
    for endpoint in &spec.endpoints {
        let Endpoint {
            ips,
            port,
            node,
            only_port,
            for_zones,
            for_nodes,
            ..
        } = endpoint;
        let conditions = [endpoint.ready, endpoint.serving, endpoint.terminating];
        let _ = writeln!(
            text,
            "    {}:{port} on {node:?}, ready/serving/terminating {conditions:?}, \
             hints {for_zones:?} {for_nodes:?}, only {only_port:?}",
            ips.v4
        );
    }
    text
}
