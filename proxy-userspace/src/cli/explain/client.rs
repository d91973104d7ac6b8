//! The client that `explain` describes, and where it is.

use std::net::IpAddr;

use anyhow::Result;
use proxy_common::node::{Settings, Source};
use proxy_common::policy;

use crate::cli::devices::Devices;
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
    /// The devices by which a pod's packets may arrive. `None` if it may be any pod.
    pub devices: Option<Vec<u32>>,
}

impl Client {
    /// The client at `ip`, or else any pod on this node, as it connects to `frontend`.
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
                devices: None,
            });
        };
        let (mut place, mut arrivals) = (Place::Node, Vec::new());
        if maps.node_addrs.get(&ip.into())?.is_none() {
            let mut devices = Devices::of_node(maps)?;
            (place, arrivals) = match devices.route_to_pod(ip) {
                Some(routed) => (Place::LocalPod, devices.ports_to_pod(routed, ip)),
                None => (Place::Elsewhere, Vec::from_iter(devices.route_to(ip))),
            };
        }
        let mut from_pod_device = false;
        for index in &arrivals {
            from_pod_device |=
                (maps.interfaces.get(index)?).is_some_and(|device| device.leads_to_pods != 0);
        }
        Ok(Self {
            ip: Some(ip),
            place,
            source: settings.detect(ip.into(), from_pod_device),
            devices: Some(arrivals),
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
}
