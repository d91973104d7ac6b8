//! Real clients and servers, which know nothing of the lab.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Endpoint, Host, Kind, Process};
use lab::{eventually, meanwhile, program, scenario, tcp, udp};

use crate::ways::every_way_in;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(curl_downloads_from_nginx),
        scenario!(curl_reaches_the_api_server_through_its_service),
        scenario!(dig_resolves_while_coredns_is_replaced),
    ]
}

fn curl_downloads_from_nginx(c: &Cluster) -> Result<()> {
    let page: String = (0..100_000).map(|line| format!("{line}\n")).collect();
    let pod = c.node(1).pod("nginx")?;
    let _nginx = start_nginx(c, &pod, &page)?;
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .ports([tcp(80)])
            .endpoints([Endpoint::at(&pod, 8080)])
    })?;

    for (client, targets) in every_way_in(c, &web)?.0 {
        let urls = targets
            .iter()
            .map(|target| format!("http://{}/", target.address));
        let pages = curl(&client, urls)?;
        ensure!(
            pages == page.repeat(targets.len()),
            "{client} got damaged pages"
        );
    }
    Ok(())
}

fn curl_reaches_the_api_server_through_its_service(c: &Cluster) -> Result<()> {
    for client in [&c.node(0).pod("client")?, c.node(0)] {
        let version = curl(
            client,
            ["--insecure".into(), "https://10.96.0.1/version".into()],
        )?;
        ensure!(version.contains("gitVersion"), "{client} got {version}");
    }
    Ok(())
}

fn curl(client: &Host, arguments: impl IntoIterator<Item = String>) -> Result<String> {
    let options = [
        "--silent",
        "--show-error",
        "--fail",
        "--fail-early",
        "--globoff",
        "--max-time",
        "20",
    ];
    client.run(program("curl")?.args(options).args(arguments))
}

fn start_nginx(c: &Cluster, pod: &Host, page: &str) -> Result<Process> {
    let dir = c.scratch_dir()?;
    fs::write(dir.join("index.html"), page)?;
    fs::write(
        dir.join("nginx.conf"),
        "daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {}
        http {
            access_log off; sendfile on;
            client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
            uwsgi_temp_path tmp; scgi_temp_path tmp;
            server { listen 8080; listen [::]:8080; root .; }
        }",
    )?;
    let mut nginx = program("nginx")?;
    nginx
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(&dir);
    let mut nginx = pod.spawn(&mut nginx, &dir.join("log"))?;
    eventually(|| {
        nginx
            .check_running()
            .and(pod.http_get((pod.ips().v4, 8080).into(), "/"))
    })?;
    Ok(nginx)
}

fn dig_resolves_while_coredns_is_replaced(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (old_pod, new_pod) = (c.node(1).pod("old")?, c.node(0).pod("new")?);
    let _servers = [start_coredns(c, &old_pod)?, start_coredns(c, &new_pod)?];
    let (old, new) = (Endpoint::at(&old_pod, 53), Endpoint::at(&new_pod, 53));
    let mut dns = c.service("dns", |s| {
        s.ports([udp(53), tcp(53)]).endpoints([old.clone()])
    })?;
    let servers = dns.cluster_ips.both();

    let answers = meanwhile(
        Duration::from_millis(200),
        || dig(&client, &servers),
        || {
            dns.change(|s| s.endpoints([old.draining(), new.clone()]))?;
            dns.change(|s| s.endpoints([new]))
        },
    )?;
    let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;

    let all_from = |pod: &Host| Some(vec![pod.ips().v4.to_string(); 4]);
    ensure!(
        answers.first().cloned() == all_from(&old_pod),
        "at first: {answers:?}"
    );
    ensure!(
        answers.last().cloned() == all_from(&new_pod),
        "at last: {answers:?}"
    );
    Ok(())
}

/// Asks each server over UDP and TCP. A resolver's one retry is allowed, as a query that is in
/// flight when its backend is removed may be lost.
fn dig(client: &Host, servers: &[IpAddr]) -> Result<Vec<String>> {
    let mut dig = program("dig")?;
    dig.args(["+short", "+tries=2", "+timeout=4"]);
    for server in servers {
        for transport in ["+notcp", "+tcp"] {
            dig.args(["whoami.test", &format!("@{server}"), transport]);
        }
    }
    let output = client.run(&mut dig)?;
    let answers: Vec<_> = output
        .lines()
        .filter(|line| !line.starts_with(';'))
        .map(String::from)
        .collect();
    ensure!(answers.len() == 2 * servers.len(), "dig printed {output}");
    Ok(answers)
}

/// Starts a server that resolves `whoami.test` to its own address.
fn start_coredns(c: &Cluster, pod: &Host) -> Result<Process> {
    let dir = c.scratch_dir()?;
    let (hosts, corefile) = (dir.join("hosts"), dir.join("Corefile"));
    fs::write(&hosts, format!("{} whoami.test\n", pod.ips().v4))?;
    fs::write(
        &corefile,
        format!("test {{\n hosts {}\n}}\n", hosts.display()),
    )?;
    let mut coredns = pod.spawn(
        program("coredns")?.arg("-conf").arg(corefile),
        &dir.join("log"),
    )?;
    eventually(|| {
        coredns.check_running()?;
        ensure!(
            coredns.log().contains("CoreDNS-"),
            "CoreDNS has not started"
        );
        Ok(())
    })?;
    Ok(coredns)
}
