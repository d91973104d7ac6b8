//! `top`: samples of the counters, at an interval.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, ensure};
use proxy_common::counters::{BackendCounters, PortCounters};
use proxy_common::net::{TCP, UDP};
use proxy_common::service::{MemberKey, ServicePortId, Set};
use proxy_console::options::Top;
use proxy_console::sample::{Backend, Sample, Service, Traffic};
use proxy_console::top::Update;

use super::access::open_maps;
use super::catalog::{self, Port};
use super::output::Output;
use super::pods::Pods;
use super::selector::Selector;
use crate::admin::{self, Question};
use crate::datapath::connections::{self, Connection};
use crate::datapath::{Maps, counters};

pub fn run(pin_dir: &Path, selector: Option<Selector>, options: Top, output: Output) -> Result<()> {
    let maps = open_maps(pin_dir)?;
    maps.require_node_namespace()?;
    ensure!(
        maps.settings()?.keeps_counters != 0,
        "the agent counts no connections: it runs with --service-metrics=false"
    );
    if let Some(selector) = &selector {
        let is_known = !catalog::ports(&maps, Some(selector))?.is_empty();
        ensure!(is_known, "no Service in the kernel matches {selector}");
    }
    let with_backends = selector.is_some();
    let mut sampler = Sampler {
        pin_dir: pin_dir.into(),
        selector,
        shown: HashSet::new(),
        last: Reading::take(&maps)?,
    };
    let (sender, updates) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || {
        for _ in 0..options.count.unwrap_or(u64::MAX) {
            std::thread::sleep(options.interval);
            match sampler.next() {
                Ok(sample) => drop(sender.send(Update::Sample(sample))),
                Err(error) => {
                    let problem = format!("{error:#}");
                    return drop(sender.send(Update::Failed {
                        node: None,
                        problem,
                    }));
                }
            }
        }
    })?;
    proxy_console::top::show(&updates, options, output.format, with_backends)
}

/// The counters at one moment.
struct Reading {
    time: Instant,
    ports: HashMap<ServicePortId, PortCounters>,
    backends: HashMap<MemberKey, BackendCounters>,
}

impl Reading {
    fn take(maps: &Maps) -> Result<Self> {
        let (time, ports) = (Instant::now(), maps.port_counters.entries()?);
        let mut backends = HashMap::new();
        for (key, _) in maps.backend_counters.entries()? {
            let is_udp = (maps.members.get(&key)?).is_some_and(|member| member.protocol == UDP);
            backends
                .extend(counters::of_backend(maps, key, is_udp)?.map(|counters| (key, counters)));
        }
        Ok(Self {
            time,
            ports: ports.into_iter().collect(),
            backends,
        })
    }
}

/// What has been added to the counters between two readings.
struct Interval<'a>(&'a Reading, &'a Reading);

impl Interval<'_> {
    fn seconds(&self) -> f64 {
        (self.1.time - self.0.time).as_secs_f64()
    }

    /// An entry that is smaller than before has been made anew.
    fn added<const N: usize, T: Copy + Default>(
        pair: [Option<&T>; 2],
        counts: impl Fn(T) -> [u64; N],
    ) -> [f64; N] {
        let [before, after] = pair.map(|counters| counts(counters.copied().unwrap_or_default()));
        std::array::from_fn(|at| after[at].checked_sub(before[at]).unwrap_or(after[at]) as f64)
    }

    fn of_port(&self, id: ServicePortId) -> Traffic {
        let pair = [self.0, self.1].map(|reading| reading.ports.get(&id));
        let [ok, refused, timeout, dropped] =
            Self::added(pair, |counters| counters.endings).map(|count| count / self.seconds());
        let [retries, timed, micros] = Self::added(pair, |counters| {
            [
                counters.retries,
                counters.handshakes.iter().sum(),
                counters.handshake_micros,
            ]
        });
        Traffic {
            ok,
            refused,
            timeout,
            dropped,
            retries: retries / self.seconds(),
            open: 0,
            handshake_ms: (timed > 0.0).then(|| micros / timed / 1000.0),
        }
    }

    fn of_backend(&self, key: MemberKey, protocol: u8) -> Traffic {
        let pair = [self.0, self.1].map(|reading| reading.backends.get(&key));
        let [accepted, refused, unreachable, silent] =
            Self::added(pair, |counters| counters.replies);
        let [micros] = Self::added(pair, |counters| [counters.handshake_micros]);
        // A UDP flow that is refused has already counted as accepted.
        let ok = if protocol == UDP {
            (accepted - refused).max(0.0)
        } else {
            accepted
        };
        Traffic {
            ok: ok / self.seconds(),
            refused: (refused + unreachable) / self.seconds(),
            timeout: silent / self.seconds(),
            handshake_ms: (protocol == TCP && accepted > 0.0).then(|| micros / accepted / 1000.0),
            ..Traffic::default()
        }
    }
}

struct Sampler {
    pin_dir: PathBuf,
    selector: Option<Selector>,
    /// A port that has been in use keeps its row.
    shown: HashSet<ServicePortId>,
    last: Reading,
}

/// Open connections by backend.
type Open = HashMap<SocketAddr, u64>;

impl Sampler {
    fn next(&mut self) -> Result<Sample> {
        // The agent replaces a table that it outgrows.
        let maps = &Maps::open(&self.pin_dir)?;
        let last = std::mem::replace(&mut self.last, Reading::take(maps)?);
        let interval = Interval(&last, &self.last);
        let mut open = HashMap::<_, Open>::new();
        let mut count = |found: Connection| {
            if found.is_open_to_a_service() {
                *open
                    .entry(found.service_port)
                    .or_default()
                    .entry(found.backend())
                    .or_default() += 1;
            }
        };
        connections::scan_tc(maps, &mut count)?;
        connections::scan_conntrack(maps, count)?;
        let changed =
            (self.last.ports.iter()).filter(|(id, counters)| last.ports.get(id) != Some(counters));
        self.shown
            .extend(changed.map(|(id, _)| id).chain(open.keys()));

        let mut ports = catalog::ports(maps, self.selector.as_ref())?;
        ports.retain(|port| self.selector.is_some() || self.shown.contains(&port.id));
        let pods = Pods::of(&self.pin_dir, ports.iter().map(|port| &port.label));
        let ejected = HashSet::from_iter(maps.ejected_backends()?.into_iter().map(|(key, _)| key));
        let row = |port: &Port| {
            row(
                maps,
                port,
                &interval,
                &open.remove(&port.id).unwrap_or_default(),
                &pods,
                &ejected,
            )
        };
        Ok(Sample {
            time: format!("{:.0}", jiff::Timestamp::now()),
            node: (admin::ask(&self.pin_dir, &Question::default()).ok()).map(|answer| answer.node),
            seconds: interval.seconds(),
            services: ports.iter().map(row).collect::<Result<_>>()?,
        })
    }
}

fn row(
    maps: &Maps,
    port: &Port,
    interval: &Interval,
    open: &Open,
    pods: &Pods,
    ejected: &HashSet<MemberKey>,
) -> Result<Service> {
    let mut addresses = BTreeSet::from_iter(open.keys().copied());
    for set in Set::ALL {
        addresses.extend(catalog::backends(maps, &port.frontends[0].1, *set)?.into_keys());
    }
    let backend = |address: SocketAddr| {
        let (key, pod) = (
            catalog::member(port.id, address),
            pods.get(&port.label, address.ip()),
        );
        Backend {
            address,
            pod: pod.and_then(|pod| pod.name.clone()),
            node: pod.and_then(|pod| pod.node.clone()),
            ejected: ejected.contains(&key),
            traffic: Traffic {
                open: open.get(&address).copied().unwrap_or(0),
                ..interval.of_backend(key, port.protocol)
            },
        }
    };
    Ok(Service {
        service: port.label.to_string(),
        protocol: catalog::protocol_name(port.protocol).into(),
        traffic: Traffic {
            open: open.values().sum(),
            ..interval.of_port(port.id)
        },
        backends: addresses.into_iter().map(backend).collect(),
    })
}
