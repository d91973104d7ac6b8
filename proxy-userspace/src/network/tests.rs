use super::*;

/// Links as `(name, kind, controller)`, numbered from 1, and addresses by link number.
fn network(links: &[(&str, &str, Option<u32>)], addresses: &[(u32, &str)]) -> Network {
    let link = |(index, &(name, kind, controller)): (u32, &(&str, &str, _))| Link {
        index,
        name: name.into(),
        kind: kind.into(),
        framing: Some(Framing::Ethernet),
        controller,
        peer_netns: None,
    };
    let address = |&(device, ip): &(u32, &str)| Address {
        device,
        ip: ip.parse().unwrap(),
        has_subnet: true,
        is_source: device != LOOPBACK_INDEX,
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
    ];
    network(
        &links,
        &[
            (1, "127.0.0.1"),
            (2, "10.96.0.1"),
            (4, "192.0.2.1"),
            (4, "192.0.2.9"),
            (5, "10.244.0.1"),
        ],
    )
}

#[test]
fn one_layer_of_stacked_devices_is_hooked() {
    let network = node();
    let names: Vec<_> = network.hooked().map(|(link, _)| &*link.name).collect();
    assert_eq!(names, ["lo", "bond0", "veth1", "cali1", "macvlan0"]);
    let mut ingress_only = network
        .hooked()
        .filter(|(link, _)| !link.is_hooked_on_egress());
    assert_eq!(
        ingress_only.next().map(|(link, _)| &*link.name),
        Some("macvlan0")
    );
}

#[test]
fn a_device_masquerades_to_its_own_address_its_bridges_or_the_nodes() {
    let network = node();
    for (index, expected) in [
        (4, "192.0.2.1"),
        (6, "10.244.0.1"),
        (7, "192.0.2.1"),
        (1, "192.0.2.1"),
    ] {
        let device = network.device(network.link(index).unwrap(), &DetectLocal::ClusterCidr);
        assert_eq!(IpAddr::from(device.source_v4).to_string(), expected);
        assert!(device.source_v6.is_unspecified());
    }
}

#[test]
fn pods_are_detected_by_the_device_that_routing_sees() {
    let network = node();
    let leading = |detect| -> Vec<_> {
        network
            .hooked()
            .filter(|(link, _)| network.device(link, &detect).leads_to_pods != 0)
            .map(|(link, _)| link.index)
            .collect()
    };
    assert_eq!(leading(DetectLocal::BridgeInterface("cni0".into())), [6]);
    assert_eq!(
        leading(DetectLocal::InterfaceNamePrefix("cali".into())),
        [7]
    );
}

#[test]
fn the_kernels_devices_and_addresses_are_read() {
    crate::testing::private_network();
    for command in [
        "link add br0 type bridge",
        "link add near type veth peer name far",
        "link set near master br0",
        "tuntap add tun0 mode tun",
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
    let hooked = |name: &str| network.hooked().find(|(link, _)| link.name == name);
    assert_eq!(hooked("br0"), None);
    assert_eq!(hooked("tun0").unwrap().1, Framing::Bare);
    let port = network.device(hooked("near").unwrap().0, &DetectLocal::ClusterCidr);
    assert_eq!(network.link(port.bridge).unwrap().name, "br0");
    assert_eq!(IpAddr::from(port.source_v4).to_string(), "192.0.2.1");
}
