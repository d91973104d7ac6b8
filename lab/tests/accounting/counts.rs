//! N connections raise the right series by exactly N.

use std::net::TcpListener;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData};
use lab::suite::Scenario;
use lab::{BACKEND_PORT, Cluster, Host, Kind, PATIENCE, Policy, Service, Spec, Target};
use lab::{in_parallel, scenario, tcp, within};

use crate::support::*;

/// Long enough for a client to send its SYN twice.
const TWO_SYNS: Duration = Duration::from_millis(1400);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(each_client_counts_once_whatever_its_result).when(on_each_path),
        scenario!(a_connection_that_succeeds_late_counts_only_as_ok).when(on_each_path),
        scenario!(series_come_with_use_and_go_with_the_service).when(on_one_path),
        scenario!(counts_go_on_across_a_restart)
            .when(on_each_path)
            .alone(),
        scenario!(ten_thousand_a_second_are_all_counted)
            .when(on_each_path)
            .alone(),
        scenario!(what_falls_outside_the_limit_is_counted)
            .when(on_one_path)
            .alone(),
        scenario!(the_flag_turns_it_off).when(on_one_path).alone(),
    ]
}

/// A NodePort Service for each of [`RESULTS`], with ten TCP ports.
struct Fates<'c> {
    services: [Service<'c>; 4],
    _pods: [Host; 3],
}

impl<'c> Fates<'c> {
    fn new(c: &'c Cluster, healthy: &Host) -> Result<Self> {
        let far = c.node(1);
        let pods = [
            far.crashed_pod("a")?,
            far.crashed_pod("b")?,
            far.silent_pod("c")?,
        ];
        let service = |name, pods: &[&Host], policy| {
            c.service_nowait(name, |s| {
                s.kind(Kind::NodePort).ports((80..90).map(tcp));
                s.endpoints(pods.iter().map(|pod| pod.listed()));
                s.internal_policy(policy).external_policy(policy)
            })
        };
        let services = [
            service("ok", &[healthy], Policy::Cluster)?,
            service("refused", &[&pods[0], &pods[1]], Policy::Cluster)?,
            service("timeout", &[&pods[2]], Policy::Cluster)?,
            service("dropped", &[healthy], Policy::Local)?,
        ];
        c.settle()?;
        Ok(Self {
            services,
            _pods: pods,
        })
    }

    fn each_has(&self, count: usize) -> Vec<(&Spec, [usize; 4])> {
        let only = |at| std::array::from_fn(|result| if result == at { count } else { 0 });
        (self.services.iter().enumerate())
            .map(|(at, service)| (&**service, only(at)))
            .collect()
    }
}

/// Connects to all at once, and gives up on each after `patience`.
fn try_all(
    client: &Host,
    targets: impl IntoIterator<Item = Target> + Send,
    patience: Duration,
) -> Result<()> {
    client.enter(|| in_parallel(targets, |target| client.probe_here(target, patience)).map(drop))
}

fn each_client_counts_once_whatever_its_result(c: &Cluster) -> Result<()> {
    let (node, a, crashed) = (
        c.node(0),
        c.node(1).backend("a")?,
        c.node(1).crashed_pod("crashed")?,
    );
    let fates = Fates::new(c, &a)?;
    let retried = c.service("retried", |s| {
        s.endpoints([a.endpoint(), crashed.listed()])
            .ports([tcp(80)])
    })?;
    let (empty, datagrams) = (
        c.service("empty", |s| s)?,
        c.service("udp", |s| s.backends([&a]))?,
    );
    let outsider = c.outsider("outsider")?;
    let insiders = [
        node.pod("pod")?,
        node.unhooked_pod("sandbox")?,
        node.host_network_pod("daemon"),
    ];
    in_parallel(&insiders, |client| {
        let targets = fates
            .services
            .iter()
            .flat_map(|service| service.cluster_ip(80));
        try_all(client, Vec::from_iter(targets), TWO_SYNS)?;
        (0..10).try_for_each(|_| try_all(client, retried.cluster_ip(80), PATIENCE))?;
        client.is_refused(empty.cluster_ip(80).tcp())?;
        try_all(client, datagrams.cluster_ip(80).udp(), PATIENCE)
    })?;
    let targets = fates
        .services
        .iter()
        .flat_map(|service| service.node_port(node, 80));
    try_all(&outsider, Vec::from_iter(targets), TWO_SYNS)?;

    let mut expected = fates.each_has(4 * 2);
    expected.extend([
        (&*retried, [60, 0, 0, 0]),
        (&*empty, [0, 6, 0, 0]),
        (&*datagrams, [6, 0, 0, 0]),
    ]);
    await_endings(c, &expected)?;
    let page = node.metrics()?;
    let of_retried = |name| sum(&page, name, &retried, "port=\"tcp-80\"");
    let found = ["retries_total", "handshake_seconds_count"].map(of_retried);
    ensure!(
        found == [Some(crashed.syns()? as f64), Some(60.0)],
        "{found:?}"
    );
    // Nothing more is counted later.
    sleep(Duration::from_secs(2));
    await_endings(c, &expected)
}

fn a_connection_that_succeeds_late_counts_only_as_ok(c: &Cluster) -> Result<()> {
    let pod = c.node(1).silent_pod("slow")?;
    let _server = pod.serve("slow", BACKEND_PORT)?;
    let web = c.service("web", |s| s.endpoints([pod.listed()]))?;
    let (client, target) = (c.node(0).pod("client")?, web.cluster_ip(80).tcp()[0]);
    in_parallel([true, false], |is_client| {
        if is_client {
            return client.probe(target, SETTLING)?.answer().map(drop);
        }
        sleep(Duration::from_millis(4500));
        pod.nft("delete table inet silence").map(drop)
    })?;
    await_endings(c, &[(&web, [1, 0, 0, 0])])?;
    let page = c.node(0).metrics()?;
    let buckets =
        ["le=\"2.5\"", "le=\"+Inf\""].map(|le| sum(&page, "handshake_seconds_bucket", &web, le));
    ensure!(buckets == [Some(0.0), Some(1.0)], "{buckets:?}");
    Ok(())
}

fn series_come_with_use_and_go_with_the_service(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let web = c.service("web", |s| s.backends([&a]).ports([tcp(80).named("")]))?;
    let open = |web: &Spec| {
        anyhow::Ok(sum(
            &node.metrics()?,
            "open_connections",
            web,
            "port=\"80\"",
        ))
    };
    ensure!(open(&web)?.is_none(), "an unused Service has series");
    let client = node.pod("client")?;
    let held = in_parallel(web.cluster_ip(80), |target| client.connect(target))?;
    ensure!(open(&web)? == Some(2.0), "{:?}", open(&web)?);
    drop(held);
    within(PATIENCE, || {
        ensure!(open(&web)? == Some(0.0));
        Ok(())
    })?;

    let ports = node.cli_json(&format!("services {}", web.name))?;
    let id: u64 = ports[0]["id"].as_str().context("no id")?.parse()?;
    let counters = counters(c)?;
    counters.get(&id, 0)?;
    let web = web.delete()?;
    ensure!(!node.metrics()?.contains(&format!("\"{}\"", web.name)));
    within(SETTLING, || {
        ensure!(counters.get(&id, 0).is_err(), "its entry stays");
        Ok(())
    })
}

fn counters(c: &Cluster) -> Result<HashMap<MapData, u64, [u64; 18]>> {
    let map = MapData::from_pin(c.node(0).pin("port_counters"))?;
    Ok(Map::HashMap(map).try_into()?)
}

fn counts_go_on_across_a_restart(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let (fates, client) = (Fates::new(c, &a)?, node.pod("client")?);
    let round = || {
        let targets = fates
            .services
            .iter()
            .flat_map(|service| service.cluster_ip(80));
        try_all(&client, Vec::from_iter(targets), TWO_SYNS)
    };
    round()?;
    node.kill_proxy();
    round()?;
    in_parallel([true, false], |starts| match starts {
        true => node
            .start_proxy(node.launch())
            .and_then(|()| node.wait_until_ready()),
        false => round(),
    })?;
    await_endings(c, &fates.each_has(3 * 2))
}

fn ten_thousand_a_second_are_all_counted(c: &Cluster) -> Result<()> {
    const COUNT: usize = 10_000;
    /// Two threads make 12,000 a second, if the machine keeps up.
    const TICK: Duration = Duration::from_millis(5);
    const PER_TICK: usize = 30;
    /// Among this many unanswered SYNs, two share a sequence number in about one run of thirty.
    /// The second is then counted as unknown.
    const MOST_UNKNOWN: usize = 4;
    const UNKNOWN: &str = "ebpf_proxy_service_uncounted_connections_total{reason=\"unknown\"}";
    let earlier = c.node(0).metric(UNKNOWN)?;
    let pod = c.node(1).pod("server")?;
    let listener = pod.enter(|| Ok(TcpListener::bind(("::", BACKEND_PORT))?))?;
    listener.set_nonblocking(true)?;
    let (fates, client) = (Fates::new(c, &pod)?, c.node(0).pod("client")?);
    for (service, result) in fates.services.iter().zip(RESULTS) {
        let targets = Vec::from_iter((80..90).flat_map(|port| service.cluster_ip(port)));
        let targets = Vec::from_iter(targets.into_iter().cycle().take(COUNT));
        let connect = |target: &Target| {
            let socket = client.socket_here(*target)?;
            socket.set_linger(Some(Duration::ZERO))?;
            if matches!(result, "ok" | "refused") {
                let connected = socket.connect_timeout(&target.address.into(), PATIENCE);
                ensure!(
                    connected.is_ok() == (result == "ok"),
                    "{result}: {connected:?}"
                );
                drop(listener.accept());
            } else {
                socket.set_nonblocking(true)?;
                drop(socket.connect(&target.address.into()));
            }
            Ok(())
        };
        let at_pace = |targets: &[Target]| {
            for batch in targets.chunks(PER_TICK) {
                let begun = Instant::now();
                batch.iter().try_for_each(connect)?;
                sleep(TICK.saturating_sub(begun.elapsed()));
            }
            Ok(())
        };
        let start = Instant::now();
        client.enter(|| in_parallel(targets.chunks(COUNT / 2), at_pace))?;
        let rate = COUNT as f64 / start.elapsed().as_secs_f64();
        eprintln!("{result}: {rate:.0} connections a second");
    }
    within(SETTLING, || {
        let page = c.node(0).metrics()?;
        let unknown = (c.node(0).metric(UNKNOWN)? - earlier) as usize;
        let found = fates.services.each_ref().map(|web| endings(&page, web));
        let mut missing = 0;
        for (at, counts) in found.iter().enumerate() {
            let (own, all) = (counts[at], counts.iter().sum::<usize>());
            ensure!(own == all && own <= COUNT, "{found:?}");
            missing += COUNT - own;
        }
        ensure!(
            missing <= unknown && unknown <= MOST_UNKNOWN,
            "{found:?}, with {unknown} unknown"
        );
        Ok(())
    })
}

fn what_falls_outside_the_limit_is_counted(c: &Cluster) -> Result<()> {
    const OUTSIDE: &str = "ebpf_proxy_service_uncounted_connections_total{reason=\"limit\"}";
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    let (web, client) = (c.service("web", |s| s.backends([&a]))?, node.pod("client")?);
    // The agent would sweep the made-up entries away.
    node.kill_proxy();
    let mut counters = counters(c)?;
    let filled = (1..40_000)
        .take_while(|id| counters.insert(id, [0; 18], 0).is_ok())
        .count();
    ensure!((32_000..=32_768).contains(&filled), "{filled}");
    for target in web.cluster_ip(80) {
        client.probe(target, PATIENCE)?.answer()?;
    }
    ensure!(node.cli_json("status")?["connections"]["counters_full"] == 4);
    node.start_proxy(node.launch())?;
    node.wait_until_ready()?;
    // The agent's test of its own datapath adds to it.
    ensure!(node.metric(OUTSIDE)? >= 4.0);
    (1..=filled as u64).for_each(|id| drop(counters.remove(&id)));
    Ok(())
}

fn the_flag_turns_it_off(c: &Cluster) -> Result<()> {
    let (node, a) = (c.node(0), c.node(1).backend("a")?);
    node.kill_proxy();
    node.start_proxy(node.launch().proxy.with_flags(&["--service-metrics=false"]))?;
    node.wait_until_ready()?;
    let web = c.service("web", |s| s.backends([&a]))?;
    let before = counters(c)?.keys().count();
    node.pod("client")?.reaches(web.cluster_ip(80), [&a])?;
    ensure!(counters(c)?.keys().count() <= before);
    ensure!(!node.metrics()?.contains("ebpf_proxy_service_"));
    let refusal = node.cli_text("top -c 1").err().context("top ran")?;
    ensure!(
        refusal.to_string().contains("--service-metrics=false"),
        "{refusal}"
    );
    Ok(())
}
