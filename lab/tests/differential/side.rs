//! One of the two clusters, with its clients and backends.

use anyhow::{Context, Result};
use lab::addresses::SERVICE_CIDRS;
use lab::fixtures::{arm_direct_return, await_accelerators};
use lab::{Backend, Cluster, Cni, Config, Host, Launch, Node, Proxy, Service, Spec};
use lab::{eventually, in_parallel, program};

use crate::uplink;

/// Where the lab takes externalIPs and load balancer addresses from.
const EXTERNAL_CIDRS: [&str; 2] = ["198.18.0.0/16", "2001:db8::/64"];

pub struct Client {
    pub host: Host,
    /// The node that first sees its packets for a ClusterIP or a load balancer.
    pub node: usize,
}

pub struct Side {
    pub clients: Vec<Client>,
    pub backends: Vec<Backend>,
    pub cluster: Cluster,
}

impl Side {
    /// Makes hosts in a fixed order, which gives them the same addresses on both sides.
    pub fn start(cni: Cni) -> Result<Self> {
        let mut config = Config::new(cni, Proxy::None);
        config.zones = ["zone-a", "zone-a", "zone-b"].map(String::from).into();
        let cluster = Cluster::start(config)?;
        uplink::connect(&cluster)?;
        arm_direct_return(&cluster)?;
        let (mut clients, mut backends) = (Vec::new(), Vec::new());
        for (index, node) in cluster.nodes().iter().enumerate() {
            let outsider = cluster.outsider(&format!("outsider-{index}"))?;
            for cidrs in [SERVICE_CIDRS, EXTERNAL_CIDRS, uplink::CIDRS] {
                for (cidr, gateway) in cidrs.into_iter().zip(node.ips().both()) {
                    outsider.ip(&format!("route add {cidr} via {gateway}"))?;
                }
            }
            let calling_backend = node.backend(&format!("a{index}"))?;
            let hosts = [
                node.pod("pod")?,
                node.unhooked_pod("unhooked")?,
                Host::clone(node),
                Host::clone(&calling_backend),
                outsider,
            ];
            clients.extend(hosts.map(|host| Client { host, node: index }));
            backends.extend([
                calling_backend,
                node.backend(&format!("b{index}"))?,
                node.host_network_backend(&format!("host{index}"))?,
            ]);
            // kube-proxy reads all of conntrack at each sync, and most of it is closed probes.
            node.sysctl(&[("netfilter/nf_conntrack_tcp_timeout_time_wait", "1")])?;
        }
        Ok(Self {
            clients,
            backends,
            cluster,
        })
    }

    pub fn relaunch(&self, launches: &[Launch]) -> Result<()> {
        for (node, launch) in self.cluster.nodes().iter().zip(launches) {
            node.kill_proxy();
            node.start_proxy(launch.clone())?;
        }
        Ok(())
    }

    /// Makes `services` what `specs` say, and waits for the proxies.
    pub fn publish<'c>(&'c self, services: &mut Vec<Service<'c>>, specs: Vec<Spec>) -> Result<()> {
        self.forget_unanswered_handshakes()?;
        services.retain(|service| specs.iter().any(|spec| spec.name == service.name));
        for spec in specs {
            match services.iter_mut().find(|old| old.name == spec.name) {
                Some(old) => old.change_nowait(|s| s.with(|s| *s = spec))?,
                None => services.push(self.cluster.service_nowait("", |s| s.with(|s| *s = spec))?),
            }
        }
        (self.cluster.settle())
            .and_then(|()| await_accelerators(&self.cluster))
            .with_context(|| self.cluster.log_tails())
    }

    /// A SYN for a port that wasn't served leaves an entry with no NAT. Under either proxy, a later
    /// connection that happens to get the same source port would follow it.
    fn forget_unanswered_handshakes(&self) -> Result<()> {
        let forget = |node: &Node| {
            for family in ["ipv4", "ipv6"] {
                let filter = format!("--delete --family {family} --proto tcp --state SYN_SENT");
                match node.run(program("conntrack")?.args(filter.split(' '))) {
                    // conntrack fails if it finds nothing to delete.
                    Err(error) if format!("{error:#}").contains(" 0 flow entries") => {}
                    deleted => drop(deleted?),
                }
            }
            Ok(())
        };
        // It also stops at an entry that has just ended.
        in_parallel(self.cluster.nodes(), |node| eventually(|| forget(node))).map(drop)
    }
}
