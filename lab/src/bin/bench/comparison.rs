//! The parts that set this proxy beside kube-proxy.
//!
//! The order keeps each measurement undisturbed and kube-proxy's slow start to one: this proxy's
//! control plane is timed before any kube-proxy runs, and kube-proxy is given changes only when
//! nothing else is left to measure.

use std::thread;

use anyhow::{Result, ensure};
use lab::{Source, in_parallel};

use crate::control::{self, Latency, Movers};
use crate::options::{Options, Part};
use crate::report::{MIB, Report, progress};
use crate::stats::{Series, quantile};
use crate::table::Table;
use crate::testbed::{Contender, Station, Testbed};
use crate::{full_table, programs, traffic};

const FEW_SERVICES: usize = 20;
const AUDITS: &str = "ebpf_proxy_audits_total";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let wants_any = |parts: &[Part]| parts.iter().any(|part| options.wants(*part));
    let needs_api = wants_any(&[Part::Start, Part::Change, Part::Footprint]);
    let has_peers = needs_api || wants_any(&[Part::Connect, Part::Traffic]);
    if !has_peers && !options.wants(Part::Programs) {
        return Ok(());
    }
    let mut contenders = options.contenders();
    contenders.retain(|contender| has_peers || !contender.is_kube_proxy());
    let has_kube_proxy = contenders.iter().any(|contender| contender.is_kube_proxy());
    let source = |needs_api| match needs_api || has_kube_proxy {
        true => Source::Kubernetes,
        false => Source::Manifests,
    };

    progress(&format!(
        "Building a cluster of {} Services",
        options.services()
    ));
    let large = Testbed::build(
        &contenders,
        options.services(),
        options.cni(),
        source(needs_api),
    )?;
    let mut control = ControlPlaneRace::prepare(options, &large)?;
    control.time_ours()?;
    if options.wants(Part::Programs) {
        programs::run(&large, report)?;
    }
    control.start_kube_proxies(report)?;
    if options.wants(Part::Footprint) {
        footprint(options, &large, report)?;
    }
    if options.wants(Part::Connect) {
        progress(&format!("Building a cluster of {FEW_SERVICES} Services"));
        let small = Testbed::build(&contenders, FEW_SERVICES, options.cni(), source(false))?;
        in_parallel(&small.stations, |station| small.start_proxy(station))?;
        traffic::connect(&small, &large, options.rounds(), report)?;
    }
    if options.wants(Part::Traffic) {
        traffic::exchanges(&large, options.rounds(), report)?;
        traffic::node_ports(&large, options.rounds(), report)?;
        full_table::run(&large, options.rounds(), report)?;
    }
    control.change_kube_proxies(report)
}

/// Starts the proxies, and times that and their changes if those parts were asked for.
struct ControlPlaneRace<'a> {
    options: &'a Options,
    testbed: &'a Testbed,
    movers: Vec<(Contender, Movers<'a>)>,
    /// The downloads and this proxy's starts.
    starts: Option<(Series, Series)>,
    changes: Option<Latency>,
    /// How many of this proxy's audits ended while its changes were timed.
    audits: f64,
}

impl<'a> ControlPlaneRace<'a> {
    fn prepare(options: &'a Options, testbed: &'a Testbed) -> Result<Self> {
        let is_timed = |station: &&Station| {
            let contender = station.contender;
            options.wants(Part::Change)
                && (contender == Contender::Ours || contender.is_kube_proxy())
        };
        let movers = in_parallel(testbed.stations.iter().filter(is_timed), |station| {
            Ok((
                station.contender,
                Movers::create(testbed, station, options.changes())?,
            ))
        })?;
        Ok(Self {
            options,
            testbed,
            movers,
            starts: None,
            changes: None,
            audits: 0.0,
        })
    }

    fn time_ours(&mut self) -> Result<()> {
        progress("Starting ebpf-proxy");
        let (testbed, ours) = (self.testbed, self.testbed.ours()?);
        if self.options.wants(Part::Start) {
            self.starts = Some(control::starts(testbed, ours, self.options.starts())?);
        }
        if let Some((_, movers)) = self.movers.first() {
            progress("Timing changes under ebpf-proxy");
            let mut all = Latency::default();
            for batch in 0..self.options.change_batches() {
                // An agent audits its maps a second after it starts, and seldom from then on.
                testbed.start_proxy(ours)?;
                let audits = testbed.node(ours).metric(AUDITS)?;
                all.extend(movers.move_to(testbed, 1 - batch % 2)?);
                self.audits += testbed.node(ours).metric(AUDITS)? - audits;
            }
            self.changes = Some(all);
        }
        let waiting = testbed.stations.iter().filter(|station| {
            station.contender.proxy().is_ours() && testbed.node(station).proxy().is_none()
        });
        in_parallel(waiting, |station| testbed.start_proxy(station)).map(drop)
    }

    /// Both modes start at once: each keeps one core busy.
    fn start_kube_proxies(&self, report: &mut Report) -> Result<()> {
        let stations = self.testbed.stations.iter();
        let times = in_parallel(
            stations.filter(|station| station.contender.is_kube_proxy()),
            |station| {
                let label = station.contender.label();
                progress(&format!(
                    "Starting {label}, which takes minutes among 10,000 Services"
                ));
                let took = self.testbed.start_proxy(station)?;
                progress(&format!("{label} serves"));
                Ok((label, Series::of([took.as_secs_f64()])))
            },
        )?;
        let Some((floor, ours)) = &self.starts else {
            return Ok(());
        };
        let title = format!("From start to serving {} Services", self.testbed.services);
        let mut table = Table::new("start", title, "s");
        table.add("downloading both lists", floor, Some(floor));
        table.add(Contender::Ours.label(), ours, Some(floor));
        for (label, took) in &times {
            table.add(*label, took, Some(&Series::of([floor.median()])));
        }
        report.table(table)?;
        report.target(
            "Start to serving ÷ downloading both lists",
            ours.ratio(floor),
            2.5,
        )
    }

    fn change_kube_proxies(&self, report: &mut Report) -> Result<()> {
        let Some(ours) = &self.changes else {
            return Ok(());
        };
        let title = "From an API write to the first connection at the new backend";
        let mut table = Table::new("change", title, "ms");
        table.add("a bare watch", &ours.bare_watch, Some(&ours.bare_watch));
        table.add(
            Contender::Ours.label(),
            &ours.served,
            Some(&ours.bare_watch),
        );
        // Each mode follows the other's changes too, so the ones that were timed stop.
        let mut waiting: Vec<_> = self.movers.iter().skip(1).collect();
        while let Some((contender, movers)) = waiting.pop() {
            progress(&format!("Timing changes under {}", contender.label()));
            let others: Vec<_> = waiting
                .iter()
                .filter_map(|(other, _)| self.testbed.station(*other))
                .collect();
            let latency = movers.move_to(self.testbed, 1)?;
            table.add(contender.label(), &latency.served, Some(&ours.bare_watch));
            if let Some(station) = self.testbed.station(*contender) {
                self.testbed.node(station).kill_proxy();
            }
            others
                .into_iter()
                .try_for_each(|station| self.wait_until_caught_up(station))?;
        }
        report.table(table)?;
        report.target(
            "Change latency ÷ a bare watch",
            ours.served.ratio(&ours.bare_watch),
            1.2,
        )?;
        ensure!(self.audits > 0.0, "no audit ran while changes were timed");
        let p99 = |series: &Series| quantile(&series.samples(), 0.99);
        report.target(
            format!("Its p99 ÷ a bare watch's, over {} audits", self.audits),
            p99(&ours.served) / p99(&ours.bare_watch),
            2.0,
        )
    }

    /// A proxy that serves a fresh change has dealt with all the earlier ones.
    fn wait_until_caught_up(&self, station: &Station) -> Result<()> {
        Movers::create(self.testbed, station, 1)?
            .move_to(self.testbed, 1)
            .map(drop)
    }
}

fn footprint(options: &Options, testbed: &Testbed, report: &mut Report) -> Result<()> {
    progress("Watching the proxies idle");
    let stations: Vec<_> = (testbed.stations.iter())
        .filter(|station| station.contender == Contender::Ours || station.contender.is_kube_proxy())
        .collect();
    let usages = in_parallel(&stations, |station| {
        let node = testbed.node(station);
        let before = node.proxy_usage()?;
        thread::sleep(options.idle_time());
        let after = node.proxy_usage()?;
        let percent = (after.cpu - before.cpu).div_duration_f64(options.idle_time()) * 100.0;
        Ok((
            station.contender,
            after.resident_bytes as f64 / MIB,
            percent,
        ))
    })?;
    let maps = testbed.node(testbed.ours()?).map_bytes()? as f64 / MIB;

    let mut memory = Table::new(
        "memory",
        format!("Memory among {} Services", testbed.services),
        "MiB",
    );
    let mut idle = Table::new("idle", "CPU while idle", "% of a core");
    for (contender, resident, percent) in &usages {
        memory.add_value(format!("{}, resident", contender.label()), *resident);
        if *contender == Contender::Ours {
            memory.add_value("ebpf-proxy, kernel maps", maps);
        }
        idle.add_value(contender.label(), *percent);
    }
    report.table(memory)?;
    report.table(idle)?;

    let (_, resident, percent) = usages[0];
    if let Some((_, theirs, _)) = usages.iter().find(|usage| usage.0 == Contender::Nftables) {
        report.target(
            "Resident memory ÷ kube-proxy nftables'",
            resident / theirs,
            0.15,
        )?;
        let name = "Resident memory and kernel maps ÷ kube-proxy nftables' resident";
        report.target(name, (resident + maps) / theirs, 0.5)?;
    }
    report.target("Idle CPU, in % of a core", percent, 1.0)
}
