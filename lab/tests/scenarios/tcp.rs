//! Open TCP connections, which no change to a Service may cut.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Host, Kind, PATIENCE, scenario};
use socket2::{Domain, Protocol, Socket, Type};

use crate::ways::every_way_in;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(connections_outlive_their_endpoint_and_their_service),
        scenario!(conntrack_keeps_a_half_closed_connection_for_an_hour),
        scenario!(a_segment_outside_the_window_resets_nothing),
    ]
}

fn connections_outlive_their_endpoint_and_their_service(c: &Cluster) -> Result<()> {
    let (old, new) = (c.node(1).backend("old")?, c.node(0).backend("new")?);
    let mut web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&old]))?;
    let clients = every_way_in(c, &web)?.tcp();
    let mut downloads = clients.connect()?;
    downloads.reach(&old)?;

    web.change(|s| s.backends([&new]))?;
    clients.reach([&new])?;
    for (_, download) in &mut downloads.0 {
        download.echo(100_000, PATIENCE).answer()?;
    }
    downloads.reach(&old)?;

    web.change(|s| s.backends([]))?;
    downloads.reach(&old)?;
    web.delete()?;
    downloads.reach(&old)
}

/// The CNI's own NAT relies on this setting, which the proxy makes.
fn conntrack_keeps_a_half_closed_connection_for_an_hour(c: &Cluster) -> Result<()> {
    const SETTING: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait";
    let seconds = c.node(0).enter(|| Ok(fs::read_to_string(SETTING)?))?;
    ensure!(seconds.trim() == "3600", "the timeout is {seconds}");
    Ok(())
}

/// If such a segment reached the client untranslated, the client's reset would end the connection.
fn a_segment_outside_the_window_resets_nothing(c: &Cluster) -> Result<()> {
    let a = c.node(1).backend("a")?;
    let web = c.service("web", |s| s.kind(Kind::LoadBalancer).backends([&a]))?;
    let mut flows = every_way_in(c, &web)?.tcp().connect()?;

    for (_, flow) in &mut flows.0 {
        let client = flow.ask(PATIENCE).answer()?.source;
        let server = SocketAddr::new(a.ips().of(flow.target().family()), a.port());
        // Wherever the window is, at least one of these is far from it.
        for sequence in [0x4000_0000, 0xc000_0000] {
            send_out_of_window_ack(&a, server, client, sequence)?;
        }
    }
    flows.reach(&a)
}

fn send_out_of_window_ack(
    host: &Host,
    from: SocketAddr,
    to: SocketAddr,
    sequence: u32,
) -> Result<()> {
    const HEADER_WORDS_AND_ACK_FLAG: u16 = 0x5010;
    const CHECKSUM: std::ops::Range<usize> = 16..18;
    let mut segment = [
        &from.port().to_be_bytes()[..],
        &to.port().to_be_bytes(),
        &sequence.to_be_bytes(),
        &sequence.to_be_bytes(),
        &HEADER_WORDS_AND_ACK_FLAG.to_be_bytes(),
        &[0xff, 0xff, 0, 0, 0, 0],
    ]
    .concat();

    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let protocol_and_length = vec![0, 6, 0, segment.len() as u8];
    let covered = [
        octets(from),
        octets(to),
        protocol_and_length,
        segment.clone(),
    ]
    .concat();
    let sum: u32 = covered
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    segment[CHECKSUM].copy_from_slice(&(!(sum % 0xffff) as u16).to_be_bytes());

    let socket = host.enter(|| {
        Ok(Socket::new(
            Domain::for_address(to),
            Type::RAW,
            Some(Protocol::TCP),
        )?)
    })?;
    socket.send_to(&segment, &SocketAddr::new(to.ip(), 0).into())?;
    Ok(())
}
