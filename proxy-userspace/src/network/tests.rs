use super::*;

/// Links as `(name, kind, controller)`, numbered from 1, and addresses by link number.
fn network(links: &[(&str, &str, Option<u32>)], addresses: &[(u32, &str)]) -> Network {
    let link = |(index, &(name, kind, controller)): (u32, &(&str, &str, _))| Link {
        is_external: false,
        qdisc: "noqueue".into(),
        index,
        name: name.into(),
        kind: kind.into(),
        mac: Some([index as u8; 6]),
        controller,
        peer_netns: (kind == "veth").then_some(0),
    };
    let address = |&(device, ip): &(u32, &str)| Address {
        device,
        ip: ip.parse().unwrap(),
        has_subnet: true,
        is_source: device != proxy_common::node::LOOPBACK_INDEX,
    };
    Network {
        links: (1..).zip(links).map(link).collect(),
        addresses: addresses.iter().map(address).collect(),
    }
}

fn node() -> Network {
    let links = [
        ("lo", "", None),
        (IPVS_DEVICE, "dummy", None),
        ("eth0", "", Some(4)),
        ("bond0", "bond", None),
        ("cni0", "bridge", None),
        ("veth1", "veth", Some(5)),
        ("cali1", "veth", None),
        ("macvlan0", "macvlan", None),
        ("uplink", "veth", None),
        ("bonded", "veth", Some(4)),
    ];
    network(
        &links,
        &[
            (1, "127.0.0.1"),
            (2, "10.96.0.1"),
            (4, "192.0.2.1"),
            (4, "192.0.2.9"),
            (5, "10.244.0.1"),
            (9, "198.51.100.1"),
        ],
    )
}

#[test]
fn only_devices_that_lead_to_a_pod_take_the_tc_path() {
    let network = node();
    let names: Vec<_> = network.pod_devices().map(|link| &*link.name).collect();
    assert_eq!(names, ["veth1", "cali1"]);
}

#[test]
fn pods_are_detected_by_the_device_that_routing_sees() {
    let network = node();
    let leading = |detect| -> Vec<_> {
        network
            .pod_devices()
            .filter(|link| network.device(link, &detect).leads_to_pods != 0)
            .map(|link| link.index)
            .collect()
    };
    assert_eq!(leading(DetectLocal::BridgeInterface("cni0".into())), [6]);
    assert_eq!(
        leading(DetectLocal::InterfaceNamePrefix("cali".into())),
        [7]
    );
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn the_kernels_devices_and_addresses_are_read() {
    crate::testing::private_network();
    for command in [
        "link add br0 address 02:00:00:00:00:01 type bridge",
        "link add near type veth peer name far",
        "link set near master br0",
        "tuntap add tun0 mode tun",
        "tuntap add tap0 mode tap",
        "address add 192.0.2.1/24 dev br0",
        "address add 192.0.2.2/24 dev br0",
    ] {
        assert!(
            std::process::Command::new("ip")
                .args(command.split(' '))
                .status()
                .unwrap()
                .success(),
            "{command}"
        );
    }
    let network = Network::read(&mut netlink::Netlink::open().unwrap()).unwrap();
    let pod_devices: Vec<_> = network.pod_devices().map(|link| &*link.name).collect();
    assert_eq!(pod_devices, ["tap0"]);
    let near = network.links.iter().find(|link| link.name == "near");
    let port = network.device(near.unwrap(), &DetectLocal::ClusterCidr);
    assert_eq!(network.link(port.bridge).unwrap().name, "br0");
    assert_eq!(port.bridge_mac, [2, 0, 0, 0, 0, 1]);
    let sources = network.addresses.iter().filter(|address| address.is_source);
    let sources: Vec<_> = sources.map(|address| address.ip.to_string()).collect();
    assert_eq!(sources, ["192.0.2.1"]);
}
