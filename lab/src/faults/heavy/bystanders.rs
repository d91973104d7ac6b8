//! Times datagrams between two pods of one node, with no Service between them.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{Host, Node, PATIENCE};

/// Enough that some fall in each part of a table or a filter.
const FLOWS: usize = 200;

pub struct Bystanders {
    clients: Vec<UdpSocket>,
    server: UdpSocket,
}

impl Bystanders {
    pub fn on(node: &Node) -> Result<Self> {
        let bind = |pod: &Host| {
            let socket = UdpSocket::bind((pod.ips().v4, 0))?;
            socket.set_read_timeout(Some(PATIENCE))?;
            anyhow::Ok(socket)
        };
        let (from, to) = (node.pod("bystander")?, node.pod("bystander")?);
        let server = to.enter(|| bind(&to))?;
        let clients: Vec<_> = from.enter(|| (0..FLOWS).map(|_| bind(&from)).collect())?;
        for client in &clients {
            client.connect(server.local_addr()?)?;
        }
        Ok(Self { clients, server })
    }

    /// How many times as long these take as `others` do: the median over `rounds`.
    pub fn time_against(&self, others: &Self, rounds: usize) -> Result<f64> {
        let ratio = |_| Ok(self.time()?.div_duration_f64(others.time()?));
        let mut ratios = (0..rounds).map(ratio).collect::<Result<Vec<_>>>()?;
        ratios.sort_by(f64::total_cmp);
        Ok(ratios[ratios.len() / 2])
    }

    /// One round trip on each flow. One thread plays both ends, so no wake-up is timed.
    fn time(&self) -> Result<Duration> {
        let start = Instant::now();
        for client in &self.clients {
            client.send(b"?")?;
            let (_, source) = self.server.recv_from(&mut [0])?;
            self.server.send_to(b"!", source)?;
            client.recv(&mut [0])?;
        }
        Ok(start.elapsed())
    }
}
