//! A second network between the nodes, on `eth1`. Its routes are in tables that nothing consults
//! until a node's surroundings add a rule.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use lab::{Cluster, Ips};

pub const CIDRS: [&str; 2] = ["172.20.0.0/24", "fd00:20::/64"];
/// Routes the other nodes' pods.
pub const PODS_TABLE: u8 = 100;
/// Routes all but the node's own pods. Its default gateway forwards nothing.
pub const EVERYTHING_TABLE: u8 = 101;

const GATEWAY: Ips = numbered(1);

const fn numbered(number: u8) -> Ips {
    Ips {
        v4: Ipv4Addr::new(172, 20, 0, number),
        v6: Ipv6Addr::new(0xfd00, 0x20, 0, 0, 0, 0, 0, number as u16),
    }
}

pub const fn addresses(node: usize) -> Ips {
    numbered(10 + node as u8)
}

pub fn connect(cluster: &Cluster) -> Result<()> {
    let assign = |Ips { v4, v6 }, device| {
        format!("address add {v4}/24 dev {device}\naddress add {v6}/64 dev {device} nodad\n")
    };
    let fabric = cluster.fabric();
    fabric.ip("link add switch1 up type bridge mcast_snooping 0")?;
    fabric.ip(&assign(GATEWAY, "switch1"))?;
    for (index, node) in cluster.nodes().iter().enumerate() {
        fabric.ip(&format!(
            "link add second-{index} master switch1 up type veth peer name eth1 netns {}",
            node.netns_path()
        ))?;
        // A request and its reply may take different uplinks.
        node.sysctl(&[("ipv4/conf/all/rp_filter", "2")])?;
        let mut commands = format!("link set eth1 up\n{}", assign(addresses(index), "eth1"));
        let mut route =
            |route: String, table| commands += &format!("route add {route} table {table}\n");
        for (at, everywhere) in ["0.0.0.0/0", "::/0"].into_iter().enumerate() {
            route(
                format!("{everywhere} via {}", GATEWAY.both()[at]),
                EVERYTHING_TABLE,
            );
            route(format!("throw {}", node.pod_cidrs()[at]), EVERYTHING_TABLE);
            route(format!("throw {}", CIDRS[at]), EVERYTHING_TABLE);
            let peers = cluster.nodes().iter().enumerate();
            for (number, peer) in peers.filter(|(number, _)| *number != index) {
                let (pods, via) = (&peer.pod_cidrs()[at], addresses(number).both()[at]);
                route(format!("{pods} via {via}"), PODS_TABLE);
                route(format!("{pods} via {via}"), EVERYTHING_TABLE);
                route(
                    format!("{} via {via}", peer.ips().both()[at]),
                    EVERYTHING_TABLE,
                );
            }
        }
        node.ip(&commands)?;
    }
    Ok(())
}
