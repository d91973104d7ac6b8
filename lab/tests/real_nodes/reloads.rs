//! Firewall reloads, which remove every rule on the node. kube-proxy stays broken until its next
//! full sync, so these run only under ours.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::fixtures::{along, every_way, kernel_is_at_least, ours};
use lab::suite::Scenario;
use lab::{Cluster, Host, PATIENCE, Proxy, SILENCE, Target, meanwhile, scenario, within};

use crate::tools::{all_reach, open, spread_service, still_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(flushes_under_traffic_cost_nothing)
            .when(|config| ours(config) && kernel_is_at_least(6, 9))
            .alone(),
        scenario!(the_tables_outlast_deletions_and_edits)
            .when(ours)
            .alone(),
        scenario!(a_flush_while_the_agent_is_down_is_repaired_at_its_start)
            .when(ours)
            .alone(),
    ]
}

fn flushes_under_traffic_cost_nothing(c: &Cluster) -> Result<()> {
    let (mut web, [near, far]) = spread_service(c)?;
    web.change(|s| s.backends([&far]))?;
    let ways = every_way(c, &web)?;
    let mut flows = Vec::new();
    for (client, target) in &ways {
        flows.extend(open(client, (*target).into(), &far)?);
    }

    let traffic = || {
        along(&ways, |client, target| {
            client.probe(target, PATIENCE)?.answer().map(drop)
        })
        .and_then(|()| still_reach(&mut flows, &far))
    };
    let rounds = meanwhile(Duration::from_millis(1), traffic, || {
        (0..20).try_for_each(|_| c.node(0).flush_rules())
    })?;
    rounds.into_iter().collect::<Result<()>>()?;

    web.change(|s| s.backends([&near]))?;
    all_reach(&ways, &[near])
}

fn wait_until_answered(ways: &[(Host, Target)]) -> Result<()> {
    along(ways, |client, target| {
        within(PATIENCE, || client.probe(target, SILENCE)?.answer()).map(drop)
    })
}

/// A kernel that lets the agent own its tables refuses these. On another, the agent undoes them.
fn the_tables_outlast_deletions_and_edits(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let ways = every_way(c, &web)?;
    for verb in ["flush", "delete"] {
        for family in ["ip", "ip6"] {
            let table = format!("table {family} ebpf-proxy");
            c.node(0).nft(&format!("list {table}"))?;
            let is_refused = c.node(0).nft(&format!("{verb} {table}")).is_err();
            ensure!(
                is_refused == kernel_is_at_least(6, 9),
                "`{verb} {table}` was refused: {is_refused}"
            );
        }
        wait_until_answered(&ways).context(verb)?;
        all_reach(&ways, &backends).context(verb)?;
    }
    Ok(())
}

/// Pods' ClusterIP traffic needs no rule, unless conntrack is the only path.
fn a_flush_while_the_agent_is_down_is_repaired_at_its_start(c: &Cluster) -> Result<()> {
    let (node, (web, backends)) = (c.node(0), spread_service(c)?);
    let (ways, pod) = (every_way(c, &web)?, node.pod("client")?);
    node.kill_proxy();
    all_reach(&ways, &backends)?;

    node.flush_rules()?;
    if c.config().launch.proxy != Proxy::Conntrack && kernel_is_at_least(6, 6) {
        pod.reaches(web.cluster_ip(80), &backends)?.seen_as(&pod)?;
    }
    node.restart_proxy()?;
    c.settle()?;
    all_reach(&ways, &backends)
}
