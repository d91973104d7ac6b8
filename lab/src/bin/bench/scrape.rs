//! What scraping the series of many used Services costs a change.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Source, meanwhile};

use crate::control::{Latency, Movers};
use crate::options::Options;
use crate::report::{MIB, Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Testbed};

const ROUNDS: usize = 4;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let count = options.services();
    progress(&format!(
        "Using {count} Services, and scraping their series"
    ));
    let testbed = Testbed::build(&[Contender::Ours], 2, options.cni(), Source::Kubernetes)?;
    let (cluster, station) = (&testbed.cluster, testbed.ours()?);
    let mut specs = Vec::from_iter((0..count).map(|_| cluster.filler_service()));
    for spec in &mut specs {
        spec.endpoints([station.servers[0].endpoint()]);
    }
    cluster.add_in_bulk(&specs)?;
    let movers = Movers::create(&testbed, station, options.changes())?;
    testbed.start_proxy(station)?;
    let node = testbed.node(station);
    station.client.enter(|| {
        let mut addresses = specs.iter().map(|spec| spec.cluster_ip(80)[0].address);
        addresses.try_for_each(|address| station.reached(address).map(drop))
    })?;
    let page = node.metrics()?;
    let used = page.matches("result=\"ok\"").count();
    ensure!(used >= count, "only {used} Services have series");

    let (mut quiet, mut scraped, mut times) = (Latency::default(), Latency::default(), Vec::new());
    let scrape = || {
        let start = Instant::now();
        node.metrics().map(|_| start.elapsed().as_secs_f64() * 1e3)
    };
    for _ in 0..ROUNDS {
        quiet.extend(movers.move_to(&testbed, 1)?);
        let change = || {
            movers
                .move_to(&testbed, 0)
                .map(|latency| scraped.extend(latency))
        };
        times.extend(meanwhile(Duration::ZERO, scrape, change)?);
    }
    let times = Series::of(times.into_iter().collect::<Result<Vec<_>>>()?);

    let title = format!(
        "A change among {count} used Services, whose metrics are {:.0} MiB",
        page.len() as f64 / MIB
    );
    let mut table = Table::new("scrape", title, "ms");
    table.add("with no scrape", &quiet.served, Some(&quiet.bare_watch));
    table.add(
        "during scrapes without pause",
        &scraped.served,
        Some(&scraped.bare_watch),
    );
    table.add("one scrape", &times, None);
    report.table(table)?;
    let [quiet, scraped] =
        [quiet, scraped].map(|latency| latency.served.ratio(&latency.bare_watch));
    report.target(
        "Change latency ÷ a bare watch, during scrapes ÷ with none",
        scraped / quiet,
        1.1,
    )
}
