//! Timed operations on real sockets, in interleaved rounds.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Host, PATIENCE};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use crate::stats::Series;
use crate::testbed::Station;

const OPERATIONS_PER_ROUND: usize = 200;
/// Each turn starts with the caches that the lane before it left.
const WARM_UP: usize = 30;
/// The fast path leaves a flow's first packets alone, and then waits for the agent.
const SETTLING: Duration = Duration::from_millis(10);
const BULK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// The `connect()` call alone.
    Connect,
    /// A whole connection: connect, a byte each way, and close.
    Connection,
    /// A byte each way on an open connection.
    TcpExchange,
    UdpExchange,
    /// 64 KiB one way on an open connection.
    Bulk,
    /// One datagram, as far as it gets. The kernel forwards it before the call returns.
    Send,
}

/// A client, and the addresses at which it reaches a station's servers in turn.
pub struct Lane<'a> {
    pub label: String,
    pub station: &'a Station,
    pub client: &'a Host,
    pub addresses: Vec<SocketAddr>,
}

/// Gives each lane a short turn in each round, and returns their times in microseconds.
pub fn race(workload: Workload, lanes: &[Lane], rounds: usize) -> Result<Vec<Series>> {
    let mut results = vec![Series::default(); lanes.len()];
    for round in 0..rounds {
        // No lane always goes first, or always follows the same other.
        let mut order: Vec<_> = (0..lanes.len()).collect();
        order.rotate_left(round % lanes.len());
        if round % 2 == 1 {
            order.reverse();
        }
        for index in order {
            let lane = &lanes[index];
            let times = lane.client.enter(|| {
                stay_on_one_cpu()?;
                lane.take_turn(workload)
            });
            results[index].0.push(times.context(lane.label.clone())?);
        }
    }
    Ok(results)
}

pub fn stay_on_one_cpu() -> Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let last = (0..CpuSet::count()).rfind(|cpu| allowed.is_set(*cpu) == Ok(true));
    let mut only = CpuSet::new();
    only.set(last.context("no CPU is allowed")?)?;
    Ok(sched_setaffinity(this_thread, &only)?)
}

impl Lane<'_> {
    fn take_turn(&self, workload: Workload) -> Result<Vec<f64>> {
        let mut addresses = self.addresses.iter().copied().cycle();
        let mut next = || addresses.next().context("a lane has no address");
        match workload {
            Workload::Connect => repeat(|| Ok(self.open(next()?)?.connect_time)),
            Workload::Connection => repeat(|| {
                let address = next()?;
                timed(|| self.open(address)?.exchange())
            }),
            Workload::TcpExchange => {
                let mut pair = self.open(next()?)?;
                repeat_settled(|| timed(|| pair.exchange()))
            }
            Workload::Bulk => {
                let mut pair = self.open(next()?)?;
                pair.client.set_nonblocking(true)?;
                pair.server.set_nonblocking(true)?;
                let mut buffer = vec![0; BULK_BYTES];
                repeat_settled(|| timed(|| pair.pump(&mut buffer)))
            }
            Workload::UdpExchange => {
                let client = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
                let address = next()?;
                let servers = &self.station.servers;
                let server = servers.iter().find(|server| server.address() == address);
                let server = server.unwrap_or(&servers[0]);
                client.connect(address)?;
                client.set_read_timeout(Some(PATIENCE))?;
                repeat_settled(|| timed(|| udp_exchange(&client, &server.udp)))
            }
            Workload::Send => {
                let client = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
                client.connect(next()?)?;
                repeat(|| timed(|| Ok(client.send(&[0; 64]).map(drop)?)))
            }
        }
    }

    fn open(&self, address: SocketAddr) -> Result<Pair> {
        let client = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        // Closing with a reset leaves no port in TIME_WAIT, which would slow later rounds.
        client.set_linger(Some(Duration::ZERO))?;
        client.set_tcp_nodelay(true)?;
        client.set_write_timeout(Some(PATIENCE))?;
        client.set_read_timeout(Some(PATIENCE))?;
        let connect_time = timed(|| Ok(client.connect(&address.into())?))
            .with_context(|| format!("connecting to {address}"))?;
        let (_, server) = self.station.accept()?;
        server.set_read_timeout(Some(PATIENCE))?;
        Ok(Pair {
            client: client.into(),
            server,
            connect_time,
        })
    }
}

/// Both ends of a connection. The client's closes first.
struct Pair {
    client: TcpStream,
    server: TcpStream,
    connect_time: Duration,
}

impl Pair {
    fn exchange(&mut self) -> Result<()> {
        let mut byte = [0];
        self.client.write_all(&byte)?;
        self.server.read_exact(&mut byte)?;
        self.server.write_all(&byte)?;
        Ok(self.client.read_exact(&mut byte)?)
    }

    fn pump(&mut self, buffer: &mut [u8]) -> Result<()> {
        let moved = |result: std::io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            other => other,
        };
        let (mut sent, mut received) = (0, 0);
        let start = Instant::now();
        while received < buffer.len() {
            if sent < buffer.len() {
                sent += moved(self.client.write(&buffer[sent..]))?;
            }
            received += moved(self.server.read(buffer))?;
            ensure!(start.elapsed() < PATIENCE, "a transfer stalled");
        }
        Ok(())
    }
}

pub fn udp_exchange(client: &UdpSocket, server: &UdpSocket) -> Result<()> {
    let mut byte = [0];
    client.send(&byte)?;
    let (_, source) = server.recv_from(&mut byte)?;
    server.send_to(&byte, source)?;
    client.recv(&mut byte)?;
    Ok(())
}

fn timed(operation: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    operation()?;
    Ok(start.elapsed())
}

fn repeat_settled(mut operation: impl FnMut() -> Result<Duration>) -> Result<Vec<f64>> {
    repeat(&mut operation)?;
    std::thread::sleep(SETTLING);
    repeat(&mut operation)?;
    repeat(operation)
}

fn repeat(mut operation: impl FnMut() -> Result<Duration>) -> Result<Vec<f64>> {
    let times = (0..WARM_UP + OPERATIONS_PER_ROUND).map(|_| Ok(operation()?.as_secs_f64() * 1e6));
    Ok(times.collect::<Result<Vec<_>>>()?.split_off(WARM_UP))
}
