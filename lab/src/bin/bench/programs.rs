//! The kernel programs one at a time: what the verifier went through, and the time per packet.
//!
//! Times come from `BPF_PROG_TEST_RUN` on the running agent's programs and maps. The kernel's own
//! statistics would have to be turned on for the whole machine.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::SchedClassifier;
use aya::{TestRun, TestRunOptions};
use lab::{Node, PATIENCE, Protocol, program};
use serde_json::Value;

use crate::report::{Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Testbed};
use crate::workload::{stay_on_one_cpu, udp_exchange};

const RUNS: u16 = 2000;
/// Where the addresses are in an Ethernet frame with an IPv4 packet.
const ADDRESSES: std::ops::Range<usize> = 26..34;

struct Case<'a> {
    program: &'static str,
    what: &'static str,
    /// The devices that the packet came in by, and that it is at.
    devices: [u32; 2],
    is_translated: bool,
    packet: &'a (dyn Fn(u16) -> Vec<u8> + Sync),
}

pub fn run(testbed: &Testbed, report: &mut Report) -> Result<()> {
    progress("Running the kernel programs on single packets");
    let station = testbed
        .station(Contender::TcPath)
        .context("no node for the tc path")?;
    let mut verified = Table::new(
        "verifier",
        "Instructions that the verifier went through",
        "instructions",
    );
    for (name, info) in testbed.node(testbed.ours()?).programs()? {
        let count = info
            .verified_instruction_count()
            .context("the kernel gives no count")?;
        verified.add_value(name, count.into());
    }
    report.table(verified)?;

    // A real exchange makes the flow that the packets below belong to.
    let (node, server) = (testbed.node(station), &station.servers[0]);
    let service = station
        .single
        .as_ref()
        .context("no Service")?
        .cluster_ip(80)[0]
        .address;
    let socket = station
        .client
        .enter(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
    socket.connect(service)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    udp_exchange(&socket, &server.udp)?;

    let [client, service, backend] = [
        v4(socket.local_addr()?)?,
        v4(service)?,
        v4(server.address())?,
    ];
    let near = device_index(node, &node.veth_of(&station.client))?;
    let far = device_index(node, &node.veth_of(&server.pod))?;
    // Below the ports that the client's own sockets take.
    let stranger = |run| SocketAddrV4::new(*client.ip(), 2000 + run);
    let unrelated = |_| frame(Protocol::Tcp, stranger(0), backend, ACK);
    let request = |_| frame(Protocol::Udp, client, service, 0);
    let forwarded = |_| frame(Protocol::Udp, client, backend, 0);
    let reply = |_| frame(Protocol::Udp, backend, client, 0);
    let opening = |run| frame(Protocol::Tcp, stranger(run), service, SYN);
    let case = |program, what, devices, is_translated, packet| Case {
        program,
        what,
        devices,
        is_translated,
        packet,
    };
    let cases = [
        case(
            "proxy_ingress",
            "not a Service's",
            [near, near],
            false,
            &unrelated as &(dyn Fn(u16) -> Vec<u8> + Sync),
        ),
        case(
            "proxy_egress",
            "not a Service's",
            [near, far],
            false,
            &unrelated,
        ),
        case(
            "proxy_ingress",
            "a request, translated",
            [near, near],
            true,
            &request,
        ),
        case(
            "proxy_egress",
            "that request, leaving",
            [near, far],
            false,
            &forwarded,
        ),
        case(
            "proxy_ingress",
            "its reply, arriving",
            [far, far],
            false,
            &reply,
        ),
        case(
            "proxy_egress",
            "its reply, translated back",
            [far, near],
            true,
            &reply,
        ),
        case(
            "proxy_ingress",
            "a SYN that opens a flow",
            [near, near],
            true,
            &opening,
        ),
    ];
    let mut times = Table::new(
        "programs",
        "Time per packet, with two clock readings in it",
        "ns",
    );
    for case in cases {
        let label = format!("{}: {}", case.program, case.what);
        let series = node.enter(|| time(node, &case)).context(label.clone())?;
        times.add(label, &series, None);
    }
    report.table(times)
}

/// A program may rewrite its packet, so each run gets a fresh one and a call of its own.
fn time(node: &Node, case: &Case) -> Result<Series> {
    stay_on_one_cpu()?;
    let info = node
        .programs()?
        .remove(case.program)
        .context("the program is not loaded")?;
    let program = SchedClassifier::from_program_info(info, case.program.into())?;
    // `struct __sk_buff`, as far as `ingress_ifindex` and `ifindex`.
    let context = [&[0; 36][..], &case.devices.map(u32::to_ne_bytes).concat()].concat();
    let mut times = Vec::new();
    for run in 0..RUNS {
        let (packet, mut out) = ((case.packet)(run), [0; 256]);
        let result = program.test_run(TestRunOptions {
            data_in: Some(&packet),
            data_out: Some(&mut out),
            ctx_in: Some(&context),
            repeat: 1,
            ..TestRunOptions::new()
        })?;
        let was_translated = out[ADDRESSES] != packet[ADDRESSES];
        ensure!(
            was_translated == case.is_translated,
            "the packet took another path"
        );
        times.push(result.duration.as_nanos() as f64);
    }
    Ok(Series::of(times))
}

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// Checksums are left zero: the programs adjust them without checking them.
fn frame(protocol: Protocol, from: SocketAddrV4, to: SocketAddrV4, tcp_flags: u8) -> Vec<u8> {
    let (number, after_ports): (u8, &[u8]) = match protocol {
        Protocol::Tcp => (
            6,
            &[
                0, 0, 0, 1, 0, 0, 0, 0, 0x50, tcp_flags, 0xff, 0xff, 0, 0, 0, 0,
            ],
        ),
        _ => (17, &[0, 12, 0xff, 0xff, 0, 0, 0, 0]),
    };
    let length = 24 + after_ports.len() as u8;
    [
        &[0xee; 6][..],
        &[2, 0, 0, 0, 0, 2, 0x08, 0x00],
        &[0x45, 0, 0, length, 0, 0, 0x40, 0, 64, number, 0, 0],
        &from.ip().octets(),
        &to.ip().octets(),
        &from.port().to_be_bytes(),
        &to.port().to_be_bytes(),
        after_ports,
    ]
    .concat()
}

fn v4(address: SocketAddr) -> Result<SocketAddrV4> {
    match address {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => bail!("{address} is not IPv4"),
    }
}

fn device_index(node: &Node, device: &str) -> Result<u32> {
    let shown = node.run(program("ip")?.args(["-json", "link", "show", device]))?;
    Ok(serde_json::from_value(
        serde_json::from_str::<Value>(&shown)?[0]["ifindex"].take(),
    )?)
}
