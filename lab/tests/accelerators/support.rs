//! Counting packets, and telling whether the fast path is on.

use anyhow::Result;
use lab::{Config, Host, Node};

pub const FAST_PATH: &str = "--fast-path=true";

pub fn has_fast_path(config: &Config) -> bool {
    config.launch.flags.iter().any(|flag| flag == FAST_PATH)
}

/// Counts the packets to and from one host that a node's netfilter forwards.
pub struct Meter<'a> {
    node: &'a Node,
    table: String,
}

impl<'a> Meter<'a> {
    pub fn new(node: &'a Node, host: &Host) -> Result<Self> {
        let (v4, v6) = (host.ips().v4, host.ips().v6);
        let table = format!("inet meter{}", v4.to_bits());
        node.nft(&format!(
            "table {table} {{
                counter seen {{}}
                chain forward {{
                    type filter hook forward priority -1
                    ip saddr {v4} counter name seen
                    ip daddr {v4} counter name seen
                    ip6 saddr {v6} counter name seen
                    ip6 daddr {v6} counter name seen
                }}
            }}"
        ))?;
        Ok(Self { node, table })
    }

    pub fn read(&self) -> Result<usize> {
        self.node.packets_in(&format!("{} seen", self.table))
    }
}
