//! `services`: each Service port's frontends and backends.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::{Result, bail};
use proxy_common::service::{NodeId, ServicePortId, Set};
use serde::Serialize;

use super::catalog::{self, Port, address};
use super::flows;
use super::output::Report;
use super::selector::{Label, Selector};
use crate::datapath::Maps;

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
}

/// The open flows of one port.
#[derive(Default)]
struct Connections {
    /// Under the address that was dialled.
    frontends: HashMap<SocketAddr, u64>,
    backends: HashMap<SocketAddr, (NodeId, u64)>,
}

pub fn read(maps: &Maps, selector: Option<&Selector>) -> Result<Services> {
    let ports = catalog::ports(maps, selector)?;
    if let Some(selector) = selector.filter(|_| ports.is_empty()) {
        bail!("no Service in the kernel matches {selector}");
    }
    let mut connections = HashMap::<ServicePortId, Connections>::new();
    flows::scan(maps, |flow| {
        if flows::is_open_to_a_service(&flow) {
            let port = connections.entry(flow.service_port).or_default();
            *port
                .frontends
                .entry(address((flow.frontend, flow.frontend_port)))
                .or_default() += 1;
            let backend = address((flow.backend, flow.backend_port));
            port.backends.entry(backend).or_insert((flow.node, 0)).1 += 1;
        }
    })?;
    let rows = ports.into_iter().map(|port| {
        let connections = connections.remove(&port.id).unwrap_or_default();
        port_row(maps, port, &connections)
    });
    Ok(Services(rows.collect::<io::Result<_>>()?))
}

fn port_row(maps: &Maps, port: Port, connections: &Connections) -> io::Result<PortRow> {
    let is_frontend =
        |dialled: &SocketAddr| port.frontends.iter().any(|(address, _)| address == dialled);
    let frontends = port.frontends.iter().map(|(address, frontend)| {
        let leads_here = |dialled: &SocketAddr| {
            let is_node_port = address.ip().is_unspecified() && !is_frontend(dialled);
            dialled == address || (is_node_port && dialled.port() == address.port())
        };
        let counts = connections
            .frontends
            .iter()
            .filter(|(dialled, _)| leads_here(dialled));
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
    for (address, (node, _)) in &connections.backends {
        backends.insert(*address, (*node, "draining"));
    }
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
    let backends = backends
        .into_iter()
        .map(|(address, (node, state))| BackendRow {
            address,
            node: catalog::whereabouts(node),
            state,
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
            } in &port.backends
            {
                writeln!(
                    out,
                    "{service}\t{protocol}\t  backend\t{address}\t{connections}\t{state}, {node} node"
                )?;
            }
        }
        writeln!(out, "\n{}", flows::SHORTCUT_CAVEAT)
    }
}
