//! `services`: each Service port's frontends and backends.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail};
use proxy_common::outlier::Scope;
use proxy_common::service::{Feature, NodeId, ServicePortId, Set};
use serde::Serialize;

use super::access::open_maps;
use super::catalog::{self, Port};
use super::connections;
use super::devices::Devices;
use super::output::Report;
use super::pods::Pods;
use super::selector::{Label, Selector};
use crate::datapath::{self, Maps};

#[derive(Serialize)]
pub struct Services(Vec<PortRow>);

#[derive(Serialize)]
struct PortRow {
    service: Label,
    /// Its `service_port` in the maps, as text because JSON readers round 64-bit numbers.
    id: String,
    protocol: &'static str,
    scheduler: &'static str,
    affinity_seconds: Option<u32>,
    /// It has the annotation `ebpf-proxy/datapath: conntrack`.
    conntrack_only: bool,
    frontends: Vec<FrontendRow>,
    backends: Vec<BackendRow>,
}

#[derive(Serialize)]
struct FrontendRow {
    kind: &'static str,
    address: SocketAddr,
    policy: &'static str,
    has_source_ranges: bool,
    connections: u64,
}

#[derive(Serialize)]
struct BackendRow {
    address: SocketAddr,
    node: &'static str,
    state: &'static str,
    connections: u64,
    pod: Option<String>,
}

/// The open flows of one port.
#[derive(Default)]
struct Connections {
    /// By original destination.
    frontends: HashMap<SocketAddr, u64>,
    backends: HashMap<SocketAddr, (Option<NodeId>, u64)>,
}

pub fn read(pin_dir: &Path, selector: Option<&Selector>) -> Result<Services> {
    let maps = &open_maps(pin_dir)?;
    let ports = catalog::ports(maps, selector)?;
    if let Some(selector) = selector.filter(|_| ports.is_empty()) {
        bail!("no Service in the kernel matches {selector}");
    }
    let mut connections = HashMap::<ServicePortId, Connections>::new();
    connections::scan(maps, |flow| {
        if flow.is_open_to_a_service() {
            let port = connections.entry(flow.service_port).or_default();
            *port.frontends.entry(flow.frontend()).or_default() += 1;
            let (node, count) = port.backends.entry(flow.backend()).or_default();
            (*node, *count) = (node.or(flow.node), *count + 1);
        }
    })?;
    let mut devices = Devices::of_node(maps).ok();
    let pods = Pods::of(pin_dir, ports.iter().map(|port| &port.label));
    let rows = ports.into_iter().map(|port| {
        let connections = connections.remove(&port.id).unwrap_or_default();
        port_row(maps, &mut devices, port, &connections, &pods)
    });
    Ok(Services(rows.collect::<io::Result<_>>()?))
}

/// Where a backend is that no map lists any more.
fn locate(maps: &Maps, devices: &mut Option<Devices>, ip: IpAddr) -> io::Result<NodeId> {
    const REMOTE: NodeId = NodeId { id: u32::MAX };
    let Some(devices) = devices else {
        return Ok(NodeId::UNKNOWN);
    };
    let is_local = maps.node_addrs.get(&ip.into())?.is_some() || devices.route_to_pod(ip).is_some();
    Ok(if is_local { NodeId::LOCAL } else { REMOTE })
}

fn port_row(
    maps: &Maps,
    devices: &mut Option<Devices>,
    port: Port,
    connections: &Connections,
    pods: &Pods,
) -> io::Result<PortRow> {
    let is_frontend = |original: &SocketAddr| {
        port.frontends
            .iter()
            .any(|(address, _)| address == original)
    };
    let frontends = port.frontends.iter().map(|(address, frontend)| {
        let leads_here = |original: &SocketAddr| {
            let is_node_port = address.ip().is_unspecified() && !is_frontend(original);
            original == address || (is_node_port && original.port() == address.port())
        };
        let counts = connections
            .frontends
            .iter()
            .filter(|(original, _)| leads_here(original));
        FrontendRow {
            kind: frontend.kind().name(),
            address: *address,
            policy: catalog::policy_name(frontend),
            has_source_ranges: frontend.restricted != 0,
            connections: counts.map(|(_, count)| count).sum(),
        }
    });

    // A port's frontends share their sets. Each later state here overrides an earlier one.
    let (_, shared) = &port.frontends[0];
    let mut backends = BTreeMap::new();
    let in_force = catalog::set_in_force(maps, shared, Set::Cluster)?;
    let replaced = (in_force != Set::Cluster).then_some((Set::Cluster, "ejected"));
    for (set, state) in replaced
        .into_iter()
        .chain([(Set::Local, "active"), (in_force, "active")])
    {
        for (address, node) in catalog::backends(maps, shared, set)? {
            backends.insert(address, (node, state));
        }
    }
    for (address, (_, state)) in &mut backends {
        let ejection = maps.ejections.get(&catalog::member(port.id, *address))?;
        if ejection.is_some_and(|ejection| ejection.scope_at(datapath::now()) == Scope::Everyone) {
            *state = "ejected";
        }
    }
    for (address, (node, _)) in &connections.backends {
        if !backends.contains_key(address) {
            let node = node.map_or_else(|| locate(maps, devices, address.ip()), Ok)?;
            backends.insert(*address, (node, "draining"));
        }
    }
    let backends = backends
        .into_iter()
        .map(|(address, (node, state))| BackendRow {
            address,
            node: catalog::whereabouts(node),
            state,
            pod: pods.name(&port.label, address.ip()),
            connections: connections
                .backends
                .get(&address)
                .map_or(0, |(_, count)| *count),
        });
    Ok(PortRow {
        service: port.label.clone(),
        id: port.id.id.to_string(),
        protocol: catalog::protocol_name(port.protocol),
        scheduler: shared.scheduler().name(),
        affinity_seconds: Some(shared.affinity_seconds).filter(|seconds| *seconds != 0),
        conntrack_only: shared.has(Feature::ConntrackOnly),
        frontends: frontends.collect(),
        backends: backends.collect(),
    })
}

impl Report for Services {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "SERVICE\tPROTOCOL\tKIND\tADDRESS\tCONNECTIONS\tSTATE")?;
        for port @ PortRow {
            service,
            protocol,
            scheduler,
            ..
        } in &self.0
        {
            for frontend @ FrontendRow {
                kind,
                address,
                policy,
                connections,
                ..
            } in &port.frontends
            {
                write!(
                    out,
                    "{service}\t{protocol}\t{kind}\t{address}\t{connections}\t{policy} policy, {scheduler}"
                )?;
                if let Some(seconds) = port.affinity_seconds {
                    write!(out, ", affinity {seconds}s")?;
                }
                if port.conntrack_only {
                    write!(out, ", conntrack only")?;
                }
                if frontend.has_source_ranges {
                    write!(out, ", source ranges")?;
                }
                if port
                    .backends
                    .iter()
                    .all(|backend| backend.state != "active")
                {
                    write!(out, ", no backends")?;
                }
                writeln!(out)?;
            }
            for BackendRow {
                address,
                node,
                state,
                connections,
                pod,
            } in &port.backends
            {
                let pod = pod
                    .as_ref()
                    .map_or(String::new(), |pod| format!(", pod {pod}"));
                writeln!(
                    out,
                    "{service}\t{protocol}\t  backend\t{address}\t{connections}\t{state}, {node} node{pod}"
                )?;
            }
        }
        Ok(())
    }
}
