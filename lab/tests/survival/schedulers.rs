//! Each scheduler's property, on each of the three paths.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Backend, Cluster, Cni, Config, Connection, Host, PATIENCE, Proxy, Source};
use lab::{Target, in_parallel, within};
use libtest_mimic::Trial;

const ANNOTATION: &str = "ebpf-proxy/scheduler";

type Story = fn(&Cluster) -> Result<()>;

pub fn trials() -> Vec<Trial> {
    let stories: [(&str, &[&str], Story); 3] = [
        (
            "round_robin_rotates_evenly",
            &["--scheduler=round-robin"],
            round_robin_rotates_evenly,
        ),
        (
            "least_connection_avoids_load",
            &[],
            least_connection_avoids_load,
        ),
        (
            "maglev_moves_few_clients",
            &["--ipvs-scheduler=sh"],
            maglev_moves_few_clients,
        ),
    ];
    let mut trials = Vec::new();
    for (name, flags, story) in stories {
        for proxy in Proxy::PATHS {
            trials.push(crate::trial::trial(
                format!("schedulers::{}::{name}", proxy.name()),
                move || {
                    let cluster = Cluster::start(Config {
                        source: Source::Manifests,
                        zones: vec!["zone-a".into(); 2],
                        ..Config::new(Cni::Routed, proxy.with_flags(flags))
                    })?;
                    cluster
                        .settle()
                        .and_then(|()| story(&cluster))
                        .map_err(|error| error.context(cluster.log_tails()))
                },
            ));
        }
    }
    trials
}

fn backends(cluster: &Cluster, count: usize) -> Result<Vec<Backend>> {
    in_parallel(0..count, |number| {
        cluster.node(1).backend(&format!("b{number}"))
    })
}

fn who(client: &Host, target: Target) -> Result<String> {
    Ok(client.probe(target, PATIENCE)?.answer()?.backend)
}

/// Whether new connections go round `count` backends in one fixed order.
fn rotates(client: &Host, target: Target, count: usize) -> Result<bool> {
    let answers = (0..count * 12)
        .map(|_| who(client, target))
        .collect::<Result<Vec<_>>>()?;
    let first = &answers[..count];
    let is_each_once = (1..count).all(|at| !first[..at].contains(&first[at]));
    Ok(is_each_once && answers.chunks(count).all(|round| round == first))
}

fn round_robin_rotates_evenly(c: &Cluster) -> Result<()> {
    let (client, pods) = (c.node(0).pod("client")?, backends(c, 4)?);
    let mut web = c.service("web", |s| s.backends(&pods))?;
    let targets = web.cluster_ip(80);
    let check = |count, expected| {
        targets.iter().try_for_each(|target| {
            let found = rotates(&client, *target, count)?;
            ensure!(
                found == expected,
                "{target} among {count}: rotation is {found}"
            );
            Ok(())
        })
    };
    check(4, true)?;
    web.change(|s| s.backends(&pods[1..]))?;
    check(3, true)?;

    web.change(|s| s.annotation(ANNOTATION, "random"))?;
    check(3, false)?;

    web.change(|s| s.annotation(ANNOTATION, "no-such-scheduler"))?;
    ensure!(
        c.node(0).proxy_log().contains("no-such-scheduler"),
        "an unknown name was not logged"
    );
    check(3, true)
}

/// Open connections by backend.
#[derive(Default)]
struct Held(BTreeMap<String, Vec<Connection>>);

impl Held {
    fn open(&mut self, client: &Host, target: Target, count: usize) -> Result<()> {
        for _ in 0..count {
            let mut connection = client.connect(target)?;
            let backend = connection.ask(PATIENCE).answer()?.backend;
            self.0.entry(backend).or_default().push(connection);
        }
        Ok(())
    }

    #[track_caller]
    fn expect(&self, counts: [usize; 3]) -> Result<()> {
        let found: Vec<_> = self.0.values().map(Vec::len).collect();
        let place = std::panic::Location::caller();
        ensure!(
            found == counts,
            "{place}: the backends have {found:?} connections, expected {counts:?}"
        );
        Ok(())
    }
}

fn least_connection_avoids_load(c: &Cluster) -> Result<()> {
    let (node, pods) = (c.node(0), backends(c, 3)?);
    let client = node.pod("client")?;
    let counted = |expected: u64| {
        within(PATIENCE, || {
            let loads = node.map_entries("loads")?;
            let counts = loads
                .iter()
                .filter_map(|entry| entry["formatted"]["value"]["connections"].as_u64());
            let total: u64 = counts.sum();
            ensure!(
                total == expected,
                "the kernel counts {total} connections, expected {expected}"
            );
            Ok(())
        })
    };
    for family in lab::Family::BOTH {
        let mut web = c.service("web", |s| {
            s.families(&[family])
                .annotation(ANNOTATION, "least-connection")
                .backends(&pods[..1])
        })?;
        let (target, mut held) = (web.cluster_ip(80).tcp()[0], Held::default());
        held.open(&client, target, 10)?;
        web.change(|s| s.backends(&pods))?;
        held.open(&client, target, 12)?;
        held.expect([10, 6, 6])?;

        // One backend's connections are reset, and another's are closed while no agent runs.
        for connection in held.0.remove("b0").unwrap_or_default() {
            connection.socket().set_linger(Some(Duration::ZERO))?;
        }
        counted(12)?;
        node.kill_proxy();
        held.0.entry("b1".into()).or_default().truncate(2);
        // Only the agent can count the end of a connection that conntrack has.
        if node.launch().proxy != lab::Proxy::Conntrack {
            counted(8)?;
        }
        node.restart_proxy()?;
        node.wait_until_ready()?;
        c.settle()?;
        counted(8)?;
        held.open(&client, target, 10)?;
        held.expect([6, 6, 6])?;

        drop(held);
        counted(0)?;
    }
    Ok(())
}

fn maglev_moves_few_clients(c: &Cluster) -> Result<()> {
    const CLIENTS: usize = 40;
    let pods = backends(c, 4)?;
    let clients = in_parallel(0..CLIENTS, |_| c.node(0).pod("client"))?;
    let mut web = c.service("web", |s| s.kind(lab::Kind::NodePort).backends(&pods))?;
    let targets = web.cluster_ip(80);
    let choices = || {
        let of = |client| {
            targets
                .iter()
                .map(|target| who(client, *target))
                .collect::<Result<Vec<_>>>()
        };
        anyhow::Ok(clients.iter().map(of).collect::<Result<Vec<_>>>()?.concat())
    };
    let before = choices()?;
    ensure!(choices()? == before, "a client's backend changed by itself");

    let outsider = c.outsider("outsider")?;
    let [here, there] = [0, 1].map(|index| web.node_port(c.node(index), 80));
    for (here, there) in here.into_iter().zip(there) {
        outsider.sticks(lab::Targets::from_iter([here, there]))?;
    }

    web.change(|s| s.backends(pods[1..].iter().rev()))?;
    let after = choices()?;
    let moved: Vec<_> = before
        .iter()
        .zip(&after)
        .filter(|(old, new)| old != new)
        .collect();
    let needlessly = moved.iter().filter(|(old, _)| *old != "b0").count();
    let (count, all) = (moved.len(), before.len());
    ensure!(
        (all / 12..all / 2).contains(&count),
        "{count} of {all} moved when one backend of four left"
    );
    ensure!(
        needlessly <= all / 20,
        "{needlessly} of {all} left a backend that stayed"
    );

    web.change(|s| s.backends(&pods))?;
    ensure!(
        choices()? == before,
        "clients did not return with their backend"
    );
    Ok(())
}
