//! An outside client uses direct server return, with the fast path on, while every node suffers.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::flush::flush_rules;
use super::testbed::{ALL_PATHS, Testbed, check_sides};
use super::{Finding, Setup};
use crate::fixtures::{self, finish_checksums, sent_in_xdp};
use crate::{Node, in_parallel};

const KILLS: usize = 10;

pub fn direct_return(setup: &Setup) -> Result<Vec<Finding>> {
    let mut findings = entering_by(setup, "tc", false)?;
    findings.extend(entering_by(setup, "XDP", true)?);
    Ok(findings)
}

fn entering_by(setup: &Setup, hook: &str, has_xdp: bool) -> Result<Vec<Finding>> {
    let testbed = Testbed::of(setup, &[ALL_PATHS])?;
    let (nodes, entry) = (testbed.cluster.nodes(), testbed.node(&testbed.sides[0]));
    let flags = [
        "--fast-path=true",
        if has_xdp { "--xdp=eth0" } else { "--xdp=" },
    ];
    in_parallel(nodes, |node| {
        node.set_switch_gro(true)?;
        node.start_proxy(ALL_PATHS.with_flags(&flags))?;
        node.wait_until_ready()
    })?;
    let backends = Vec::from_iter(&testbed.backends);
    let (mut web, client) = fixtures::direct_return(&testbed.cluster, &backends)?;
    let (addresses, targets) = (web.balancer_ips.clone(), web.balancer(80));
    let enter_at = |node: &Node| client.route(addresses.iter().copied(), node);
    enter_at(entry)?;
    finish_checksums(&client)?;

    let suffer = |case: &str, story: &mut dyn FnMut() -> Result<()>| {
        let (case, clients) = (
            format!("{case}, in {hook}"),
            [(client.clone(), targets.clone())],
        );
        testbed.under_load_from(&case, &clients, || {
            let before = sent_in_xdp(entry)?;
            story()?;
            let is_direct = client
                .reaches(&targets, &testbed.backends)
                .and_then(|answers| {
                    answers.seen_as(&client)?;
                    let sent = sent_in_xdp(entry)? - before;
                    ensure!((sent > 0) == has_xdp, "XDP sent {sent} packets");
                    Ok(())
                });
            Ok(vec![is_direct])
        })
    };
    let restart = |node: &Node| node.restart_proxy().and_then(|()| node.wait_until_ready());
    let results = [
        suffer(&format!("{KILLS} kills on every node"), &mut || {
            (0..KILLS).try_for_each(|_| in_parallel(nodes, restart).map(drop))
        })?,
        suffer("every firewall is flushed", &mut || {
            in_parallel(nodes, flush_rules).map(drop)
        })?,
        suffer("the router picks each node in turn", &mut || {
            nodes.iter().try_for_each(|node| {
                enter_at(node)?;
                thread::sleep(Duration::from_millis(500));
                Ok(())
            })
        })?,
    ];
    let results = results.into_iter().flatten().collect();
    let mut findings = check_sides(results, |finding, outcome| {
        finding.require_no_failure();
        finding.require(outcome);
    });

    let churned = suffer("backends come and go", &mut || {
        let wait = || {
            thread::sleep(Duration::from_secs(4));
            Ok(())
        };
        (testbed.churning(&mut web, Duration::from_millis(100), wait)).map(drop)
    })?;
    findings.extend(check_sides(churned, |finding, outcome| {
        // The backend's node uses the conntrack path, which may lose a leaving backend's last reply.
        finding.require_no_failure_but_datagrams(1);
        finding.require(outcome);
    }));
    Ok(findings)
}
