//! The shapes of pod network, modelled on the common CNI plugins.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::addresses::{self, CLUSTER_CIDRS};
use crate::{Host, Ips, program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cni {
    /// A routed veth for each pod, with no address on the node's end, as Calico makes them.
    Routed,
    /// The bridge `cni0` on each node, with br_netfilter and hairpin mode, and routes between nodes.
    Bridge,
    /// The same bridge with neither. kube-proxy can't serve two pods on one such bridge.
    BridgeNoNetfilter,
    /// The bridge, with the device `vxlan0`, an MTU of 1450 and masquerade rules, as flannel has.
    Vxlan,
}

impl Cni {
    pub const ALL: [Self; 4] = [
        Self::Routed,
        Self::Bridge,
        Self::BridgeNoNetfilter,
        Self::Vxlan,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Routed => "routed",
            Self::Bridge => "bridge",
            Self::BridgeNoNetfilter => "bridge_no_netfilter",
            Self::Vxlan => "vxlan",
        }
    }

    /// The MTU of a pod's device.
    pub fn mtu(self) -> u16 {
        if self == Self::Vxlan { 1450 } else { 1500 }
    }

    fn bridge_netfilter(self) -> bool {
        matches!(self, Self::Bridge | Self::Vxlan)
    }

    /// Gives the node `index` its own devices, and routes to the pods of the other `nodes`.
    pub(crate) fn set_up_node(self, node: &Host, index: u8, nodes: u8) -> Result<()> {
        set_bridge_netfilter(node, self.bridge_netfilter())?;
        let peers = (0..nodes).filter(|peer| *peer != index);
        if self == Self::Routed {
            // Or packets for a deleted pod would leave by the default route.
            let [v4, v6] = addresses::pod_cidrs(index);
            node.ip(&format!(
                "route add blackhole {v4}\nroute add blackhole {v6}"
            ))?;
        } else {
            let (Ips { v4, v6 }, mtu) = (addresses::pod(index, 1), self.mtu());
            node.ip(&format!(
                "link add cni0 address 02:00:00:00:01:{index:02x} mtu {mtu} up type bridge mcast_snooping 0
                 address add {v4}/16 dev cni0
                 address add {v6}/64 dev cni0 nodad"
            ))?;
        }
        if self == Self::Vxlan {
            return set_up_vxlan(node, index, peers);
        }
        let routes = peers.map(routes_to_pods);
        node.ip(&routes.collect::<String>()).map(drop)
    }

    /// Connects `pod` to the node `index`, where its end of the veth is called `device`.
    pub(crate) fn add_pod(self, node: &Host, index: u8, pod: &Host, device: &str) -> Result<()> {
        let (Ips { v4, v6 }, mtu) = (pod.ips(), self.mtu());
        let veth = format!(
            "type veth peer name eth0 mtu {mtu} netns {}",
            pod.netns_path()
        );
        if self == Self::Routed {
            const MAC: &str = "ee:ee:ee:ee:ee:ee";
            node.ip(&format!(
                "link add {device} address {MAC} mtu {mtu} up {veth}
                 route add {v4} dev {device}
                 route add {v6} dev {device}"
            ))?;
            pod.ip(&format!(
                "link set lo up
                 link set eth0 up
                 address add {v4}/32 dev eth0
                 address add {v6}/128 dev eth0 nodad
                 neighbour add 169.254.1.1 lladdr {MAC} dev eth0
                 neighbour add fe80::ecee:eeff:feee:eeee lladdr {MAC} dev eth0
                 route add 169.254.1.1 dev eth0
                 route add default via 169.254.1.1
                 route add ::/0 via fe80::ecee:eeff:feee:eeee dev eth0"
            ))?;
        } else {
            let hairpin = if self.bridge_netfilter() { "on" } else { "off" };
            // A bridge port has no use for a link-local address, and removing one would make the
            // kernel go through all of conntrack.
            node.ip(&format!(
                "link add {device} mtu {mtu} master cni0 {veth}
                 link set {device} addrgenmode none
                 link set {device} up
                 link set {device} type bridge_slave hairpin {hairpin}"
            ))?;
            pod.ip(&on_link(pod.ips(), addresses::pod(index, 1)))?;
        }
        Ok(())
    }
}

/// The commands that route a node's pod addresses to that node.
pub(crate) fn routes_to_pods(node: u8) -> String {
    let ([cidr4, cidr6], Ips { v4, v6 }) = (addresses::pod_cidrs(node), addresses::node(node));
    format!("route add {cidr4} via {v4}\nroute add {cidr6} via {v6}\n")
}

/// The commands that bring up `eth0` on a shared /16 and /64, behind `gateway`.
pub(crate) fn on_link(Ips { v4, v6 }: Ips, gateway: Ips) -> String {
    format!(
        "link set lo up
         link set eth0 up
         address add {v4}/16 dev eth0
         address add {v6}/64 dev eth0 nodad
         route add default via {}
         route add ::/0 via {}",
        gateway.v4, gateway.v6
    )
}

pub(crate) fn set_bridge_netfilter(host: &Host, on: bool) -> Result<()> {
    if !Path::new("/proc/sys/net/bridge").exists() {
        // Loading it would change how the machine's own bridges behave.
        ensure!(!on, "this CNI shape needs `modprobe br_netfilter`");
        return Ok(());
    }
    let value = if on { "1" } else { "0" };
    host.sysctl(&[
        ("bridge/bridge-nf-call-iptables", value),
        ("bridge/bridge-nf-call-ip6tables", value),
    ])
}

fn set_up_vxlan(node: &Host, index: u8, peers: impl Iterator<Item = u8>) -> Result<()> {
    let mac = |node: u8| format!("02:00:00:00:02:{node:02x}");
    let Ips { v4, v6 } = addresses::pod(index, 0);
    node.ip(&format!(
        "link add vxlan0 address {} mtu 1450 up type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
         address add {v4}/32 dev vxlan0
         address add {}/128 dev vxlan0 nodad",
        mac(index),
        node.ips().v4,
        tunnel_v6(v6),
    ))?;
    for peer in peers {
        let ([cidr4, cidr6], Ips { v4, v6 }) =
            (addresses::pod_cidrs(peer), addresses::pod(peer, 0));
        let (mac, v6) = (mac(peer), tunnel_v6(v6));
        node.ip(&format!(
            "neighbour add {v4} lladdr {mac} dev vxlan0
             neighbour add {v6} lladdr {mac} dev vxlan0
             route add {cidr4} via {v4} dev vxlan0 onlink
             route add {cidr6} via {v6} dev vxlan0 onlink"
        ))?;
        let underlay = addresses::node(peer).v4.to_string();
        node.run(program("bridge")?.args(["fdb", "add", &mac, "dev", "vxlan0", "dst", &underlay]))?;
    }
    node.nft(&masquerade_rules(index)).map(drop)
}

/// A router keeps the first address of an IPv6 subnet for anycast, so the tunnel takes the last.
fn tunnel_v6(network: std::net::Ipv6Addr) -> std::net::Ipv6Addr {
    (network.to_bits() | 0xffff).into()
}

/// Masquerades what leaves the pod network, and what enters it on the way to another node.
pub(crate) fn masquerade_rules(index: u8) -> String {
    let families = ["ip", "ip6"].into_iter().zip(CLUSTER_CIDRS);
    let rules = families
        .zip(addresses::pod_cidrs(index))
        .map(|((ip, all), own)| {
            let multicast = if ip == "ip" {
                "224.0.0.0/4"
            } else {
                "ff00::/8"
            };
            format!(
                "table {ip} cni {{
                chain postrouting {{
                    type nat hook postrouting priority srcnat + 1
                    {ip} saddr {all} {ip} daddr {all} return
                    {ip} saddr {all} {ip} daddr != {multicast} masquerade fully-random
                    {ip} daddr {own} return
                    {ip} daddr {all} masquerade fully-random
                }}
            }}\n"
            )
        });
    rules.collect()
}
