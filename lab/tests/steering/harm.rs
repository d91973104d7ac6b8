//! What a retry must never do.

use std::io::Read;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{BACKEND_PORT, Backend, Cluster, Host, Ips, Kind, Outcome, PATIENCE};
use lab::{in_parallel, meanwhile, scenario, within};
use nix::libc::MSG_FASTOPEN;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_flood_grows_by_the_retry_count_and_is_refused_at_once).when(only_retries),
        scenario!(nothing_is_repeated_after_the_handshake).when(only_retries),
        scenario!(a_syn_with_data_is_not_repeated).when(only_retries),
        scenario!(a_late_answer_is_kept_from_the_client).when(only_retries),
        scenario!(answers_that_race_with_retries_break_nothing).when(only_retries),
        scenario!(the_firewall_judges_a_retry).when(only_retries),
        scenario!(a_direct_connection_is_not_retried).when(only_retries),
    ]
}

fn a_flood_grows_by_the_retry_count_and_is_refused_at_once(c: &Cluster) -> Result<()> {
    const CONNECTIONS: usize = 40;
    let crashed = in_parallel(0..5, |_| c.node(1).crashed_pod("crashed"))?;
    let syns = || crashed.iter().map(Host::syns).sum::<Result<usize>>();
    let mut web = c.service("web", |s| s.kind(Kind::NodePort))?;
    let clients = clients(c, &web)?;
    for (backends, annotation, retries) in [
        (5, "", 2),
        (5, "0", 0),
        (5, "3", 3),
        (5, "7", 4),
        (1, "", 0),
    ] {
        web.change(|s| {
            s.annotation(RETRIES, annotation)
                .endpoints(crashed[..backends].iter().map(Host::listed))
        })?;
        for Client {
            host,
            targets,
            is_node,
        } in &clients
        {
            let before = (syns()?, retransmits(host)?);
            let counts = at_once(host, targets, CONNECTIONS)?;
            let (sent, retries) = (
                syns()? - before.0,
                if *is_node { retries.min(1) } else { retries },
            );
            ensure!(counts.of(REFUSED) == CONNECTIONS, "{host}: {counts:?}");
            ensure!(
                sent == CONNECTIONS * (1 + retries),
                "{host}: {sent} SYNs with {retries} retries"
            );
            ensure!(
                *is_node || retransmits(host)? == before.1,
                "{host} had to wait"
            );
        }
    }
    Ok(())
}

fn nothing_is_repeated_after_the_handshake(c: &Cluster) -> Result<()> {
    let (a, rude) = (c.node(1).backend("a")?, c.node(1).pod("rude")?);
    let listener = rude.enter(|| Ok(TcpListener::bind(("::", BACKEND_PORT))?))?;
    listener.set_nonblocking(true)?;
    // It reads the request, and then resets the connection.
    let reset_one = || {
        let (mut stream, _) = listener.accept().ok()?;
        stream.set_read_timeout(Some(PATIENCE)).ok()?;
        stream.read_exact(&mut [0]).ok()
    };
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .endpoints([a.endpoint(), rude.listed()])
    })?;
    for Client { host, targets, .. } in clients(c, &web)? {
        let (before, mut counts) = (a.connections(), Counts::default());
        let story = || in_turn(&host, &targets, 30).map(|found| counts = found);
        let resets = meanwhile(Duration::from_millis(5), reset_one, story)?
            .iter()
            .flatten()
            .count();
        let answered = a.connections() - before;
        ensure!(
            resets > 0 && answered + resets == 30 && counts.of("a") == answered,
            "{host}: {counts:?}, {resets} resets"
        );
    }
    Ok(())
}

fn a_syn_with_data_is_not_repeated(c: &Cluster) -> Result<()> {
    let crashed = in_parallel(0..3, |_| c.node(1).crashed_pod("crashed"))?;
    let syns = || crashed.iter().map(Host::syns).sum::<Result<usize>>();
    let web = c.service("web", |s| {
        s.kind(Kind::NodePort)
            .endpoints(crashed.iter().map(Host::listed))
    })?;
    for Client { host, targets, .. } in clients(c, &web)?.iter().filter(|client| !client.is_node) {
        // A client then sends data with its SYN although it has no cookie.
        host.sysctl(&[("ipv4/tcp_fastopen", "5")])?;
        for target in targets {
            let (before, socket) = (syns()?, host.socket(target)?);
            let sent = socket.send_to_with_flags(b"once\n", &target.address.into(), MSG_FASTOPEN);
            let outcome = Outcome::from(Err(sent.err().context("it was accepted")?));
            let sent = syns()? - before;
            ensure!(
                outcome == Outcome::Refused && sent == 1,
                "{host} to {target}: {outcome}, {sent} SYNs"
            );
        }
    }
    Ok(())
}

/// A backend whose node loses its SYN-ACKs until it is [`release`]d.
fn slow_backend(c: &Cluster, name: &str) -> Result<Backend> {
    let backend = c.node(1).backend(name)?;
    backend.count_syns()?;
    let (Ips { v4, v6 }, table) = (backend.ips(), table_of(&backend));
    let chain = |name, priority, verdict| {
        format!(
            "chain {name} {{
                type filter hook prerouting priority {priority}
                ip saddr {v4} tcp flags & syn == syn {verdict}
                ip6 saddr {v6} tcp flags & syn == syn {verdict}
            }}"
        )
    };
    let (hold, pass) = (
        chain("hold", -401, "drop"),
        chain("pass", -400, "counter name passed"),
    );
    c.node(1).nft(&format!(
        "table {table} {{\ncounter passed {{}}\n{hold}\n{pass}\n}}"
    ))?;
    Ok(backend)
}

fn table_of(backend: &Backend) -> String {
    format!("inet slow{}", backend.ips().v4.to_bits())
}

fn release(c: &Cluster, backend: &Backend) -> Result<()> {
    c.node(1)
        .nft(&format!("flush chain {} hold", table_of(backend)))
        .map(drop)
}

fn a_late_answer_is_kept_from_the_client(c: &Cluster) -> Result<()> {
    in_parallel(0..4, |kind| {
        let slow = in_parallel(["a", "b"], |name| slow_backend(c, name))?;
        let web = c.service("web", |s| {
            s.kind(Kind::NodePort)
                .annotation(RETRIES, "1")
                .backends(&slow)
        })?;
        let Client { host, targets, .. } = &clients(c, &web)?[kind];
        let answer = thread::scope(|scope| {
            let client = scope.spawn(|| host.probe(targets[kind % 2], PATIENCE * 3)?.answer());
            let has_syn = |at: usize| anyhow::Ok(slow[at].syns()? > 0);
            within(PATIENCE, || {
                ensure!(has_syn(0)? && has_syn(1)?, "it was not retried");
                Ok(())
            })?;
            // Only the second goes on getting the SYN.
            let second = within(PATIENCE, || {
                (0..2)
                    .find(|at| slow[*at].syns().is_ok_and(|syns| syns > 1))
                    .context("no third SYN")
            })?;
            let (late, second) = (&slow[1 - second], &slow[second]);
            release(c, late)?;
            let passed = || c.node(1).packets_in(&format!("{} passed", table_of(late)));
            within(PATIENCE * 2, || {
                ensure!(passed()? > 0, "no late answer");
                Ok(())
            })?;
            release(c, second)?;
            let answer = client.join().expect("a probe doesn't panic")?;
            anyhow::Ok((
                answer.backend == second.name(),
                late.connections(),
                second.connections(),
            ))
        });
        ensure!(matches!(answer, Ok((true, 0, 1))), "{host}: {answer:?}");
        Ok(())
    })
    .map(drop)
}

/// A backend sends its SYN-ACK again after a second, just as the client does its SYN.
fn answers_that_race_with_retries_break_nothing(c: &Cluster) -> Result<()> {
    const CONNECTIONS: usize = 40;
    in_parallel(0..4, |kind| {
        let slow = in_parallel(["a", "b"], |name| slow_backend(c, name))?;
        let web = c.service("web", |s| s.kind(Kind::NodePort).backends(&slow))?;
        let Client { host, targets, .. } = &clients(c, &web)?[kind];
        let counts = thread::scope(|scope| {
            let client = scope.spawn(|| at_once(host, targets, CONNECTIONS));
            within(PATIENCE, || {
                ensure!(slow[0].syns()? + slow[1].syns()? >= CONNECTIONS, "no SYNs");
                Ok(())
            })?;
            slow.iter().try_for_each(|backend| release(c, backend))?;
            client.join().expect("a probe doesn't panic")
        })?;
        let accepted = slow
            .iter()
            .map(|backend| (counts.of(backend.name()), backend.connections()));
        ensure!(
            counts.of("a") + counts.of("b") == CONNECTIONS
                && accepted.clone().all(|(told, seen)| told == seen),
            "{host}: {counts:?}, {:?}",
            Vec::from_iter(accepted)
        );
        Ok(())
    })
    .map(drop)
}

fn the_firewall_judges_a_retry(c: &Cluster) -> Result<()> {
    let (open, closed) = (c.node(1).backend("open")?, c.node(1).backend("closed")?);
    let crashed = c.node(1).crashed_pod("crashed")?;
    closed.count_syns()?;
    let endpoints = [open.endpoint(), closed.endpoint(), crashed.listed()];
    let web = c.service("web", |s| s.kind(Kind::NodePort).endpoints(endpoints))?;
    let clients = clients(c, &web)?;
    for Client { host, is_node, .. } in &clients {
        // These match only a SYN that has a socket, or that came in as the first did.
        let (hook, rule) = match is_node {
            true => ("output", "meta skuid 0 {ip} daddr {1} ct state new drop"),
            false => (
                "forward",
                "iifname != lo {ip} saddr {0} {ip} daddr {1} ct state new drop",
            ),
        };
        firewall(c.node(0), hook, rule, [host, &closed])?;
    }
    in_parallel(&clients, |Client { host, targets, .. }| {
        let counts = at_once(host, targets, 30)?;
        ensure!(counts.names() == ["open"], "{host}: {counts:?}");
        Ok(())
    })?;
    ensure!(
        crashed.syns()? > 0 && closed.syns()? == 0,
        "a SYN got past the firewall"
    );
    Ok(())
}

fn a_direct_connection_is_not_retried(c: &Cluster) -> Result<()> {
    let (a, crashed) = (c.node(1).backend("a")?, c.node(1).crashed_pod("crashed")?);
    let web = c.service("web", |s| s.endpoints([a.endpoint(), crashed.listed()]))?;
    let direct = lab::Targets::new(crashed.ips().both(), BACKEND_PORT).tcp();
    for client in [
        c.node(0).pod("client")?,
        c.node(0).host_network_pod("daemon"),
    ] {
        for _ in 0..5 {
            client.reaches(web.cluster_ip(80).tcp(), [&a])?;
            client.is_refused(&direct)?;
        }
    }
    Ok(())
}
