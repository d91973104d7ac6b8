//! What an operator sees of the maps.

use std::process::Command;

use proxy_common::service::NodeId;
use proxy_userspace::plan::Scheduler;
use serde_json::{Value, json};

use crate::rig::*;

/// A ring buffer has no types, and socket storage no keys to list.
const UNLISTED: [&str; 2] = ["trace", "peers"];
/// Arrays of plain numbers.
const PLAIN: [&str; 4] = ["layout", "prefilter", "conntrack_flows", "outcomes"];
/// Listing one of these arrays takes bpftool seconds.
const LARGE: [&str; 5] = [
    "prefilter",
    "conntrack_flows",
    "flow_table",
    "peer_slots",
    "handshakes",
];

#[test]
fn bpftool_shows_named_fields_and_ordinary_ports() {
    with_node(|node| {
        let (net, pins) = (Net::V4, private_pins());
        node.serve(&Service {
            scheduler: Scheduler::LeastConnection,
            affinity_seconds: Some(60),
            source_ranges: Some(vec!["10.1.0.0/24".parse().unwrap()]),
            ..Service::of(net, 1)
        });
        Connection::open(node, Kind::Tcp, net.pod(40_000), net.cluster_ip());
        let (maps, stranger) = (node.maps(), NodeId { id: 77 });
        maps.ejected.put(&stranger, &1).unwrap();
        maps.node_addrs
            .put(&net.node(0).ip().into(), &Default::default())
            .unwrap();
        pins.restore(maps).unwrap();

        for (name, _) in maps.named().filter(|(name, _)| !UNLISTED.contains(name)) {
            let is_large = LARGE.contains(&name);
            let mut bpftool = Command::new("bpftool");
            bpftool
                .args([
                    "-j",
                    "map",
                    if is_large { "lookup" } else { "dump" },
                    "pinned",
                ])
                .arg(pins.path().join(name));
            let output = bpftool
                .args(
                    is_large
                        .then_some(["key", "0", "0", "0", "0"])
                        .into_iter()
                        .flatten(),
                )
                .output()
                .expect("this test needs bpftool");
            let shown: Value = serde_json::from_slice(&output.stdout).unwrap();
            let entry = &(if is_large { &shown } else { &shown[0] })["formatted"];
            let has_fields = entry["key"].is_object() || entry["value"].is_object();
            assert!(
                entry.is_object() && has_fields != PLAIN.contains(&name),
                "{name}: {shown}"
            );
            match name {
                "services" => assert!(
                    [json!(80), json!(30_080)].contains(&entry["key"]["port"]),
                    "{entry}"
                ),
                "backends" => assert_eq!(entry["value"]["port"], 8080),
                _ => {}
            }
        }
    });
}
