//! `flows`: the connections on all three paths.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::access::open_maps;
use super::catalog::{self, address};
use super::connections;
use super::output::{Report, or_dash};
use super::pods::Pods;
use super::selector::{Label, Selector};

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
    age_seconds: Option<u32>,
    idle_seconds: Option<u32>,
    path: &'static str,
    pod: Option<String>,
}

pub fn read(pin_dir: &Path, selector: Option<&Selector>, all: bool) -> Result<Flows> {
    let maps = &open_maps(pin_dir)?;
    let labels = catalog::labels(maps)?;
    let mut rows = Vec::new();
    connections::scan(maps, |flow| {
        let (label, client) = (
            labels.get(&flow.service_port),
            address(flow.original.from()),
        );
        let ends @ [frontend, _, backend] = [flow.frontend(), client, flow.backend()];
        if (all || flow.is_open_to_a_service())
            && selector.is_none_or(|selector| selector.matches(label, &ends))
        {
            rows.push(Row {
                service: label.cloned(),
                protocol: catalog::protocol_name(flow.original.protocol),
                client,
                frontend,
                backend,
                seen_as: Some(address(flow.translated.from())).filter(|source| *source != client),
                state: flow.state,
                age_seconds: flow.age_seconds,
                idle_seconds: flow.idle_seconds,
                path: flow.path.name(),
                pod: None,
            });
        }
    })?;
    let pods = Pods::of(pin_dir, rows.iter().filter_map(|row| row.service.as_ref()));
    for row in &mut rows {
        row.pod = (row.service.as_ref()).and_then(|port| pods.name(port, row.backend.ip()));
    }
    rows.sort_by(|a, b| (&a.service, a.client).cmp(&(&b.service, b.client)));
    Ok(Flows(rows))
}

impl Report for Flows {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "SERVICE\tPROTOCOL\tCLIENT\tFRONTEND\tBACKEND\tSEEN AS\tSTATE\tAGE\tIDLE\tPATH\tPOD"
        )?;
        for row in &self.0 {
            let Row {
                protocol,
                client,
                frontend,
                backend,
                state,
                path,
                ..
            } = row;
            let (service, seen_as) = (or_dash(&row.service), or_dash(&row.seen_as));
            let [age, idle] = [row.age_seconds, row.idle_seconds]
                .map(|time| or_dash(&time.map(|seconds| format!("{seconds}s"))));
            writeln!(
                out,
                "{service}\t{protocol}\t{client}\t{frontend}\t{backend}\t{seen_as}\t{state}\t{age}\t{idle}\t{path}\t{}",
                or_dash(&row.pod)
            )?;
        }
        Ok(())
    }
}
