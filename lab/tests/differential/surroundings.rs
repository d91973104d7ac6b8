//! What other software has done to a node: firewall rules, marks, policy routes and local routes.
//!
//! A seed draws them for each node, and both twins get the same.

use std::fmt;

use anyhow::Result;
use lab::addresses::CLUSTER_CIDRS;
use lab::{BACKEND_PORT, Family, Ips, Node, program};

use crate::random::{Dice, Draft};
use crate::uplink::{self, EVERYTHING_TABLE, PODS_TABLE};

/// Each node gets each feature with a chance of one in this many.
const RARITY: u8 = 4;
/// kube-proxy's default, which hostPort plugins set too.
const MASQUERADE_MARK: u32 = 0x4000;
const MAIN_TABLE_MARK: u32 = 0x80;
const SECOND_UPLINK_MARK: u32 = 0x1;
const TCP_OR_UDP: &str = "meta l4proto { tcp, udp }";

#[derive(Default)]
pub struct Surroundings {
    /// The names of the features drawn.
    pub features: Vec<&'static str>,
    chains: Vec<String>,
    /// Arguments of `ip`, each with the word `add`.
    additions: Vec<String>,
}

/// Adds one feature after another to a node's surroundings.
struct Builder<'a, 'd> {
    dice: &'a mut Dice<'d>,
    node: usize,
    drafts: &'a [Draft],
    made: Surroundings,
}

impl Surroundings {
    /// The first of `drafts` must have the annotation `ebpf-proxy/datapath: conntrack`.
    pub fn draw(dice: &mut Dice, node: usize, drafts: &[Draft]) -> Self {
        let mut builder = Builder {
            dice,
            node,
            drafts,
            made: Self::default(),
        };
        for (name, add) in Builder::FEATURES {
            if builder.dice.one_in(RARITY) {
                add(&mut builder);
                builder.made.features.push(name);
            }
        }
        builder.made
    }

    pub fn apply(&self, node: &Node) -> Result<()> {
        let chains = self.chains.concat();
        node.nft(&format!("table inet surroundings {{\n{chains}}}"))?;
        (self.additions.iter()).try_for_each(|addition| ip(node, addition))
    }

    pub fn remove(&self, node: &Node) -> Result<()> {
        node.nft("delete table inet surroundings")?;
        // A tunnel reuses its outer flows, whose entries would keep this story's marks.
        node.run(program("conntrack")?.arg("--flush"))?;
        (self.additions.iter())
            .try_for_each(|addition| ip(node, &addition.replace(" add ", " del ")))
    }
}

impl fmt::Display for Surroundings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.features)?;
        (self.additions.iter()).try_for_each(|addition| writeln!(f, "ip {addition}"))?;
        f.write_str(&self.chains.concat())
    }
}

fn ip(node: &Node, arguments: &str) -> Result<()> {
    node.run(program("ip")?.args(arguments.split(' ')))
        .map(drop)
}

/// A rule for each family, from nftables' name for it and its index in a pair of addresses.
fn per_family(rule: impl Fn(&str, usize) -> String) -> String {
    format!("{}; {}", rule("ip", 0), rule("ip6", 1))
}

/// A name, and what adds it to the builder `B`.
type Feature<B> = (&'static str, fn(&mut B));

impl<'d> Builder<'_, 'd> {
    const FEATURES: [Feature<Self>; 13] = [
        ("closed ports", Self::closed_ports),
        ("only DNAT forwarded", Self::only_dnat_forwarded),
        ("network policy", Self::network_policy),
        ("output filter", Self::output_filter),
        ("rule on a ClusterIP", Self::rule_on_a_cluster_ip),
        ("foreign marks", Self::foreign_marks),
        ("foreign masquerade mark", Self::foreign_masquerade_mark),
        ("pods by second uplink", Self::pods_by_second_uplink),
        ("routing by mark", Self::routing_by_mark),
        ("routing by source", Self::routing_by_source),
        ("local balancer routes", Self::local_balancer_routes),
        ("bound addresses", Self::bound_addresses),
        ("Service range on link", Self::service_range_on_link),
    ];

    fn chain(&mut self, kind: &str, hook: &str, priority: i32, rules: &str) {
        let number = self.made.chains.len();
        self.made.chains.push(format!(
            "chain c{number} {{ type {kind} hook {hook} priority {priority}; {rules}; }}\n"
        ));
    }

    /// `arguments` gets the index of the family in a pair of addresses.
    fn add(&mut self, arguments: impl Fn(usize) -> String) {
        let both = [
            format!("-4 {}", arguments(0)),
            format!("-6 {}", arguments(1)),
        ];
        self.made.additions.extend(both);
    }

    fn own_node(&self) -> &'d Node {
        self.dice.side.cluster.node(self.node)
    }

    fn any_backend(&mut self) -> Ips {
        let side = self.dice.side;
        self.dice.pick(&side.backends).ips()
    }

    /// Before any NAT, as Talos does at priority -140, outsiders lose half of the node ports.
    fn closed_ports(&mut self) {
        let (priority, parity) = (
            *self.dice.pick(&[-300, -150, -140]),
            self.dice.pick(&[0, 1]),
        );
        let outsiders = ["192.168.1.0/24", "fd00:192::100/120"];
        let rules = per_family(|ip, at| {
            format!(
                "{ip} saddr {} {TCP_OR_UDP} th dport & 1 == {parity} drop",
                outsiders[at]
            )
        });
        self.chain("filter", "prerouting", priority, &rules);
    }

    /// As firewalld forwards.
    fn only_dnat_forwarded(&mut self) {
        let nodes = ["192.168.0.0/24", "fd00:192::/120"];
        let trusted = per_family(|ip, at| {
            let (pods, nodes, second) = (CLUSTER_CIDRS[at], nodes[at], uplink::CIDRS[at]);
            format!("{ip} saddr {{ {pods}, {nodes}, {second} }} accept")
        });
        let rules = format!(
            "ct state established,related accept; ct status dnat accept; {trusted}; \
             {TCP_OR_UDP} reject"
        );
        self.chain("filter", "forward", 10, &rules);
    }

    /// One node's pods may not open connections to one backend through this node.
    fn network_policy(&mut self) {
        let side = self.dice.side;
        let from = self.dice.pick(side.cluster.nodes()).pod_cidrs();
        let (to, verdict) = (
            self.any_backend().both(),
            self.dice.pick(&["drop", "reject"]),
        );
        let rules = per_family(|ip, at| {
            let (from, to) = (&from[at], to[at]);
            format!("{ip} saddr {from} {ip} daddr {to} {TCP_OR_UDP} ct state new {verdict}")
        });
        self.chain("filter", "forward", 0, &rules);
    }

    /// The node itself may not open connections to one backend.
    fn output_filter(&mut self) {
        let to = self.any_backend().both();
        let rules = per_family(|ip, at| {
            format!(
                "{ip} daddr {} {TCP_OR_UDP} th dport {BACKEND_PORT} drop",
                to[at]
            )
        });
        self.chain("filter", "output", 0, &rules);
    }

    /// An operator closes the annotated Service's ClusterIP, or diverts it.
    fn rule_on_a_cluster_ip(&mut self) {
        let spec = &self.drafts[0].spec;
        let from = spec.cluster_ips.both();
        let (to, diverts) = (self.any_backend(), self.dice.one_in(2));
        let rules = per_family(|ip, at| {
            if !spec.families.contains(&Family::BOTH[at]) {
                return String::new();
            }
            let to = std::net::SocketAddr::new(to.of(Family::BOTH[at]), BACKEND_PORT);
            let action = if diverts {
                format!("dnat {ip} to {to}")
            } else {
                "drop".into()
            };
            format!("{ip} daddr {} {TCP_OR_UDP} {action}", from[at])
        });
        for hook in ["prerouting", "output"] {
            self.chain(if diverts { "nat" } else { "filter" }, hook, -110, &rules);
        }
    }

    /// As Calico does, it sets bits before the NAT and reads them after. A packet whose bits have
    /// changed is dropped.
    fn foreign_marks(&mut self) {
        let mask = !(MASQUERADE_MARK | MAIN_TABLE_MARK | SECOND_UPLINK_MARK);
        let bits = self.dice.rng.u32(..) & mask;
        let set = format!("meta mark set meta mark | {bits}; ct mark set ct mark | {bits}");
        let check = format!(
            "{TCP_OR_UDP} meta mark & {mask} != {bits} drop; \
             {TCP_OR_UDP} ct mark & {mask} != {bits} drop"
        );
        self.chain("filter", "prerouting", -150, &set);
        self.chain("filter", "output", -150, &set);
        self.chain("filter", "input", 200, &check);
        self.chain("filter", "postrouting", 200, &check);
    }

    /// Another program asks the proxy to masquerade what one client sends.
    fn foreign_masquerade_mark(&mut self) {
        let clients = self.dice.side.clients.iter();
        let nearby: Vec<_> = clients.filter(|client| client.node == self.node).collect();
        let from = self.dice.pick(&nearby).host.ips().both();
        let rules = per_family(|ip, at| {
            format!(
                "{ip} saddr {} {TCP_OR_UDP} ct state new meta mark set meta mark | {MASQUERADE_MARK}",
                from[at]
            )
        });
        self.chain("filter", "prerouting", -150, &rules);
    }

    fn pods_by_second_uplink(&mut self) {
        self.add(|_| format!("rule add priority 300 lookup {PODS_TABLE}"));
    }

    /// The mark is set before the NAT, and the route must be chosen after it.
    fn routing_by_mark(&mut self) {
        let mark = SECOND_UPLINK_MARK;
        let set = format!("{TCP_OR_UDP} meta mark set meta mark | {mark}");
        self.chain("filter", "prerouting", -150, &set);
        self.chain("route", "output", -150, &set);
        self.add(|_| format!("rule add priority 200 fwmark {mark}/{mark} lookup {PODS_TABLE}"));
    }

    /// As under the AWS VPC CNI, pods send by the second uplink, and a connection mark brings
    /// replies back to the first. An outsider hears only what leaves by the first.
    fn routing_by_source(&mut self) {
        let (mark, pods) = (MAIN_TABLE_MARK, self.own_node().pod_cidrs());
        let rules = format!(
            "iifname eth0 ct state new ct mark set ct mark | {mark}; \
             ct direction reply ct mark & {mark} != 0 meta mark set meta mark | {mark}"
        );
        self.chain("filter", "prerouting", -150, &rules);
        self.add(|_| format!("rule add priority 400 fwmark {mark}/{mark} lookup main"));
        self.add(|at| {
            format!(
                "rule add priority 500 from {} lookup {EVERYTHING_TABLE}",
                pods[at]
            )
        });
    }

    /// As Google's guest agent adds.
    fn local_balancer_routes(&mut self) {
        for draft in self.drafts.iter().step_by(2) {
            let ips = &draft.spec.balancer_ips;
            self.add(|at| format!("route add local {} dev eth0 table local", ips[at]));
        }
    }

    /// A ClusterIP as NodeLocal DNSCache binds one, and a balancer's address as kube-vip does.
    fn bound_addresses(&mut self) {
        for draft in self.drafts.iter().skip(1).step_by(4) {
            let (cluster_ips, outside) = (draft.spec.cluster_ips.both(), &draft.spec.balancer_ips);
            self.add(|at| format!("address add {} dev lo", cluster_ips[at]));
            self.add(|at| format!("address add {} dev lo", outside[at]));
        }
    }

    /// Nobody answers ARP for these addresses.
    fn service_range_on_link(&mut self) {
        self.add(|at| format!("route add {} dev eth0", lab::addresses::SERVICE_CIDRS[at]));
    }
}
