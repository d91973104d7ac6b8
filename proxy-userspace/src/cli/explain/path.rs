//! Which path takes a connection, and why the earlier ones step aside.
//!
//! This follows the kernel programs' own conditions, as far as they can be seen from outside a pod.

use std::net::SocketAddr;
use std::path::Path as Folder;

use anyhow::Result;
use proxy_common::node::{Settings, Signal, Source};
use proxy_common::policy::{self, Obstacle, Path};
use proxy_common::service::{Frontend, FrontendKey};
use serde::Serialize;

use super::client::{Client, Place};
use crate::cli::attachments::{self, PodDevice};
use crate::cli::devices::Devices;
use crate::cli::output::some_of;
use crate::datapath::attach::Hook;
use crate::datapath::{Maps, Program, nftables};
use crate::model::Family;

/// What decides the path on this node, whatever the Service.
pub struct Paths<'a> {
    maps: &'a Maps,
    pin_dir: &'a Folder,
    settings: Settings,
    /// Empty outside the node's network namespace, like `unserved_families`.
    pod_devices: Vec<PodDevice>,
    unserved_families: Vec<Family>,
    pub is_on_node: bool,
}

/// A connection that is about to be made.
pub struct Attempt<'a> {
    pub client: &'a Client,
    pub key: FrontendKey,
    pub frontend: &'a Frontend,
    /// Those that it may be given. It is refused or dropped if there are none.
    pub backends: &'a [SocketAddr],
}

#[derive(Serialize)]
pub struct Skipped {
    pub path: &'static str,
    pub reason: String,
}

pub struct Choice {
    pub path: Path,
    pub skipped: Vec<Skipped>,
    /// The cases in which a later path takes it after all.
    pub notes: Vec<String>,
}

const HAIRPIN: &str = "the client is its own backend, which needs masquerade";

impl Attempt<'_> {
    fn is_own(&self, backend: &SocketAddr) -> bool {
        Some(backend.ip()) == self.client.ip
    }

    pub fn always_reaches_itself(&self) -> bool {
        !self.backends.is_empty() && self.backends.iter().all(|backend| self.is_own(backend))
    }

    fn may_reach_itself(&self) -> bool {
        self.backends.iter().any(|backend| self.is_own(backend))
    }
}

fn first(obstacles: &[(bool, &str)]) -> Option<String> {
    let found = obstacles.iter().find(|(applies, _)| *applies);
    found.map(|(_, reason)| (*reason).into())
}

impl<'a> Paths<'a> {
    pub fn read(maps: &'a Maps, pin_dir: &'a Folder) -> Result<Self> {
        let mut paths = Self {
            maps,
            pin_dir,
            settings: maps.settings()?,
            pod_devices: Vec::new(),
            unserved_families: Vec::new(),
            is_on_node: false,
        };
        if let Ok(mut devices) = Devices::of_node(maps) {
            paths.pod_devices = PodDevice::all(&mut devices, pin_dir)?;
            paths.unserved_families = nftables::unserved_families();
            paths.is_on_node = true;
        }
        Ok(paths)
    }

    pub fn conntrack_is_down(&self, family: Family) -> bool {
        self.unserved_families.contains(&family)
    }

    pub fn choose(&self, attempt: &Attempt) -> Result<Choice> {
        let mut choice = Choice {
            path: Path::Socket,
            skipped: Vec::new(),
            notes: Vec::new(),
        };
        let shared = self.shared_obstacle(attempt)?;
        let Some(reason) = shared.clone().or_else(|| self.socket_obstacle(attempt)) else {
            choice.notes.push(
                "a later path takes over from the socket path for a bound socket, a sandboxed or nested pod, and a pod with a mesh sidecar, a second interface or NAT rules of its own".into(),
            );
            return Ok(choice);
        };
        if reason == HAIRPIN {
            choice.notes.push("a pod that listens only on its own address is not recognised as a backend, and takes the socket path".into());
        }
        choice.pass_on(Path::Tc, reason);
        let obstacle = match shared {
            None => self.tc_obstacle(attempt, &mut choice.notes)?,
            shared => shared,
        };
        if let Some(reason) = obstacle {
            choice.pass_on(Path::Conntrack, reason);
        } else if attempt.may_reach_itself() {
            choice.notes.push("when the client is given itself as the backend, the conntrack path takes the connection and masquerades it".into());
        }
        Ok(choice)
    }

    /// What keeps a connection from both the socket path and the tc path.
    fn shared_obstacle(&self, attempt: &Attempt) -> Result<Option<String>> {
        let Attempt {
            key,
            frontend,
            backends,
            ..
        } = attempt;
        let of_frontend = policy::tc_obstacle(key, frontend, &self.settings);
        let bound = self.maps.node_addrs.get(&key.address)?;
        let mut are_frontends = true;
        for backend in *backends {
            are_frontends = are_frontends && self.is_frontend(key.protocol, *backend)?;
        }
        Ok(first(&[
            (
                of_frontend.is_some(),
                of_frontend.map_or("", Obstacle::name),
            ),
            (
                bound.is_some_and(|bound| bound.overrides_cluster_ip != 0),
                "the ClusterIP is bound on this node, so netfilter rules such as a node-local DNS cache's may take its traffic",
            ),
            (
                backends.is_empty(),
                "only the conntrack path refuses and drops",
            ),
            (are_frontends, "the backend's address is a frontend too"),
            (
                attempt.client.place == Place::Elsewhere,
                "the client is not on this node",
            ),
        ]))
    }

    fn is_frontend(&self, protocol: u8, address: SocketAddr) -> Result<bool> {
        let has = |ip: std::net::IpAddr| {
            let key = FrontendKey::new(protocol, (ip.into(), address.port()));
            anyhow::Ok(self.maps.services.get(&key)?.is_some())
        };
        Ok(has(address.ip())? || has(Family::of(address.ip()).unspecified())?)
    }

    fn socket_obstacle(&self, attempt: &Attempt) -> Option<String> {
        let of_frontend = policy::socket_obstacle(&attempt.key, attempt.frontend, &self.settings);
        let hook = Hook::Socket(if attempt.key.address.is_v4() {
            Program::Connect4
        } else {
            Program::Connect6
        });
        let is_pod = attempt.client.place == Place::LocalPod;
        first(&[
            (
                of_frontend.is_some(),
                of_frontend.map_or("", Obstacle::name),
            ),
            (
                attachments::our_link(self.pin_dir, hook).is_none(),
                "no connect hook is attached",
            ),
            (
                is_pod && self.settings.socket_host_only != 0,
                "--socket-lb is host",
            ),
            (is_pod && attempt.may_reach_itself(), HAIRPIN),
        ])
    }

    fn tc_obstacle(&self, attempt: &Attempt, notes: &mut Vec<String>) -> Result<Option<String>> {
        let client = attempt.client;
        let obstacle = first(&[
            (
                client.place == Place::Node,
                "the node's own packets pass no pod's device",
            ),
            (self.settings.tc_off != 0, "--tc-lb is off"),
            (
                client.source == Source::NotPod,
                "local-traffic detection doesn't count the client as a pod, so it needs masquerade",
            ),
            (attempt.always_reaches_itself(), HAIRPIN),
            (
                self.maps.signals().is_leased(Signal::Draining)?,
                "the flow table is being handed to conntrack",
            ),
        ]);
        if obstacle.is_some() {
            return Ok(obstacle);
        }
        let (mut left_out, mut is_any_served) = (Vec::new(), false);
        for device in &self.pod_devices {
            if (client.devices.as_ref()).is_none_or(|own| own.contains(&device.index)) {
                match device.obstacle(self.maps)? {
                    Some(reason) => left_out.push(format!("{} {reason}", device.name)),
                    None => is_any_served = true,
                }
            }
        }
        Ok(match (left_out.is_empty(), is_any_served) {
            (true, false) if client.devices.is_some() => {
                Some("the client is not behind a pod's own device".into())
            }
            (true, _) => None,
            (false, false) => Some(some_of(left_out)),
            (false, true) => {
                notes.push(format!(
                    "some pods take the conntrack path instead of the tc path: {}",
                    some_of(left_out)
                ));
                None
            }
        })
    }
}

impl Choice {
    fn pass_on(&mut self, next: Path, reason: String) {
        let path = std::mem::replace(&mut self.path, next).name();
        self.skipped.push(Skipped { path, reason });
    }
}
