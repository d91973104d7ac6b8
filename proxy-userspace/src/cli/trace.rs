//! `trace`: the kernel programs' decisions, as they are made.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use proxy_common::policy;
use proxy_common::report::{Decision, Outcome, TRACE_LEASE, TraceLease};
use proxy_common::service::{FrontendKind, ServicePortId};
use proxy_console::options;
use serde::Serialize;

use super::access::open_maps;
use super::catalog::{self, address};
use super::output::{self, Format, Output, or_dash};
use super::selector::{Label, Selector};
use crate::datapath::{self, Map, Maps};

const RENEWAL_MILLIS: u16 = 1000;
/// Records between two looks at the lease, so that a flood can't outlast it.
const BATCH: usize = 1024;

#[derive(Serialize)]
struct Line {
    time: String,
    outcome: &'static str,
    service: Option<Label>,
    protocol: &'static str,
    /// A socket has no address yet at `connect()`.
    client: Option<SocketAddr>,
    frontend: SocketAddr,
    backend: Option<SocketAddr>,
    masquerade: bool,
    path: &'static str,
    /// How many backends have failed this connection before.
    failures: u8,
    /// The scheduler's first choice was an ejected backend.
    avoids_ejected: bool,
}

/// Tracing is on while this is renewed. A signal ends it, and the process with it.
struct Lease(Arc<Mutex<Map<u32, TraceLease>>>);

impl Lease {
    fn take(maps: &Maps) -> Result<Self> {
        let held = maps.trace_lease.get(&0)?.unwrap_or_default();
        // The ring buffer gives each record to only one reader.
        ensure!(
            held.enabled == 0 || !datapath::now().is_before(held.until, 2 * TRACE_LEASE),
            "another trace is running on this node, or was killed in the last {} s",
            TRACE_LEASE / 1000
        );
        let map = Arc::new(Mutex::new(maps.trace_lease.clone()));
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        signals.thread_block()?;
        let shared = map.clone();
        // On a thread, because the other may be stuck writing to a pager.
        std::thread::Builder::new().spawn(move || {
            let _ = signals.wait();
            let map = shared.lock().unwrap_or_else(PoisonError::into_inner);
            let _ = map.put(&0, &TraceLease::default());
            std::process::exit(0)
        })?;
        Ok(Self(map))
    }

    fn write(&self, lease: TraceLease) -> io::Result<()> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .put(&0, &lease)
    }

    fn renew(&self) -> io::Result<()> {
        self.write(TraceLease {
            until: datapath::now().plus(TRACE_LEASE),
            enabled: 1,
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.write(TraceLease::default());
    }
}

struct Filter<'a> {
    selector: Option<&'a Selector>,
    /// A refusal of an undefined port names no Service, so it is told by these.
    cluster_ips: HashSet<IpAddr>,
    drops: bool,
}

impl<'a> Filter<'a> {
    fn new(maps: &Maps, selector: Option<&'a Selector>, drops: bool) -> Result<Self> {
        let mut cluster_ips = HashSet::new();
        if let Some(named @ Selector::Named(label)) = selector {
            let ports = catalog::ports(maps, selector)?;
            if ports.is_empty() {
                output::remark(&format!("No Service in the kernel matches {named} yet."));
            }
            let frontends = ports.iter().flat_map(|port| &port.frontends);
            cluster_ips = frontends
                .filter(|(_, frontend)| {
                    frontend.kind() == FrontendKind::ClusterIp && label.port.is_empty()
                })
                .map(|(address, _)| address.ip())
                .collect();
        }
        Ok(Self {
            selector,
            cluster_ips,
            drops,
        })
    }

    fn line(&self, maps: &Maps, decision: &Decision) -> Option<Line> {
        let (outcome, tuple) = (Outcome::from_code(decision.outcome), &decision.tuple);
        if self.drops && !outcome.is_drop() {
            return None;
        }
        let service = maps
            .names
            .get(&decision.service_port)
            .ok()
            .flatten()
            .map(Label::from);
        let ends @ [frontend, client, backend] =
            [tuple.to(), tuple.from(), decision.backend.endpoint()].map(address);
        let is_wanted = self
            .selector
            .is_none_or(|selector| selector.matches(service.as_ref(), &ends))
            || (decision.service_port == ServicePortId::NONE
                && self.cluster_ips.contains(&frontend.ip()));
        let known = |end: SocketAddr| Some(end).filter(|end| !end.ip().is_unspecified());
        is_wanted.then(|| Line {
            time: format!("{:.3}", jiff::Timestamp::now()),
            outcome: outcome.name(),
            service,
            protocol: catalog::protocol_name(tuple.protocol),
            client: known(client),
            frontend,
            backend: known(backend),
            masquerade: decision.masquerade != 0,
            path: policy::Path::from_code(decision.path).name(),
            failures: decision.failures,
            avoids_ejected: decision.avoids_ejected != 0,
        })
    }
}

impl Line {
    /// A stream can't be measured first, so its columns have the widths that IPv4 needs.
    fn write(&self, format: Format, out: &mut impl Write) -> io::Result<()> {
        if format == Format::Json {
            serde_json::to_writer(&mut *out, self)?;
            return writeln!(out);
        }
        let Self {
            time,
            outcome,
            protocol,
            frontend,
            path,
            ..
        } = self;
        let (client, backend, service) = (
            or_dash(&self.client),
            or_dash(&self.backend),
            or_dash(&self.service),
        );
        let remarks = [
            (self.masquerade, " (masqueraded)"),
            (self.avoids_ejected, " (in place of an ejected backend)"),
        ];
        let remarks = String::from_iter(
            remarks
                .into_iter()
                .filter_map(|(applies, text)| applies.then_some(text)),
        );
        writeln!(
            out,
            "{time}  {outcome:19}  {protocol:5}  {client:21}  {frontend:21}  {backend:21}  {path:9}  {service}{remarks}"
        )
    }
}

pub fn run(
    pin_dir: &Path,
    selector: Option<&Selector>,
    options: &options::Trace,
    Output { format }: Output,
) -> Result<()> {
    let mut maps = open_maps(pin_dir)?;
    let filter = Filter::new(&maps, selector, options.drops)?;
    let lease = Lease::take(&maps)?;
    let ring = MapData::from_fd(maps.trace.fd().try_clone_to_owned()?)?;
    let mut ring = RingBuf::try_from(aya::maps::Map::RingBuf(ring))?;
    // What an earlier trace left unread.
    while ring.next().is_some() {}
    lease.renew()?;
    output::remark("Tracing. Ctrl-C stops.");
    if format == Format::Table {
        output::print(|out| {
            writeln!(
                out,
                "{:24}  {:19}  PROTO  {:21}  {:21}  {:21}  PATH       SERVICE",
                "TIME", "OUTCOME", "CLIENT", "FRONTEND", "BACKEND"
            )
        })?;
    }

    let (mut left, mut renewed) = (options.count.unwrap_or(u64::MAX), Instant::now());
    while left > 0 && await_records(&ring) {
        if renewed.elapsed() >= Duration::from_millis(RENEWAL_MILLIS.into()) {
            lease.renew()?;
            renewed = Instant::now();
            // The agent replaces a table that it outgrows.
            maps = Maps::open(pin_dir).context("the trace has ended")?;
        }
        let records = std::iter::from_fn(|| bytemuck::try_pod_read_unaligned(&ring.next()?).ok());
        let lines = records
            .take(BATCH)
            .filter_map(|decision| filter.line(&maps, &decision));
        let lines: Vec<_> = lines.take(left.try_into().unwrap_or(usize::MAX)).collect();
        left -= lines.len() as u64;
        if !output::print(|out| lines.iter().try_for_each(|line| line.write(format, out)))? {
            break;
        }
    }
    Ok(())
}

/// Waits for a record or the next renewal, and returns whether the output still has a reader.
fn await_records(ring: &RingBuf<MapData>) -> bool {
    let stdout = io::stdout();
    let mut watched = [
        PollFd::new(ring.as_fd(), PollFlags::POLLIN),
        PollFd::new(stdout.as_fd(), PollFlags::empty()),
    ];
    let _ = poll(&mut watched, RENEWAL_MILLIS);
    watched[1].any() != Some(true)
}
