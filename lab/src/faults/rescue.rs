//! New connections to a Service that still lists a broken backend, from each kind of client.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clients::Client;
use super::load::{Attempts, Failure, Traffic};
use super::testbed::{RECOVERY, Testbed};
use super::{Deadline, Finding, Setup};
use crate::wait::join;
use crate::{
    Connection, Endpoint, Host, Kind, Node, PATIENCE, Spec, Target, Targets, in_parallel, within,
};

const CONNECTIONS: usize = 600;
/// Long enough for two retransmits.
const HANDSHAKE: Duration = Duration::from_millis(3500);
/// A handshake that takes longer than these has needed one retransmit, or two.
const NO_RETRANSMIT: Duration = Duration::from_millis(900);
const ONE_RETRANSMIT: Duration = Duration::from_millis(1900);
/// The time for an agent to probe the nodes that have carried traffic, and so come to trust them.
pub const ACQUAINTANCE: Duration = Duration::from_secs(2);

pub fn crashed_pod(setup: &Setup) -> Result<Vec<Finding>> {
    broken_pod(setup, "a pod has crashed", Node::crashed_pod, NO_RETRANSMIT)
}

pub fn silent_pod(setup: &Setup) -> Result<Vec<Finding>> {
    broken_pod(setup, "a pod is silent", Node::silent_pod, ONE_RETRANSMIT)
}

fn broken_pod(
    setup: &Setup,
    case: &str,
    broken: fn(&Node, &str) -> Result<Host>,
    limit: Duration,
) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let pod = broken(testbed.cluster.node(0), "broken")?;
    let endpoints = [
        pod.listed(),
        testbed.backends[1].endpoint(),
        testbed.backends[2].endpoint(),
    ];
    let mut findings = Vec::new();
    for client in Client::ALL {
        let (web, hosts) = (service(&testbed, &endpoints)?, client.hosts(&testbed)?);
        findings.extend(measure(
            setup,
            &testbed,
            case,
            (client, &hosts),
            &web,
            limit,
        )?);
    }
    Ok(findings)
}

/// The first `count` backend nodes die just as each kind of client begins.
pub fn dead_nodes(
    setup: &Setup,
    testbed: &Testbed,
    case: &str,
    endpoints: &[Endpoint],
    count: usize,
) -> Result<Vec<Finding>> {
    let (victims, mut findings) = (&testbed.cluster.nodes()[..count], Vec::new());
    for client in Client::ALL {
        let (web, hosts) = (service(testbed, endpoints)?, client.hosts(testbed)?);
        testbed.each(|side, _| {
            within(RECOVERY, || {
                testbed.backends[..count].iter().try_for_each(|backend| {
                    side.finds(&web, backend)?;
                    // This resolves both families' neighbours. Linux doesn't send a SYN again
                    // while it waits for one.
                    for target in backend.direct().tcp() {
                        side.client.probe(target, PATIENCE)?.answer()?;
                    }
                    Ok(())
                })
            })
        })?;
        victims.iter().try_for_each(Node::unplug)?;
        findings.extend(measure(
            setup,
            testbed,
            case,
            (client, &hosts),
            &web,
            ONE_RETRANSMIT,
        )?);
        victims.iter().try_for_each(Node::plug_in)?;
    }
    Ok(findings)
}

/// Each kind of client has a Service of its own, so that none profits from another's failures.
fn service(testbed: &Testbed, endpoints: &[Endpoint]) -> Result<Spec> {
    let web = testbed.cluster.service("web", |s| {
        s.kind(Kind::NodePort).endpoints(endpoints.to_vec())
    });
    Ok(web?.keep())
}

fn measure(
    setup: &Setup,
    testbed: &Testbed,
    case: &str,
    (client, hosts): (Client, &[Host]),
    web: &Spec,
    limit: Duration,
) -> Result<Vec<Finding>> {
    let count = CONNECTIONS * setup.scale_percent.max(10) / 100;
    in_parallel(testbed.sides.iter().zip(hosts), |(side, host)| {
        let targets = client.targets(web, testbed.node(side));
        let (mut attempts, mut handshakes) = (Attempts::default(), Vec::new());
        attempts.tried.insert(Traffic::NewTcp, count);
        for (begun, result) in connect_all(host, &targets, count, setup.pace)? {
            match result {
                Ok(handshake) => handshakes.push(handshake),
                Err(error) => attempts.failures.push(Failure {
                    traffic: Traffic::NewTcp,
                    begun,
                    what: error.to_string(),
                }),
            }
        }
        let mut finding = Finding::new(&format!("{case}: {}", client.name()), side.proxy, attempts);
        finding.require_none_of(Traffic::NewTcp);
        let took = Ok(handshakes.iter().max().copied().unwrap_or_default());
        finding.deadlines.push(Deadline {
            what: "slowest handshake",
            took,
            limit,
        });
        let slow = handshakes
            .iter()
            .filter(|took| **took > NO_RETRANSMIT)
            .count();
        finding
            .notes
            .push(format!("{slow} waited for a retransmit"));
        Ok(finding)
    })
}

/// When each connection began, and how long its handshake took if it was answered.
fn connect_all(
    host: &Host,
    targets: &Targets,
    count: usize,
    pace: Duration,
) -> Result<Vec<(Instant, Result<Duration>)>> {
    let connect = |target: Target| {
        let (socket, begun) = (host.socket_here(target)?, Instant::now());
        let mut connection = Connection::open(socket, target, HANDSHAKE)?;
        let handshake = begun.elapsed();
        connection.ask(PATIENCE).answer().map(|_| handshake)
    };
    host.enter(|| {
        thread::scope(|scope| {
            let start = |target: &Target| {
                thread::sleep(pace);
                let target = *target;
                (Instant::now(), scope.spawn(move || connect(target)))
            };
            let started = Vec::from_iter(targets.iter().cycle().take(count).map(start));
            Ok(started
                .into_iter()
                .map(|(begun, thread)| (begun, join(thread)))
                .collect())
        })
    })
}
