//! Every state that a UDP flow goes through on its way from the tc path to conntrack.
//!
//! `cleanup` is stopped at each of its system calls, and each flow is used there.

use std::io::Read;
use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use lab::fixtures::{at_each_system_call, connect_from, run_lines};
use lab::{Cluster, Cni, Config, Connection, Endpoint, Host, Node, PATIENCE, Proxy, SocketLb};
use lab::{Source, Target, Targets, eventually};

const PORT: u16 = 5353;

pub fn udp_is_served_at_every_step() -> Result<()> {
    // This CNI's NAT rules keep the kernel translating once ours have gone.
    let cluster = Cluster::start(Config {
        source: Source::Manifests,
        zones: vec!["zone-a".into(); 2],
        ..Config::new(Cni::Vxlan, Proxy::Ours(SocketLb::All))
    })?;
    cluster.settle()?;
    let (node, client) = (cluster.node(0), cluster.node(0).pod("client")?);
    // One is on the client's bridge, one on another node, and one behind the CNI's masquerade.
    let servers = [
        node.pod("near")?,
        cluster.node(1).pod("far")?,
        cluster.outsider("outside")?,
    ];
    let mut flows = Vec::new();
    for server in &servers {
        let endpoint = Endpoint::at(server, PORT);
        let service = cluster.service("udp", |s| s.endpoints([endpoint]))?.keep();
        let direct = Targets::new(server.ips().both(), PORT).udp();
        for (target, direct) in service.cluster_ip(80).udp().into_iter().zip(direct) {
            let socket = server.enter(|| Ok(UdpSocket::bind(direct.address)?))?;
            let (first, port) = eventually(|| {
                let port = node.free_port();
                let flow = Flow::open(connect_from(&client, port, target)?, &socket)?;
                ensure!(is_on_tc_path(node, &client, port, target)?);
                Ok((flow, port))
            })?;
            // It has the same translated tuple, so the tc path changes its port.
            let clashing = connect_from(&client, port, direct)?;
            flows.extend([Flow::open(clashing, &socket)?, first]);
        }
    }

    node.stop_proxy()?;
    let stops = at_each_system_call(node, node.cli()?.arg("cleanup"), |_| {
        flows.iter().try_for_each(Flow::works)
    })?;
    ensure!(stops > flows.len(), "cleanup stopped only {stops} times");
    ensure!(node.attachments()?.is_empty(), "cleanup left programs");
    flows.iter().try_for_each(Flow::works)
}

/// Conntrack sees such a flow only with its backend's address.
fn is_on_tc_path(node: &Node, client: &Host, port: u16, target: Target) -> Result<bool> {
    let (source, service) = (client.ips().of(target.family()), target.address.ip());
    let list = format!("conntrack -L -p udp -s {source} -d {service} --sport {port}");
    Ok(run_lines(node, &list)?.is_empty())
}

struct Flow {
    client: Connection,
    server: UdpSocket,
    /// The source of its first datagram, as the server saw it.
    source: SocketAddr,
}

impl Flow {
    fn open(client: Connection, server: &UdpSocket) -> Result<Self> {
        client.socket().set_read_timeout(Some(PATIENCE))?;
        server.set_read_timeout(Some(PATIENCE))?;
        client.socket().send(b"?")?;
        Ok(Self {
            client,
            server: server.try_clone()?,
            source: server.recv_from(&mut [0])?.1,
        })
    }

    /// The server answers the previous datagram, so an exchange spans every step.
    fn works(&self) -> Result<()> {
        let (mut client, target) = (self.client.socket(), self.client.target());
        self.server.send_to(b"!", self.source)?;
        (client.read_exact(&mut [0])).with_context(|| format!("a reply from {target} was lost"))?;
        client.send(b"?")?;
        let received = self.server.recv_from(&mut [0]);
        let (_, source) = received.with_context(|| format!("a request to {target} was lost"))?;
        ensure!(
            source == self.source,
            "the source of a flow to {target} changed from {} to {source}",
            self.source
        );
        Ok(())
    }
}
