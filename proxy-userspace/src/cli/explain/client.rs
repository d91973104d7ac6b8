//! Who is asking, and which path serves them.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use proxy_common::net::TCP;
use proxy_common::node::Settings;
use proxy_common::policy::{self, Obstacle, Source};
use proxy_common::service::Frontend;

use crate::cli::attachments::Devices;
use crate::cli::route;
use crate::datapath::Maps;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Node,
    LocalPod,
    Elsewhere,
}

pub struct Client {
    pub ip: Option<IpAddr>,
    pub place: Place,
    pub source: Source,
}

impl Client {
    /// The client at `ip`, or else any pod on this node, as it dials `frontend`.
    pub fn locate(
        maps: &Maps,
        settings: &Settings,
        ip: Option<IpAddr>,
        frontend: IpAddr,
    ) -> Result<Self> {
        let Some(ip) = ip else {
            let pods = if frontend.is_ipv4() {
                settings.pods_v4
            } else {
                settings.pods_v6
            };
            let is_detected = settings.detect_by_device != 0 || pods.is_set();
            let source = if is_detected {
                Source::Pod
            } else {
                Source::Unknown
            };
            return Ok(Self {
                ip,
                place: Place::LocalPod,
                source,
            });
        };
        let (place, from_pod_device) = if maps.node_addrs.get(&ip.into())?.is_some() {
            (Place::Node, false)
        } else {
            locate_by_route(maps, ip)?
        };
        Ok(Self {
            ip: Some(ip),
            place,
            source: settings.detect(ip.into(), from_pod_device),
        })
    }

    pub fn for_policy(&self) -> policy::Client {
        policy::Client {
            source: self.source,
            is_host: self.place == Place::Node,
        }
    }

    pub fn describe(&self) -> String {
        let place = match (self.place, self.source) {
            (Place::Node, _) => "this node",
            (Place::LocalPod, _) => "a pod on this node",
            (Place::Elsewhere, Source::Pod) => {
                "a pod on another node, if its packets get here untranslated"
            }
            (Place::Elsewhere, _) => "outside this node",
        };
        self.ip.map_or(place.into(), |ip| format!("{ip}, {place}"))
    }

    /// Why the socket hook leaves this client's connections to the packet path, if it does.
    pub fn shortcut_obstacle(
        &self,
        settings: &Settings,
        is_hooked: bool,
        protocol: u8,
        (address, frontend): &(SocketAddr, Frontend),
    ) -> Option<&'static str> {
        let of_frontend = policy::socket_obstacle(
            &proxy_common::service::FrontendKey::new(
                proxy_common::net::TCP,
                (address.ip().into(), address.port()),
            ),
            frontend,
            settings,
        );
        let obstacles = [
            (protocol != TCP, "only TCP takes the socket shortcut"),
            (
                of_frontend.is_some(),
                of_frontend.map_or("", Obstacle::name),
            ),
            (
                self.place == Place::Elsewhere,
                "the client's socket is not on this node",
            ),
            (!is_hooked, "no socket hook is attached"),
            (
                self.place == Place::LocalPod && settings.socket_host_only != 0,
                "--socket-lb is host",
            ),
        ];
        obstacles
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason))
    }
}

/// A pod of this node is on the link of a veth or bridge that isn't the node's way out.
/// Also returns whether local-traffic detection counts that device as the pods'.
fn locate_by_route(maps: &Maps, ip: IpAddr) -> Result<(Place, bool)> {
    let mut devices = Devices::of_node(maps)?;
    let Some(route) = route::lookup(&mut devices.netlink, ip) else {
        return Ok((Place::Elsewhere, false));
    };
    let uplink = route::default(&mut devices.netlink, ip);
    let link = devices.network.link(route.device);
    let is_pod = !route.has_gateway
        && uplink.is_none_or(|uplink| uplink.device != route.device)
        && link.is_some_and(|link| {
            matches!(&*link.kind, "veth" | "netkit" | "bridge" | "openvswitch")
        });
    let leads_to_pods = maps.interfaces.entries()?.iter().any(|(index, device)| {
        [*index, device.bridge].contains(&route.device) && device.leads_to_pods != 0
    });
    Ok((
        if is_pod {
            Place::LocalPod
        } else {
            Place::Elsewhere
        },
        leads_to_pods,
    ))
}
