//! What the data plane costs its clients.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lab::Host;

use crate::report::{Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Station, Testbed};
use crate::workload::{Lane, Workload, race};

/// The ratio that counts as no growth, given the noise between two nodes.
pub const FLAT: f64 = 1.05;
pub const DIRECT: &str = "ebpf-proxy's node, direct to the pod";

/// Lanes that were measured together, by label. The first is the floor.
pub struct Heat(Vec<(String, Series)>);

impl Heat {
    pub fn run(workload: Workload, lanes: Vec<Lane>, rounds: usize) -> Result<Self> {
        let results = race(workload, &lanes, rounds)?;
        Ok(Self(
            lanes
                .into_iter()
                .map(|lane| lane.label)
                .zip(results)
                .collect(),
        ))
    }

    pub fn floor(&self) -> &Series {
        &self.0[0].1
    }

    pub fn find(&self, label: &str) -> Option<&Series> {
        self.0
            .iter()
            .find(|(own, _)| own == label)
            .map(|(_, series)| series)
    }

    pub fn ours(&self) -> Result<&Series> {
        self.find(Contender::Ours.label())
            .context("this proxy was not measured")
    }

    pub fn table(&self, id: &str, title: String) -> Table {
        let mut table = Table::new(id, title, "µs");
        for (label, series) in &self.0 {
            table.add(label, series, Some(self.floor()));
        }
        table
    }

    /// Sets the target of taking at most `limit` times as long as `peer`, if it took part.
    fn against(&self, peer: Contender, limit: f64, what: &str, report: &mut Report) -> Result<()> {
        let Some(theirs) = self.find(peer.label()) else {
            return Ok(());
        };
        report.target(
            format!("{what} ÷ {}", peer.label()),
            self.ours()?.ratio(theirs),
            limit,
        )
    }

    pub fn fast_path_against_floor(
        &self,
        limit: f64,
        what: &str,
        report: &mut Report,
    ) -> Result<()> {
        let fast = (self.find(Contender::FastPath.label())).context("no node has the fast path")?;
        report.target(
            format!("{what}, with the fast path ÷ no proxy"),
            fast.ratio(self.floor()),
            limit,
        )
    }

    pub fn direct_against_floor(&self, what: &str, report: &mut Report) -> Result<()> {
        let Some(direct) = self.find(DIRECT) else {
            return Ok(());
        };
        report.target(
            format!("{what}, not to a Service ÷ no proxy"),
            direct.ratio(self.floor()),
            1.03,
        )
    }
}

/// A lane for each station, and the second baseline: no Service, on a node that runs the agent.
fn lanes<'a>(
    testbed: &'a Testbed,
    through_service: impl Fn(&Station) -> Vec<SocketAddr>,
    direct: impl Fn(&Station) -> Vec<SocketAddr>,
) -> Vec<Lane<'a>> {
    let mut lanes = Vec::new();
    for station in &testbed.stations {
        let mut add = |label: &str, addresses| {
            lanes.push(Lane {
                label: label.into(),
                station,
                client: &station.client,
                addresses,
            });
        };
        match station.contender {
            Contender::NoProxy => add("no proxy, direct to the pod", direct(station)),
            Contender::NatRule => add(Contender::NatRule.label(), direct(station)),
            Contender::Ours => {
                add(DIRECT, direct(station));
                add(Contender::Ours.label(), through_service(station));
            }
            other => add(other.label(), through_service(station)),
        }
    }
    lanes
}

fn connect_lanes(testbed: &Testbed) -> Vec<Lane<'_>> {
    lanes(
        testbed,
        |station| station.frontends.clone(),
        Station::direct,
    )
}

pub fn connect_in(testbed: &Testbed, rounds: usize) -> Result<Heat> {
    Heat::run(Workload::Connect, connect_lanes(testbed), rounds)
}

/// Both clusters take part in every round.
pub fn connect(small: &Testbed, large: &Testbed, rounds: usize, report: &mut Report) -> Result<()> {
    progress("Timing connect()");
    let lanes = [small, large].into_iter().flat_map(connect_lanes).collect();
    let mut few = Heat::run(Workload::Connect, lanes, rounds)?;
    let many = Heat(few.0.split_off(few.0.len() / 2));
    for (id, heat, testbed) in [("connect-few", &few, small), ("connect-many", &many, large)] {
        let what = format!("connect() among {} Services", testbed.services);
        report.table(heat.table(id, what.clone()))?;
        report.target(
            format!("{what} ÷ no proxy"),
            heat.ours()?.ratio(heat.floor()),
            1.05,
        )?;
        heat.against(Contender::Nftables, 1.0, &what, report)?;
        heat.against(Contender::Iptables, 1.0, &what, report)?;
    }
    let growth = format!(
        "connect() among {} Services ÷ among {}",
        large.services, small.services
    );
    report.target(growth, many.ours()?.ratio(few.ours()?), FLAT)?;
    for (feature, with, without) in [
        ("accounting", Contender::Ours, Contender::NoAccounting),
        (
            "retries and ejection",
            Contender::NoAccounting,
            Contender::NoRetries,
        ),
    ] {
        if let (Some(with), Some(without)) = (many.find(with.label()), many.find(without.label())) {
            let added = with.ratio(many.floor()) - without.ratio(many.floor());
            report.target(
                format!("The cost of {feature} in connect() ÷ no proxy"),
                added,
                0.02,
            )?;
        }
    }
    many.direct_against_floor("connect()", report)
}

pub fn exchanges(testbed: &Testbed, rounds: usize, report: &mut Report) -> Result<()> {
    let through_service = |station: &Station| {
        (station.single.iter())
            .map(|spec| spec.cluster_ip(80)[0].address)
            .collect()
    };
    let direct = |station: &Station| vec![station.servers[1].address()];
    for (workload, id, what) in [
        (
            Workload::TcpExchange,
            "tcp-exchange",
            "TCP request and response",
        ),
        (
            Workload::UdpExchange,
            "udp-exchange",
            "UDP request and response",
        ),
        (Workload::Bulk, "bulk", "Bulk TCP, each 64 KiB"),
    ] {
        progress(&format!("Timing: {what}"));
        let mut lanes = lanes(testbed, through_service, direct);
        if workload == Workload::UdpExchange {
            // The tc path marks these, so that they can't be taken for a Service's flows.
            let station = testbed.ours()?;
            lanes.insert(
                2,
                Lane {
                    label: "ebpf-proxy's node, direct to a UDP Service's pod".into(),
                    station,
                    client: &station.client,
                    addresses: vec![station.servers[0].address()],
                },
            );
        }
        let heat = Heat::run(workload, lanes, rounds)?;
        report.table(heat.table(id, what.into()))?;
        if workload == Workload::Bulk {
            let gigabits = |micros: f64| 65536.0 * 8.0 / micros / 1000.0;
            report.table(rates(
                &heat,
                "bulk-rate",
                "Bulk TCP on one core",
                "Gbit/s",
                gigabits,
            ))?;
        } else {
            heat.fast_path_against_floor(0.85, what, report)?;
        }
        heat.against(Contender::Nftables, 1.0, what, report)?;
        heat.direct_against_floor(what, report)?;
    }
    Ok(())
}

pub fn node_ports(testbed: &Testbed, rounds: usize, report: &mut Report) -> Result<()> {
    progress("Timing NodePort connections");
    let outsider: Host = testbed.cluster.outsider("outsider")?;
    let mut lanes = Vec::new();
    for station in &testbed.stations {
        let (node, server) = (testbed.node(station), station.servers[0].address());
        let address = match &station.single {
            Some(spec) => spec.node_port(node, 80)[0].address,
            None => outsider.route([server.ip()], node).map(|()| server)?,
        };
        let label = station.contender.label().into();
        lanes.push(Lane {
            label,
            station,
            client: &outsider,
            addresses: vec![address],
        });
    }
    let what = "A whole NodePort connection";
    let heat = Heat::run(Workload::Connection, lanes, rounds)?;
    report.table(heat.table("node-port", what.into()))?;
    let title = "NodePort connections on one core";
    report.table(rates(
        &heat,
        "node-port-rate",
        title,
        "a second",
        |micros| 1e6 / micros,
    ))?;
    heat.against(Contender::Nftables, 1.0, what, report)
}

/// Rates come from the mean time in each round, so that slow operations count in full.
fn rates(heat: &Heat, id: &str, title: &str, unit: &'static str, rate: fn(f64) -> f64) -> Table {
    let mut table = Table::new(id, format!("{title}, where more is better"), unit);
    for (label, series) in &heat.0 {
        let means = series
            .0
            .iter()
            .map(|round| round.iter().sum::<f64>() / round.len() as f64);
        table.add_value(label, rate(Series::of(means).median()));
    }
    table
}
