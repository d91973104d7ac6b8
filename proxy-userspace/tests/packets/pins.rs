//! What an operator sees of the maps.

use std::process::Command;

use aya_obj::generated::bpf_map_type::{
    BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_HASH, BPF_MAP_TYPE_LRU_HASH,
};
use proxy_userspace::datapath::sys::Access;
use proxy_userspace::plan::Scheduler;
use serde_json::{Value, json};

use crate::rig::*;

/// A ring buffer has no types, and socket storage no keys to list.
const UNLISTED: [&str; 4] = ["trace", "failures", "fast_offers", "peers"];
/// Arrays of plain numbers.
const PLAIN: [&str; 5] = [
    "layout",
    "prefilter",
    "conntrack_flows",
    "opening_states",
    "outcomes",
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
        let maps = node.maps();
        let hashed = [BPF_MAP_TYPE_HASH as u32, BPF_MAP_TYPE_LRU_HASH as u32];
        let tables = maps.named().filter(|(_, map)| hashed.contains(&map.kind));
        for (name, table) in tables {
            let mut is_empty = true;
            table.scan(|_, _| is_empty = false).unwrap();
            if is_empty {
                let (key, value) = (vec![0; table.key_size], vec![0; table.value_size]);
                table.put_as(Access::Plain, &key, &value).expect(name);
            }
        }
        pins.restore(maps).unwrap();

        for (name, map) in maps.named().filter(|(name, _)| !UNLISTED.contains(name)) {
            // Listing a large array takes bpftool seconds.
            let is_large = map.kind == BPF_MAP_TYPE_ARRAY as u32 && map.capacity > 100;
            let (verb, key) = if is_large {
                ("lookup", "key 0 0 0 0")
            } else {
                ("dump", "")
            };
            let output = Command::new("bpftool")
                .args(["-j", "map", verb, "pinned"])
                .arg(pins.path().join(name))
                .args(key.split_whitespace())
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
