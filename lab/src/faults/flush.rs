//! A firewall reload removes every netfilter rule, with the proxy running and with it stopped.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::testbed::{GLANCE, RECOVERY, Testbed, Time, Times, check_sides};
use super::{Finding, Setup};
use crate::wait::join;
use crate::{Host, Kind, Node, Proxy, Spec, program};

const STOPPED_FOR: Duration = Duration::from_secs(1);

/// Nothing changes in the cluster meanwhile: a change would make kube-proxy write its rules again.
pub fn flush(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_peers(setup)?;
    testbed.launch(&[], &[])?;
    let web = testbed.cluster.service("web", |s| {
        s.kind(Kind::NodePort).backends(&testbed.backends)
    })?;
    let outsider = testbed.cluster.outsider("outsider")?;

    let running = both_ways_in(&testbed, "proxy running", &outsider, &web, || {
        testbed.each(|_, node| flush_rules(node)).map(drop)
    })?;
    let mut findings = check_sides(running.into_iter().flatten().collect(), |finding, took| {
        finding.require_no_failure();
        finding.deadline("serving", took, 1);
    });

    // kube-proxy may need a restart to get its rules back. It would also refuse a new connection
    // that meets the entry of a SYN which went untranslated meanwhile.
    testbed.each(|side, node| match side.proxy.is_ours() {
        true => Ok(()),
        false => {
            node.run(program("conntrack")?.arg("--flush"))?;
            node.restart_proxy()
        }
    })?;
    testbed.cluster.settle()?;
    let [from_pod, outside] = both_ways_in(&testbed, "proxy stopped", &outsider, &web, || {
        let restart = |_: &_, node: &Node| {
            node.kill_proxy();
            flush_rules(node)?;
            thread::sleep(STOPPED_FOR);
            node.restart_proxy()
        };
        testbed.each(restart).map(drop)
    })?;
    // The socket and tc paths need no rule. The conntrack path has none until the agent is back.
    let mut sides = testbed.sides.iter();
    findings.extend(check_sides(from_pod, |finding, took| {
        if sides
            .next()
            .is_some_and(|side| side.proxy != Proxy::Conntrack)
        {
            finding.require_no_failure();
        }
        finding.deadline("serving", took, 5);
    }));
    findings.extend(check_sides(outside, |finding, took| {
        finding.deadline("serving", took, 5);
    }));
    Ok(findings)
}

pub(super) fn flush_rules(node: &Node) -> Result<()> {
    node.flush_rules()?;
    for table in ["filter", "nat", "mangle"] {
        node.run(program("iptables")?.args(["-t", table, "-F"]))?;
    }
    Ok(())
}

/// The findings for a pod's load on the ClusterIP, and for an outsider's on the NodePort. Each has
/// the time from the end of `fault` until that way in is served.
fn both_ways_in(
    testbed: &Testbed,
    case: &str,
    outsider: &Host,
    web: &Spec,
    fault: impl FnOnce() -> Result<()>,
) -> Result<[Vec<(Finding, Time)>; 2]> {
    let clients = testbed.each(|_, node| Ok((outsider.clone(), web.node_port(node, 80))))?;
    let node_port_answers = |_: &_, node: &Node| {
        let targets = web.node_port(node, 80);
        (targets.iter()).try_for_each(|target| outsider.probe(*target, GLANCE)?.answer().map(drop))
    };
    let mut from_pod = Vec::new();
    let outside = testbed.under_load_from(&format!("{case}, NodePort"), &clients, || {
        let mut outside_times = Times::new();
        from_pod =
            testbed.under_load(&format!("{case}, ClusterIP"), &web.cluster_ip(80), || {
                fault()?;
                thread::scope(|scope| {
                    let timing = scope.spawn(|| testbed.time(RECOVERY, node_port_answers));
                    let times = testbed.time(RECOVERY, |side, _| side.gets_answers(web, None));
                    outside_times = join(timing)?;
                    times
                })
            })?;
        Ok(outside_times)
    })?;
    Ok([from_pod, outside])
}
