//! A policy of DROP in iptables' FORWARD chain, as Docker sets it, with only pods' sources accepted.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use lab::addresses::CLUSTER_CIDRS;
use lab::fixtures::{Change, every_way, from_outside, ours, outsider, relaunch, run_lines};
use lab::suite::Scenario;
use lab::{Cluster, Launch, PATIENCE, Policy, program, scenario, within};

use crate::tools::{all_reach, enter_nftables_mode, has_nftables_mode};
use crate::tools::{iptables_mode, spread_service};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(services_pass_under_iptables_nft)
            .when(iptables_mode)
            .alone(),
        scenario!(services_pass_again_after_the_chain_is_flushed)
            .when(ours)
            .alone(),
        scenario!(nftables_mode_opens_nothing)
            .when(has_nftables_mode)
            .alone(),
        // Last, since a namespace never loses a legacy table.
        scenario!(services_pass_under_iptables_legacy)
            .when(iptables_mode)
            .alone(),
    ]
}

/// `backend` is `nft` or `legacy`.
fn drop_by_default(c: &Cluster, backend: &str) -> Result<Change> {
    let script = |verb: &str, policy: &str| {
        let families = ["iptables", "ip6tables"].into_iter().zip(CLUSTER_CIDRS);
        let lines = families.map(|(iptables, pods)| {
            format!(
                "{iptables}-{backend} -w {verb} FORWARD -s {pods} -j ACCEPT
                 {iptables}-{backend} -w -P FORWARD {policy}\n"
            )
        });
        lines.collect::<String>()
    };
    Change::new(c.node(0), &script("-A", "DROP"), &script("-D", "ACCEPT"))
}

/// kube-proxy accepts what it has marked for masquerade, and the packets that follow.
fn only_masqueraded_services_pass(c: &Cluster) -> Result<()> {
    let (mut web, backends) = spread_service(c)?;
    all_reach(&every_way(c, &web)?, &backends)?;

    let (client, [near, _]) = (outsider(c, &web)?, &backends);
    client.route(near.ips().both(), c.node(0))?;
    web.change(|s| s.external_policy(Policy::Local))?;
    client.is_dropped(near.direct() + from_outside(c, &web))
}

fn services_pass_under_iptables_nft(c: &Cluster) -> Result<()> {
    let _docker = drop_by_default(c, "nft")?;
    only_masqueraded_services_pass(c)
}

/// kube-proxy takes until its next full sync.
fn services_pass_again_after_the_chain_is_flushed(c: &Cluster) -> Result<()> {
    let (web, backends) = spread_service(c)?;
    let client = outsider(c, &web)?;
    run_lines(
        c.node(0),
        "iptables-nft -F FORWARD\nip6tables-nft -F FORWARD",
    )?;
    let _docker = drop_by_default(c, "nft")?;
    for target in from_outside(c, &web) {
        within(PATIENCE, || client.probe(target, lab::SILENCE)?.answer())?;
    }
    client.reaches(from_outside(c, &web), &backends).map(drop)
}

fn nftables_mode_opens_nothing(c: &Cluster) -> Result<()> {
    enter_nftables_mode(c)?;
    let (web, backends) = spread_service(c)?;
    let client = outsider(c, &web)?;
    client.reaches(from_outside(c, &web), &backends)?;

    let _docker = drop_by_default(c, "nft")?;
    // An agent checks the FORWARD chain before it is ready.
    enter_nftables_mode(c)?;
    client.is_dropped(from_outside(c, &web))
}

fn services_pass_under_iptables_legacy(c: &Cluster) -> Result<()> {
    let _docker = drop_by_default(c, "legacy")?;
    if ours(c.config()) {
        relaunch(c, &[])?;
        return only_masqueraded_services_pass(c);
    }
    let node = c.node(0);
    node.kill_proxy();
    node.flush_rules()?;
    node.start_proxy(kube_proxy_on_legacy(c)?)?;
    let outcome = c.settle().and_then(|()| only_masqueraded_services_pass(c));
    node.kill_proxy();
    for iptables in ["iptables-legacy", "ip6tables-legacy"] {
        for table in ["filter", "nat"] {
            run_lines(node, &format!("{iptables} -w -t {table} -F"))?;
        }
        run_lines(node, &format!("{iptables} -w -P FORWARD ACCEPT"))?;
    }
    outcome
}

/// kube-proxy uses whichever `iptables` is first on its `PATH`.
fn kube_proxy_on_legacy(c: &Cluster) -> Result<Launch> {
    let dir = c.scratch_dir()?;
    let legacy = program("xtables-legacy-multi")?;
    for iptables in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            symlink(
                legacy.get_program(),
                dir.join(format!("{iptables}{suffix}")),
            )?;
        }
    }
    let script = format!(
        "#!/bin/sh\nPATH={}:$PATH exec {} \"$@\"\n",
        dir.display(),
        program("kube-proxy")?.get_program().display()
    );
    let wrapper = dir.join("kube-proxy");
    fs::write(&wrapper, script)?;
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755))?;
    Ok(Launch {
        binary: Some(wrapper),
        ..c.config().launch.clone()
    })
}
