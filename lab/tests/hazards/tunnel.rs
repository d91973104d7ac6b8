//! A link between two tun devices, as a VPN makes it, that can mistreat packets on the way.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::thread;

use anyhow::Result;
use lab::fixtures::{assign, new_subnet};
use lab::sys;
use lab::{Cluster, Host};
use nix::poll::{PollFd, PollFlags, poll};

/// The most packets that the link holds back.
const BATCH: usize = 32;
/// It lets them go after this many milliseconds without another.
const LULL: u8 = 2;

#[derive(Clone, Copy)]
pub enum Weather {
    Calm,
    /// Packets that are sent together arrive last first.
    Reversed,
    /// They are delayed and shuffled, and some are lost or repeated.
    Stormy,
}

pub struct Tunnel {
    /// The first node, by its address in the tunnel.
    pub near: Host,
    /// A machine outside the cluster, likewise.
    pub far: Host,
    _stop: PipeWriter,
}

impl Tunnel {
    pub fn dig(c: &Cluster, weather: Weather) -> Result<Self> {
        let [near_ips, far_ips] = new_subnet();
        let device = format!("tun{}", near_ips.v4.octets()[2]);
        let (near, far) = (c.node(0), c.outsider("far")?);
        let ends = [near, &far].map(|host| host.enter(|| Ok(sys::open_tun(&device)?)));
        let [Ok(one), Ok(other)] = ends else {
            anyhow::bail!("making tun devices: {ends:?}");
        };
        let (stop_signal, stop) = io::pipe()?;
        for (from, to) in [(one.try_clone()?, other.try_clone()?), (other, one)] {
            let stop_signal = stop_signal.try_clone()?;
            thread::spawn(move || carry(from, to, weather, &stop_signal));
        }
        let (near, far) = (
            assign(near, &device, near_ips)?,
            assign(&far, &device, far_ips)?,
        );
        far.ip(&format!(
            "route replace default dev {device}\nroute replace ::/0 dev {device}"
        ))?;
        c.settle()?;
        Ok(Self {
            near,
            far,
            _stop: stop,
        })
    }
}

fn carry(
    mut from: File,
    mut to: File,
    weather: Weather,
    stop_signal: &PipeReader,
) -> io::Result<()> {
    let (mut held, mut buffer) = (Vec::new(), [0; 1500]);
    let mut rng = fastrand::Rng::with_seed(1);
    loop {
        let mut watched =
            [stop_signal.as_fd(), from.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let is_lull = poll(&mut watched, (!held.is_empty()).then_some(LULL))? == 0;
        if watched[0].any() == Some(true) {
            return Ok(());
        }
        if !is_lull {
            let length = from.read(&mut buffer)?;
            held.push(buffer[..length].to_vec());
        }
        match weather {
            Weather::Calm => {}
            _ if !is_lull && held.len() < BATCH => continue,
            Weather::Reversed => held.reverse(),
            Weather::Stormy if held.len() > 4 => {
                rng.shuffle(&mut held);
                held.push(held[0].clone());
                if rng.u8(..8) == 0 {
                    held.swap_remove(1);
                }
            }
            Weather::Stormy => {}
        }
        for packet in held.drain(..) {
            // Until the other end is up, packets are lost.
            let _ = to.write(&packet);
        }
    }
}
