//! What traffic that isn't a Service's pays while the flow table is full.

use std::net::{Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, ensure};

use crate::report::{Report, progress};
use crate::testbed::{Contender, Station, Testbed};
use crate::traffic::{DIRECT, Heat};
use crate::workload::{Lane, Workload, udp_exchange};

/// A connection looks at one bucket, so a small table costs it what a large one would.
const FLOWS: u16 = 4096;
const OVERFLOWS: &str = "ebpf_proxy_flow_table_overflows_total";

pub fn run(testbed: &Testbed, rounds: usize, report: &mut Report) -> Result<()> {
    progress("Timing direct traffic beside a full flow table");
    let ours = testbed.ours()?;
    let node = testbed.node(ours);
    node.uninstall()?;
    node.start_proxy((Contender::Ours.proxy()).with_flags(&[&format!("--max-flows={FLOWS}")]))?;
    node.wait_until_ready()?;
    fill(ours)?;
    ensure!(
        node.metric(OVERFLOWS)? >= f64::from(2 * FLOWS),
        "the table didn't fill"
    );

    for (workload, id, what) in [
        (Workload::TcpExchange, "tcp-full-table", "TCP"),
        (Workload::UdpExchange, "udp-full-table", "UDP"),
    ] {
        let floor = &testbed.stations[0];
        let lanes =
            [(floor.contender.label(), floor), (DIRECT, ours)].map(|(label, station)| Lane {
                label: label.into(),
                station,
                client: &station.client,
                addresses: vec![station.servers[1].address()],
            });
        let what = format!("{what} request and response beside a full flow table");
        let heat = Heat::run(workload, lanes.into(), rounds)?;
        report.table(heat.table(id, what.clone()))?;
        heat.direct_against_floor(&what, report)?;
    }
    Ok(())
}

/// Opens four times as many flows as fit, which leaves hardly a bucket with room. They last 30 s.
fn fill(station: &Station) -> Result<()> {
    let service = station.single.as_ref().context("no Service")?;
    let address = service.cluster_ip(80)[0].address;
    station.client.enter(|| {
        (1024..1024 + 4 * FLOWS).try_for_each(|port| {
            let client = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
            client.connect(address)?;
            client.set_read_timeout(Some(lab::PATIENCE))?;
            udp_exchange(&client, &station.servers[0].udp)
        })
    })
}
