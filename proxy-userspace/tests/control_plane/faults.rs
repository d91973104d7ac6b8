//! The control plane fails, and comes back.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use lab::{Cluster, ControlPlane, eventually, program, within};

use crate::follower::Follower;
use crate::objects::{create, move_to};

pub fn a_restored_etcd_and_a_rotated_token(cluster: &Cluster, api: &ControlPlane) -> Result<()> {
    let follower = Follower::of_web(cluster, api)?;
    let snapshot = save_etcd(cluster, api)?;

    // Enough writes that the restored etcd stays behind the version that the follower has seen.
    for octet in 2..=100 {
        move_to(api, "web", &format!("10.244.0.{octet}"))?;
    }
    create(api, "lost", "10.244.1.1")?;
    follower.sees("lost", Some("10.244.1.1"))?;

    restore_etcd(api, &snapshot)?;
    let token_file = api.proxy_kubeconfig().with_extension("token");
    let accepted = token_file.with_file_name("tokens.csv");
    fs::write(
        &accepted,
        fs::read_to_string(&accepted)?.replace(&fs::read_to_string(&token_file)?, "rotated"),
    )?;
    api.start_api_server(&[])?;

    eventually(|| follower.reports("status 401"))?;
    follower.sees("lost", Some("10.244.1.1"))?;
    fs::write(token_file, "rotated")?;
    follower.sees("lost", None)?;
    follower.sees("web", Some("10.244.0.1"))?;
    move_to(api, "web", "10.244.0.2")?;
    follower.sees("web", Some("10.244.0.2"))
}

pub fn a_hung_server_is_noticed_within_a_minute(
    cluster: &Cluster,
    api: &ControlPlane,
) -> Result<()> {
    let follower = Follower::of_web(cluster, api)?;
    // Only an open watch can go silent, and these changes arrive through one.
    for address in ["10.244.0.2", "10.244.0.1"] {
        move_to(api, "web", address)?;
        follower.sees("web", Some(address))?;
    }
    api.api_server()
        .as_mut()
        .context("no API server")?
        .pause()?;
    within(Duration::from_secs(60), || follower.reports("gone silent"))?;
    follower.sees("web", Some("10.244.0.1"))?;
    api.api_server()
        .as_mut()
        .context("no API server")?
        .resume()?;
    eventually(|| move_to(api, "web", "10.244.0.2"))?;
    follower.sees("web", Some("10.244.0.2"))
}

pub fn an_outage_needs_no_list_unless_it_hides_a_restore(
    cluster: &Cluster,
    api: &ControlPlane,
) -> Result<()> {
    let follower = Follower::of_web(cluster, api)?;
    cut_off(cluster, api, &follower, || {
        create(api, "new", "10.244.2.1")?;
        move_to(api, "web", "10.244.0.2")
    })?;
    follower.sees("new", Some("10.244.2.1"))?;
    follower.sees("web", Some("10.244.0.2"))?;
    let log = follower.log()?;
    ensure!(!log.contains("listing "), "it has listed again:\n{log}");

    let snapshot = save_etcd(cluster, api)?;
    create(api, "lost", "10.244.1.1")?;
    follower.sees("lost", Some("10.244.1.1"))?;
    cut_off(cluster, api, &follower, || {
        let seen = etcd_version(api)?;
        restore_etcd(api, &snapshot)?;
        api.start_api_server(&[])?;
        create(api, "found", "10.244.3.1")?;
        for octet in 3..=50 {
            move_to(api, "web", &format!("10.244.0.{octet}"))?;
        }
        ensure!(etcd_version(api)? > seen, "etcd is still behind");
        Ok(())
    })?;
    follower.sees("lost", None)?;
    follower.sees("found", Some("10.244.3.1"))?;
    follower.sees("web", Some("10.244.0.50"))
}

/// Tells `story` while the follower can't reach the API server, and knows it.
fn cut_off(
    cluster: &Cluster,
    api: &ControlPlane,
    follower: &Follower,
    story: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let logged = follower.log()?.len();
    let port = ControlPlane::PORT;
    cluster.node(0).nft(&format!(
        "table inet cut {{
            chain out {{ type filter hook output priority -10; tcp dport {port} reject with tcp reset; }}
        }}"
    ))?;
    for kind in ["services", "endpointslices"] {
        let warning = format!("follow {kind}, and will keep trying: {}", api.url());
        eventually(|| {
            ensure!(
                follower.log()?[logged..].contains(&warning),
                "no {warning:?}"
            );
            Ok(())
        })?;
    }
    // A briefer cut is resumed without a replay.
    thread::sleep(Duration::from_secs(2));
    story()?;
    cluster.node(0).nft("delete table inet cut").map(drop)
}

fn etcd_version(api: &ControlPlane) -> Result<u64> {
    let list = api.get("/api/v1/namespaces")?;
    let version = list["metadata"]["resourceVersion"].as_str();
    Ok(version.context("no version")?.parse()?)
}

fn save_etcd(cluster: &Cluster, api: &ControlPlane) -> Result<PathBuf> {
    let snapshot = cluster.scratch_dir()?.join("etcd");
    api.etcd().as_mut().context("no etcd")?.pause()?;
    cluster
        .fabric()
        .run(program("cp")?.arg("-a").arg(api.etcd_dir()).arg(&snapshot))?;
    api.etcd().as_mut().context("no etcd")?.resume()?;
    Ok(snapshot)
}

/// Leaves the API server stopped.
fn restore_etcd(api: &ControlPlane, snapshot: &Path) -> Result<()> {
    *api.api_server() = None;
    *api.etcd() = None;
    fs::remove_dir_all(api.etcd_dir())?;
    fs::rename(snapshot, api.etcd_dir())?;
    api.start_etcd()
}
