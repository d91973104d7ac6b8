//! How fast proxies start and follow changes, against what the API server alone takes.

use std::io::{self, BufRead, BufReader};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{ControlPlane, Family, PATIENCE, Spec, in_parallel, tcp};

use crate::stats::Series;
use crate::testbed::{Station, Testbed};

const SERVICES: &str = "/api/v1/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const BETWEEN_CHANGES: Duration = Duration::from_millis(50);
const LONGEST_CHANGE: Duration = Duration::from_secs(300);

/// The times to download both lists and to start the station's proxy, taken in turns, in seconds.
pub fn starts(testbed: &Testbed, station: &Station, count: usize) -> Result<(Series, Series)> {
    let (mut floor, mut own) = (Vec::new(), Vec::new());
    let api = testbed.cluster.control_plane()?;
    download_lists(api)?;
    for _ in 0..count {
        floor.push(download_lists(api)?.as_secs_f64());
        own.push(testbed.start_proxy(station)?.as_secs_f64());
    }
    Ok((Series::of(floor), Series::of(own)))
}

/// Both at once, from the server's cache, and thrown away unparsed.
fn download_lists(api: &ControlPlane) -> Result<Duration> {
    let start = Instant::now();
    in_parallel([SERVICES, SLICES], |path| {
        let (status, mut body) = api.stream(&format!("{path}?resourceVersion=0"))?;
        ensure!(status == 200, "listing {path} gave {status}");
        Ok(io::copy(&mut body, &mut io::sink())?)
    })?;
    Ok(start.elapsed())
}

/// Services with one endpoint, which moves between a station's first two servers. Each change has
/// a Service of its own, since a slow proxy would never show one that the next had undone.
pub struct Movers<'a> {
    station: &'a Station,
    specs: Vec<Spec>,
}

/// In milliseconds from the start of each write.
#[derive(Default)]
pub struct Latency {
    pub bare_watch: Series,
    pub served: Series,
}

impl Latency {
    pub fn extend(&mut self, more: Self) {
        self.bare_watch.0.extend(more.bare_watch.0);
        self.served.0.extend(more.served.0);
    }
}

impl<'a> Movers<'a> {
    pub fn create(testbed: &Testbed, station: &'a Station, count: usize) -> Result<Self> {
        let create = |_| {
            let service = testbed.cluster.service_nowait("mover", |s| {
                s.families(&[Family::V4])
                    .ports([tcp(80)])
                    .endpoints([station.servers[0].endpoint()])
            });
            Ok(service?.keep())
        };
        Ok(Self {
            station,
            specs: (0..count).map(create).collect::<Result<_>>()?,
        })
    }

    /// Moves each endpoint to `server`, where it must not be already.
    pub fn move_to(&self, testbed: &Testbed, server: usize) -> Result<Latency> {
        let seen = bare_watch(testbed.cluster.control_plane()?, &self.specs)?;
        let (announce, announced) = mpsc::channel();
        thread::scope(|scope| {
            let client = &self.station.client;
            let served = scope.spawn(move || client.enter(move || self.chase(&announced, server)));
            let mut begun = Vec::new();
            for spec in &self.specs {
                let endpoint = self.station.servers[server].endpoint();
                let slice = spec.clone().endpoints([endpoint]).objects().remove(1);
                let path = format!(
                    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{}",
                    slice["metadata"]["name"]
                        .as_str()
                        .context("a slice has no name")?
                );
                let start = Instant::now();
                announce.send(start)?;
                let (status, body) = testbed
                    .cluster
                    .control_plane()?
                    .request("PUT", &path, &slice)?;
                ensure!(status == 200, "{path} gave {status}: {body}");
                begun.push(start);
                thread::sleep(BETWEEN_CHANGES.saturating_sub(start.elapsed()));
            }
            drop(announce);
            let served = served.join().ok().context("the client panicked")??;
            let seen = begun.iter().map(|_| seen.recv_timeout(PATIENCE));
            let seen = seen
                .collect::<Result<Vec<_>, _>>()
                .context("the bare watch missed a change")?;
            let since_begun = |ends: Vec<Instant>| {
                Series::of(
                    ends.iter()
                        .zip(&begun)
                        .map(|(end, start)| (*end - *start).as_secs_f64() * 1e3),
                )
            };
            Ok(Latency {
                bare_watch: since_begun(seen),
                served: since_begun(served),
            })
        })
    }

    /// Connects to each announced Service until it leads to `server`, and notes when it first did.
    fn chase(&self, announced: &Receiver<Instant>, server: usize) -> Result<Vec<Instant>> {
        let mut served = Vec::new();
        for spec in &self.specs {
            // A proxy applies changes in order, so only the oldest outstanding one is tried.
            let start = match announced.recv_timeout(LONGEST_CHANGE) {
                Err(RecvTimeoutError::Disconnected) => break,
                other => other?,
            };
            let address = spec.cluster_ip(80)[0].address;
            while self.station.reached(address)? != Some(server) {
                ensure!(start.elapsed() < LONGEST_CHANGE, "{address} never moved");
                thread::sleep((start.elapsed() / 50).max(Duration::from_micros(150)));
            }
            served.push(Instant::now());
        }
        Ok(served)
    }
}

/// Reports when a watch that parses nothing hears of a change to each of `specs` in turn.
fn bare_watch(api: &ControlPlane, specs: &[Spec]) -> Result<Receiver<Instant>> {
    let list = api.get(&format!("{SLICES}?limit=1"))?;
    let version = list["metadata"]["resourceVersion"]
        .as_str()
        .context("a list has no version")?;
    let (_, body) = api.stream(&format!("{SLICES}?watch=true&resourceVersion={version}"))?;
    let names: Vec<_> = specs
        .iter()
        .map(|spec| format!("\"{}\"", spec.name))
        .collect();
    let (report, reports) = mpsc::channel();
    thread::spawn(move || {
        let mut events = BufReader::new(body).lines().map_while(Result::ok);
        for name in names {
            if !events.any(|event| event.contains(&name)) || report.send(Instant::now()).is_err() {
                break;
            }
        }
    });
    Ok(reports)
}
