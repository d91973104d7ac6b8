//! Nodes and pods whose routes lead to tunnels, VLANs and dummy devices.

use anyhow::{Result, ensure};
use lab::addresses::GATEWAY;
use lab::{Host, Ips};

use crate::testbed::{Testbed, packets_sent, run, tunnel_addresses};

/// Far more than a device sends by itself, and fewer than a round of probes.
const MANY_PACKETS: u64 = 100;

/// Calico's default. The device has no remote address, so a packet needs its route's next hop.
pub fn ipip_as_calico_sets_it_up(t: &Testbed) -> Result<()> {
    // From now on every namespace has a `tunl0`, pods' too, as on a real Calico node.
    run(t.a(), "modprobe ipip")?;
    for (node, peer) in t.pairs() {
        let ([address, _], [pods, _]) = (tunnel_addresses(node), peer.pod_cidrs());
        node.ip(&format!(
            "link set tunl0 mtu 1480 up
             address add {address} dev tunl0
             route replace {pods} via {} dev tunl0 onlink",
            peer.ips().v4
        ))?;
    }
    t.every_client_is_served()?;
    ensure!(packets_sent(t.a(), "tunl0")? > MANY_PACKETS);

    t.restore_pod_routes()?;
    for node in t.cluster.nodes() {
        node.ip("address flush dev tunl0\nlink set tunl0 down")?;
    }
    Ok(())
}

/// Pods' traffic between the nodes is tagged, and so is the outside client's.
pub fn nodes_on_a_vlan(t: &Testbed) -> Result<()> {
    let on_vlan = |number: u8| Ips {
        v4: [172, 30, 0, number].into(),
        v6: [0xfd00, 0x30, 0, 0, 0, 0, 0, number.into()].into(),
    };
    let hosts: [&Host; 3] = [t.a(), t.b(), &t.outsider];
    for (host, number) in hosts.into_iter().zip(1..) {
        let Ips { v4, v6 } = on_vlan(number);
        host.ip(&format!(
            "link add link eth0 name vlan30 up type vlan id 30
             address add {v4}/24 dev vlan30
             address add {v6}/64 dev vlan30 nodad"
        ))?;
    }
    for ((node, peer), number) in t.pairs().into_iter().zip([2, 1]) {
        for (pods, via) in peer.pod_cidrs().iter().zip(on_vlan(number).both()) {
            node.ip(&format!("route replace {pods} via {via} dev vlan30"))?;
        }
    }
    t.outsider
        .route(t.a().ips().both(), &t.a().at(on_vlan(1)))?;

    t.every_client_is_served()?;
    for host in hosts {
        ensure!(packets_sent(host, "vlan30")? > MANY_PACKETS, "{host}");
    }

    t.restore_pod_routes()?;
    (hosts.iter()).try_for_each(|host| host.ip("link delete vlan30").map(drop))
}

/// The tc programs on the pod's veth see tagged frames, which belong to another device.
pub fn a_pod_on_a_vlan_of_its_veth(t: &Testbed) -> Result<()> {
    let pod = t.a().pod("tagged")?;
    t.await_tc_path(&pod)?;
    let (Ips { v4, v6 }, veth) = (pod.ips(), t.a().veth_of(&pod));
    t.a().ip(&format!(
        "link add link {veth} name vlan7 up type vlan id 7
         address add 169.254.7.1/32 dev vlan7 scope link
         address add fe80::7/64 dev vlan7 nodad
         route replace {v4} dev vlan7
         route replace {v6} dev vlan7"
    ))?;
    pod.ip(&format!(
        "link add link eth0 name vlan7 up type vlan id 7
         address add {v4}/32 dev vlan7
         address add {v6}/128 dev vlan7 nodad
         route replace default via 169.254.7.1 dev vlan7 onlink
         route replace ::/0 via fe80::7 dev vlan7"
    ))?;

    pod.reaches(t.web.cluster_ip(80), t.backends())?
        .seen_as(&pod)?;
    pod.reaches(t.web.node_port(t.a(), 80), t.backends())?;
    ensure!(packets_sent(&pod, "vlan7")? > MANY_PACKETS);
    t.a().ip("link delete vlan7").map(drop)
}

/// What k3s advises for a machine with no gateway.
pub fn a_default_route_to_a_dummy_device(t: &Testbed) -> Result<()> {
    t.a().ip("link add nowhere up type dummy
         address add 203.0.113.254/31 dev nowhere
         address add 2001:db8:ffff::2/64 dev nowhere nodad
         route replace default via 203.0.113.255 dev nowhere
         route replace ::/0 via 2001:db8:ffff::1 dev nowhere")?;
    t.every_client_is_served()?;

    let Ips { v4, v6 } = GATEWAY;
    let restore = format!(
        "route replace default via {v4} dev eth0
         route replace ::/0 via {v6} dev eth0
         link delete nowhere"
    );
    t.a().ip(&restore).map(drop)
}
