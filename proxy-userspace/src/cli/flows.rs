//! `flows`: the connections on the packet path.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::Result;
use proxy_common::flow::{Flow, Form};
use proxy_common::net::TCP;
use proxy_common::service::ServicePortId;
use proxy_common::time::SECOND;
use serde::Serialize;

use super::catalog::{self, address};
use super::output::{Report, cell};
use super::selector::{Label, Selector};
use crate::datapath::{self, Maps};

pub const SHORTCUT_CAVEAT: &str = "Connections that took the socket shortcut have no flow, and are not counted here: `trace` shows them.";

#[derive(Serialize)]
pub struct Flows(Vec<Row>);

#[derive(Serialize)]
struct Row {
    service: Option<Label>,
    protocol: &'static str,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    /// What the backend sees, if that isn't the client.
    seen_as: Option<SocketAddr>,
    state: &'static str,
    age_seconds: u32,
    idle_seconds: u32,
}

/// Shows `visit` each flow that has not expired.
pub fn scan(maps: &Maps, mut visit: impl FnMut(Flow)) -> io::Result<()> {
    let (now, timeouts) = (datapath::now(), catalog::settings(maps)?.timeouts);
    maps.scan_flows(|flow| {
        if !flow.is_expired(now, &timeouts) {
            visit(flow);
        }
    })
}

pub fn is_open_to_a_service(flow: &Flow) -> bool {
    flow.service_port != ServicePortId::NONE && !flow.is_closed()
}

pub fn read(maps: &Maps, selector: Option<&Selector>, all: bool) -> Result<Flows> {
    let (labels, now) = (catalog::labels(maps)?, datapath::now());
    let mut rows = Vec::new();
    scan(maps, |flow| {
        let (dialled, label) = (flow.request(Form::Original), labels.get(&flow.service_port));
        let sent = flow.request(Form::Translated);
        let ends @ [frontend, client, backend] =
            [dialled.to(), dialled.from(), sent.to()].map(address);
        if (all || is_open_to_a_service(&flow))
            && selector.is_none_or(|selector| selector.matches(label, &ends))
        {
            rows.push(Row {
                service: label.cloned(),
                protocol: catalog::protocol_name(flow.protocol),
                client,
                frontend,
                backend,
                seen_as: Some(address(sent.from())).filter(|source| *source != client),
                state: state(&flow),
                age_seconds: now.since(flow.opened) / SECOND,
                idle_seconds: now.since(flow.last_seen) / SECOND,
            });
        }
    })?;
    rows.sort_by(|a, b| (&a.service, a.client).cmp(&(&b.service, b.client)));
    Ok(Flows(rows))
}

fn state(flow: &Flow) -> &'static str {
    if flow.protocol == TCP {
        flow.tcp.state().name()
    } else if flow.is_live() {
        "stream"
    } else if flow.is_answered() {
        "answered"
    } else {
        "unanswered"
    }
}

impl Report for Flows {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "SERVICE\tPROTOCOL\tCLIENT\tFRONTEND\tBACKEND\tSEEN AS\tSTATE\tAGE\tIDLE"
        )?;
        for row in &self.0 {
            let Row {
                protocol,
                client,
                frontend,
                backend,
                state,
                age_seconds,
                idle_seconds,
                ..
            } = row;
            let (service, seen_as) = (cell(&row.service), cell(&row.seen_as));
            writeln!(
                out,
                "{service}\t{protocol}\t{client}\t{frontend}\t{backend}\t{seen_as}\t{state}\t{age_seconds}s\t{idle_seconds}s"
            )?;
        }
        writeln!(out, "\n{SHORTCUT_CAVEAT}")
    }
}
