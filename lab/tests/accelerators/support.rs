//! Counting packets, and a Service with direct server return.

use anyhow::{Result, ensure};
use lab::{Backend, Cluster, Config, Host, Kind, Node, PATIENCE, Service, Source, eventually};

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

/// A LoadBalancer, and a client that reaches it through the first node, which has no backend.
pub fn direct_return<'c>(c: &'c Cluster, backends: &[&Backend]) -> Result<(Service<'c>, Host)> {
    if c.config().source == Source::Manifests {
        (c.nodes().iter()).try_for_each(|node| c.apply(&node.object()))?;
    }
    let web = c.service("web", |s| {
        (s.kind(Kind::LoadBalancer))
            .annotation("ebpf-proxy/forwarding", "dsr")
            .backends(backends.iter().copied())
    })?;
    let client = c.outsider("client")?;
    // The nodes attach their programs once they have heard of the first such Service.
    for node in c.nodes().iter().rev() {
        client.route(web.balancer_ips.iter().copied(), node)?;
        eventually(|| {
            for target in &web.balancer(80).udp() {
                let seen = client.probe(target, PATIENCE / 8)?.answer()?.source;
                ensure!(
                    client.ips().contains(seen.ip()),
                    "{client} is seen as {seen}"
                );
            }
            Ok(())
        })?;
    }
    Ok((web, client))
}
