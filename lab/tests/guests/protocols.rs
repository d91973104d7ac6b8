//! Protocols that only conntrack can translate.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;

use anyhow::{Context, Result, ensure};
use lab::{Backend, Endpoint, Host, Kind, PATIENCE, Target, sctp, tcp, udp};
use socket2::Socket;

use crate::testbed::{Testbed, run};

const TFTP_PORT: u16 = 69;
const READ_REQUEST: &[u8] = b"\0\x01boot.img\0octet\0";
/// A full block and a short one, which ends the file.
const BLOCK_SIZES: [usize; 2] = [512, 100];

pub fn sctp_to_a_cluster_ip_and_a_node_port(t: &Testbed) -> Result<()> {
    let _servers = [SctpServer::start(&t.near)?, SctpServer::start(&t.far)?];
    let mut service = t.cluster.service("signalling", |s| {
        s.kind(Kind::NodePort)
            .ports([tcp(3868), sctp(3868)])
            .backends(t.backends())
    })?;
    let cluster_ip = service.cluster_ip(3868).over_sctp();
    let node_port = service.node_port(t.a(), 3868).over_sctp();

    t.pod.reaches(&cluster_ip, t.backends())?.seen_as(&t.pod)?;
    t.near.reaches(&cluster_ip, t.backends())?;
    t.a().reaches(&cluster_ip, t.backends())?;
    t.outsider
        .reaches(&node_port, t.backends())?
        .not_seen_as(&t.outsider)?;

    service.change(|s| s.backends([&t.far]))?;
    let mut open = t.pod.connect(cluster_ip[0])?;
    open.reaches(&t.far)?;
    service.change(|s| s.backends([&t.near]))?;
    t.pod.reaches(&cluster_ip, [&t.near])?;
    t.outsider.reaches(&node_port, [&t.near])?;
    open.reaches(&t.far)?;

    // SCTP takes a refusal by ICMP as a soft error, and keeps trying.
    service.change(|s| s.backends([]))?;
    t.pod.cannot_reach(&cluster_ip)?;
    t.outsider.cannot_reach(&node_port)
}

/// Answers over SCTP as `backend` does over TCP, until it is dropped.
struct SctpServer(Vec<Socket>);

impl SctpServer {
    fn start(backend: &Backend) -> Result<Self> {
        let mut listeners = Vec::new();
        for target in backend.direct().over_sctp() {
            let listener = backend.socket(target)?;
            listener.bind(&target.address.into())?;
            listener.listen(64)?;
            listeners.push(listener.try_clone()?);
            let name = backend.name().to_owned();
            thread::spawn(move || {
                while let Ok((stream, source)) = listener.accept() {
                    let source = source.as_socket().map(|source| source.to_string());
                    let heading = format!("{name} {}", source.unwrap_or_default());
                    thread::spawn(move || {
                        for line in BufReader::new(&stream).lines() {
                            (&stream).write_all(format!("{heading} {}\n", line?).as_bytes())?;
                        }
                        std::io::Result::Ok(())
                    });
                }
            });
        }
        Ok(Self(listeners))
    }
}

impl Drop for SctpServer {
    fn drop(&mut self) {
        for listener in &self.0 {
            // SCTP has no `shutdown` for a listener. A backlog of zero closes it.
            let _ = listener.listen(0);
        }
    }
}

/// A TFTP server answers from a new port. Only the helper ties that answer to the request.
pub fn tftp_data_comes_from_the_service_address(t: &Testbed) -> Result<()> {
    run(t.a(), "modprobe nf_nat_tftp")?;
    let set_helper = |action| {
        for iptables in ["iptables", "ip6tables"] {
            for chain in ["PREROUTING", "OUTPUT"] {
                let rule = format!("-p udp --dport {TFTP_PORT} -j CT --helper tftp");
                run(t.a(), &format!("{iptables} -t raw {action} {chain} {rule}"))?;
            }
        }
        anyhow::Ok(())
    };
    set_helper("-A")?;

    let mut service = t
        .cluster
        .service_nowait("tftp", |s| s.ports([udp(TFTP_PORT)]))?;
    for server in t.backends() {
        service.change(|s| s.endpoints([Endpoint::at(server, TFTP_PORT)]))?;
        for client in [&t.pod, t.a()] {
            for target in service.cluster_ip(TFTP_PORT) {
                transfer(client, target, server).with_context(|| {
                    format!("{client} to {target}, served by {}", server.name())
                })?;
            }
        }
    }
    set_helper("-D")
}

/// Plays both sides of one TFTP read.
fn transfer(client: &Host, service: Target, server: &Host) -> Result<()> {
    let bind = |host: &Host, ip: IpAddr, port| {
        let socket = host.enter(|| Ok(UdpSocket::bind((ip, port))?))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        anyhow::Ok(socket)
    };
    let receive = |socket: &UdpSocket, what: &str| -> Result<(Vec<u8>, SocketAddr)> {
        let mut buffer = [0; 1024];
        let received = socket.recv_from(&mut buffer);
        let (length, source) = received.with_context(|| format!("no {what} came"))?;
        Ok((buffer[..length].into(), source))
    };
    let server_ip = server.ips().of(service.family());
    let (listener, sender) = (
        bind(server, server_ip, TFTP_PORT)?,
        bind(server, server_ip, 0)?,
    );
    let reader = UdpSocket::from(client.socket(service)?);
    reader.set_read_timeout(Some(PATIENCE))?;

    reader.send_to(READ_REQUEST, service.address)?;
    let (request, requester) = receive(&listener, "request")?;
    ensure!(request == READ_REQUEST);
    for (number, size) in (1..).zip(BLOCK_SIZES) {
        let block = [vec![0, 3, 0, number], vec![number; size]].concat();
        sender.send_to(&block, requester)?;
        let (data, source) = receive(&reader, "data")?;
        ensure!(data == block, "block {number} was damaged");
        ensure!(
            source.ip() == service.address.ip(),
            "data came from {source}"
        );

        let acknowledgement = [0, 4, 0, number];
        reader.send_to(&acknowledgement, source)?;
        let received = receive(&sender, "acknowledgement")?;
        ensure!(
            received == (acknowledgement.into(), requester),
            "{received:?}"
        );
    }
    Ok(())
}
