//! What a node spends on one outside packet for a backend on another node.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use lab::fixtures::finish_checksums;
use lab::sys;
use lab::{Family, Host, Kind, Source, eventually, in_parallel};

use crate::options::Options;
use crate::report::{Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Testbed};
use crate::workload::{Lane, Workload, race};

const SERVICES: usize = 100;
const DROP_EVERYTHING: [sys::Instruction; 2] = [(0xb7, 0, 0, 0, 1), (0x95, 0, 0, 0, 0)];
const XDP: &str = "ebpf-proxy, direct server return in XDP";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    progress("Timing one forwarded packet");
    let wanted = [
        Contender::NoProxy,
        Contender::Ours,
        Contender::Xdp,
        Contender::Nftables,
    ];
    let testbed = Testbed::build(
        &options.among(&wanted),
        SERVICES,
        options.cni(),
        Source::Kubernetes,
    )?;
    let (cluster, far) = (&testbed.cluster, &testbed.stations[0]);
    let in_xdp = testbed.node(&testbed.stations[2]);
    in_xdp.set_switch_gro(true)?;
    in_parallel(&testbed.stations, |station| testbed.start_proxy(station))?;
    let sender = cluster.outsider("sender")?;
    finish_checksums(&sender)?;

    let sink = cluster.outsider("sink")?;
    let _listener = sink.enter(|| Ok(UdpSocket::bind("0.0.0.0:80")?))?;
    let lane = |label: &str, address| Lane {
        label: label.into(),
        station: far,
        client: &sender,
        addresses: vec![address],
    };
    let mut lanes = vec![lane("dropped in XDP", (sink.ips().v4, 80).into())];
    let mut ports = Vec::new();
    for (contender, label, forwarding) in [
        (Contender::Xdp, XDP, "dsr"),
        (
            Contender::Ours,
            "ebpf-proxy, direct server return in tc",
            "dsr",
        ),
        (Contender::Ours, "ebpf-proxy, masqueraded", "nat"),
        (Contender::Nftables, Contender::Nftables.label(), "nat"),
    ] {
        let Some(node) = testbed
            .station(contender)
            .map(|station| testbed.node(station))
        else {
            continue;
        };
        let service = cluster.service("balancer", |s| {
            (s.kind(Kind::LoadBalancer).families(&[Family::V4]))
                .annotation("ebpf-proxy/forwarding", forwarding)
                .endpoints([far.servers[0].endpoint()])
        })?;
        let address = service.keep().balancer(80)[0].address;
        sender.route([address.ip()], node)?;
        lanes.push(lane(label, address));
        ports.push(node.name());
    }
    ports.dedup();
    for station in &testbed.stations[1..3] {
        eventually(|| {
            let status = testbed.node(station).cli_text("status")?;
            ensure!(status.contains("direct server return on eth0"), "{status}");
            Ok(())
        })?;
    }
    // The switch drops and counts what the nodes send on, so that the far node costs nothing.
    cluster.fabric().nft(&format!(
        "table netdev sink {{
            counter sent {{}}
            chain ports {{
                type filter hook ingress devices = {{ {} }} priority 0
                meta l4proto udp counter name sent drop
            }}
        }}",
        ports.join(", ")
    ))?;
    let trial = race(Workload::Send, &lanes, 3)?;
    let (sent, timed) = (
        cluster.fabric().packets_in("netdev sink sent")?,
        trial[1..].iter().map(|series| series.samples().len()).sum(),
    );
    ensure!(
        sent >= timed,
        "only {sent} of {timed} packets were forwarded"
    );

    // Only now, when every neighbour is known. The switch would otherwise make a socket buffer
    // of each frame that XDP sends, which a network card doesn't.
    let _droppers = [
        drop_in_xdp(&sink, "eth0")?,
        drop_in_xdp(cluster.fabric(), in_xdp.name())?,
    ];
    let times = race(Workload::Send, &lanes, options.rounds())?;
    show(&lanes, &times, report)
}

fn drop_in_xdp(host: &Host, device: &str) -> Result<OwnedFd> {
    let link = host.ip(&format!("link show {device}"))?;
    let index = link.split(':').next().context("no index")?.parse()?;
    host.enter(|| {
        Ok(sys::attach(
            sys::XDP,
            sys::Target::Device(index),
            &DROP_EVERYTHING,
        )?)
    })
}

fn show(lanes: &[Lane], times: &[Series], report: &mut Report) -> Result<()> {
    let medians =
        |series: &Series| Vec::from_iter(series.0.iter().map(|round| crate::stats::median(round)));
    let above_drop = |series| {
        let rounds = medians(series).into_iter().zip(medians(&times[0]));
        Series::of(rounds.map(|(own, drop)| (own - drop) * 1e3))
    };
    let costs = Vec::from_iter(times[1..].iter().map(above_drop));
    let title = "Forwarding one outside packet, beyond what dropping it in XDP takes";
    let mut table = Table::new("forwarding", title, "ns");
    for (lane, cost) in lanes[1..].iter().zip(&costs) {
        table.add(&lane.label, cost, None);
    }
    report.table(table)?;
    match lanes.last().zip(costs.last()) {
        Some((peer, cost)) if peer.label == Contender::Nftables.label() => report.target(
            "Forwarding one packet in XDP ÷ kube-proxy nftables",
            costs[0].ratio(cost),
            0.3,
        ),
        _ => Ok(()),
    }
}
