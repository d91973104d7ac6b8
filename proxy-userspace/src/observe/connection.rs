//! A connection that kube-proxy has had its turn on, and what the node knows of its addresses.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::net::Ip;
use proxy_common::node::{Settings, Source};
use proxy_common::policy::{self, Client};
use proxy_common::service::{Frontend, FrontendKey};

use crate::config::{Config, DetectLocal, SocketLb};
use crate::datapath::conntrack::Translation;
use crate::model::NodeFacts;
use crate::network::netlink::{Changes, Netlink};
use crate::network::{Network, route};

/// Connections that differ only in their source ports are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    pub client: IpAddr,
    pub destination: FrontendKey,
    /// `None` if it was not translated.
    pub backend: Option<SocketAddr>,
    /// The client's address as the backend sees it.
    pub source: IpAddr,
    pub is_from_host: bool,
    /// It comes from a pod of this node whose sockets the socket path would see.
    pub is_from_hooked_pod: bool,
    pub destination_is_local: bool,
    pub serves_node_ports: bool,
    pub backend_is_local: bool,
    pub ours: Masquerading,
    /// By kube-proxy's own settings, if they are known.
    pub theirs: Option<Masquerading>,
}

/// What a proxy's settings make of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Masquerading {
    pub source: Source,
    pub all: bool,
}

impl Connection {
    pub fn route(&self, frontend: &Frontend, settings: Masquerading) -> policy::Route {
        let client = Client {
            source: settings.source,
            is_host: self.is_from_host,
        };
        policy::route(frontend, client, settings.all)
    }
}

pub fn socket_address((ip, port): (Ip, u16)) -> SocketAddr {
    SocketAddr::new(ip.into(), port)
}

/// A proxy's way of telling pods from other clients.
pub struct Detector {
    pub settings: Settings,
    pub mode: DetectLocal,
}

#[derive(Clone, Copy, Default)]
struct Place {
    is_local: bool,
    /// Conntrack doesn't say where a packet came in, so the way back stands for that.
    device: u32,
    is_local_pod: bool,
}

pub struct Locator {
    netlink: Netlink,
    changes: Changes,
    network: Network,
    /// Answers since the last [`Self::refresh`].
    places: HashMap<IpAddr, Place>,
}

impl Locator {
    pub fn open() -> io::Result<Self> {
        let (changes, mut netlink) = (Changes::subscribe()?, Netlink::open()?);
        Ok(Self {
            network: Network::read(&mut netlink)?,
            netlink,
            changes,
            places: HashMap::new(),
        })
    }

    pub fn refresh(&mut self) {
        self.places.clear();
    }

    pub fn locate(
        &mut self,
        flow: &Translation,
        (config, facts): (&Config, &NodeFacts),
        (ours, theirs): (&Detector, Option<&Detector>),
    ) -> io::Result<Connection> {
        let Translation {
            original,
            translated,
        } = flow;
        let (client, destination) = (original.source.into(), original.destination.into());
        let backend = (flow.changes_destination()).then(|| socket_address(translated.to()));
        let (from, to) = (self.place(client)?, self.place(destination)?);
        let backend_is_local = self.place(translated.destination.into())?.is_local;
        let arrival = self.network.link(from.device).filter(|_| !from.is_local);
        let masquerading = |Detector { settings, mode }: &Detector| {
            let device = arrival.map(|link| self.network.device(link, mode));
            let from_pod_device = device.is_some_and(|device| device.leads_to_pods != 0);
            Masquerading {
                source: settings.detect(original.source, from_pod_device),
                all: settings.masquerade_all != 0,
            }
        };
        Ok(Connection {
            client,
            destination: FrontendKey::new(original.protocol, original.to()),
            backend,
            source: translated.source.into(),
            is_from_host: from.is_local,
            is_from_hooked_pod: from.is_local_pod && config.socket_lb == SocketLb::All,
            destination_is_local: to.is_local,
            serves_node_ports: self.serves_node_ports(destination, config, facts),
            backend_is_local,
            ours: masquerading(ours),
            theirs: theirs.map(masquerading),
        })
    }

    fn serves_node_ports(&self, ip: IpAddr, config: &Config, facts: &NodeFacts) -> bool {
        let addresses = &config.node_port_addresses;
        let mut bound = (self.network.addresses.iter()).filter(|address| address.ip == ip);
        if bound.clone().next().is_none() && !ip.is_loopback() {
            return addresses.serves_everywhere();
        }
        (ip.is_loopback() || bound.any(|address| !self.network.is_ipvs(address)))
            && addresses.serves(ip, &facts.primary_ips)
    }

    fn place(&mut self, ip: IpAddr) -> io::Result<Place> {
        if let Some(place) = self.places.get(&ip) {
            return Ok(*place);
        }
        // A new pod's first connection comes right after its device.
        if self.changes.wait(Default::default()) {
            self.network = Network::read(&mut self.netlink)?;
        }
        let place =
            route::lookup(&mut self.netlink, ip).map_or_else(Place::default, |route| Place {
                is_local: route.is_local,
                device: route.device,
                is_local_pod: !(route.is_local || route.has_gateway)
                    && (self.network.pod_devices())
                        .any(|link| link.controller.unwrap_or(link.index) == route.device),
            });
        self.places.insert(ip, place);
        Ok(place)
    }
}
