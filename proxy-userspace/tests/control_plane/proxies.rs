//! The agent behind real HTTP, HTTPS and SOCKS proxies. kubectl shows what client-go does.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::addresses::GATEWAY;
use lab::{Cluster, ControlPlane, Process, Proxy, eventually, program};
use serde_json::Value;

const HTTP_PORT: u16 = 3128;
const HTTPS_PORT: u16 = 3129;
const SOCKS_PORT: u16 = 1080;

#[derive(Clone, Copy, Debug)]
enum Route {
    Direct,
    Through(u16),
}

pub fn the_route_is_that_of_client_go(cluster: &Cluster, api: &ControlPlane) -> Result<()> {
    let _proxies = start_proxies(cluster, api)?;
    let (ip, api_port) = (GATEWAY.v4, ControlPlane::PORT);
    let http = format!("user:s%65cret@{ip}:{HTTP_PORT}");
    let https = format!("https://user:secret@{ip}:{HTTPS_PORT}");
    let socks = format!("socks5://user:p%40ss@{ip}");
    let cases = [
        (
            Route::Through(HTTP_PORT),
            "",
            format!("HTTPS_PROXY={http} NO_PROXY={ip}:1"),
        ),
        (
            Route::Through(SOCKS_PORT),
            "",
            format!("https_proxy={socks}"),
        ),
        (
            Route::Through(HTTPS_PORT),
            &*https,
            format!("HTTPS_PROXY={http} NO_PROXY=*"),
        ),
        (
            Route::Direct,
            "",
            format!("HTTPS_PROXY={http} no_proxy=a/b,,{ip}/16"),
        ),
        (
            Route::Direct,
            "",
            format!("HTTPS_PROXY={http} NO_PROXY={ip}:{api_port}"),
        ),
        (
            Route::Direct,
            "",
            format!("HTTP_PROXY={http} ALL_PROXY={socks}"),
        ),
    ];
    let node = cluster.node(0);
    for (route, proxy_url, environment) in cases {
        let open_port = match route {
            Route::Direct => api_port,
            Route::Through(port) => port,
        };
        node.nft(&format!(
            "add table inet route
             delete table inet route
             table inet route {{ chain out {{
                type filter hook output priority -10;
                ip daddr {ip} tcp dport != {open_port} reject with tcp reset;
            }}; }}"
        ))?;
        let case = || format!("{route:?} with {proxy_url:?} and {environment}");
        let (mut kubectl, mut agent) = clients(cluster, api, proxy_url, &environment)?;
        eventually(|| node.run(&mut kubectl)).with_context(case)?;
        let log = cluster.scratch_dir()?.join("log");
        *node.proxy() = Some(node.spawn(&mut agent, &log)?);
        node.wait_until_ready().with_context(|| {
            format!(
                "{}\n{}",
                case(),
                fs::read_to_string(&log).unwrap_or_default()
            )
        })?;
        node.kill_proxy();
    }

    node.nft("delete table inet route")?;
    let environment = format!("HTTPS_PROXY=socks5://user:mistyped@{ip}");
    let (mut kubectl, mut agent) = clients(cluster, api, "", &environment)?;
    ensure!(node.run(&mut kubectl).is_err(), "a wrong password works");
    let agent = node.spawn(&mut agent, &cluster.scratch_dir()?.join("log"))?;
    eventually(|| {
        let log = agent.log();
        let cause = format!("through the proxy {ip}:{SOCKS_PORT}: SOCKS error");
        ensure!(log.contains(&cause) && !log.contains("mistyped"), "{log}");
        Ok(())
    })
}

/// kubectl and the agent, with one environment and one kubeconfig, which has no server.
fn clients(
    cluster: &Cluster,
    api: &ControlPlane,
    proxy_url: &str,
    environment: &str,
) -> Result<(Command, Command)> {
    let mut config: Value = serde_json::from_slice(&fs::read(api.proxy_kubeconfig())?)?;
    let settings = config["clusters"][0]["cluster"]
        .as_object_mut()
        .context("no cluster")?;
    settings.remove("server");
    settings.insert("proxy-url".into(), proxy_url.into());
    let path = cluster.scratch_dir()?.join("kubeconfig");
    fs::write(&path, config.to_string())?;
    let kubeconfig = format!("--kubeconfig={}", path.display());

    let mut kubectl = program("kubectl")?;
    kubectl.args([
        &kubeconfig,
        "--server",
        &api.url(),
        "get",
        "--raw=/api/v1/services",
    ]);
    let launch = Proxy::Conntrack.with_flags(&[&kubeconfig, &format!("--master={}", api.url())]);
    let mut agent = cluster
        .node(0)
        .proxy_command(&launch)?
        .context("no agent")?;
    for command in [&mut kubectl, &mut agent] {
        command.envs(
            environment
                .split(' ')
                .filter_map(|pair| pair.split_once('=')),
        );
    }
    Ok((kubectl, agent))
}

/// They run beside the API server. The HTTPS proxy is the HTTP one behind the server's certificate.
fn start_proxies(cluster: &Cluster, api: &ControlPlane) -> Result<Vec<Process>> {
    let (dir, ip) = (cluster.scratch_dir()?, GATEWAY.v4);
    let config = dir.join("tinyproxy.conf");
    fs::write(
        &config,
        format!("Listen {ip}\nPort {HTTP_PORT}\nBasicAuth user secret\n"),
    )?;
    let mut http = program("tinyproxy")?;
    http.args(["-d", "-c"]).arg(config);

    let stem = api.proxy_kubeconfig().with_file_name("apiserver");
    let stem = stem.display();
    let mut https = program("socat")?;
    https.arg(format!(
        "OPENSSL-LISTEN:{HTTPS_PORT},bind={ip},fork,verify=0,cert={stem}.crt,key={stem}.key"
    ));
    https.arg(format!("TCP:{ip}:{HTTP_PORT}"));

    let mut socks = program("microsocks")?;
    socks.args(format!("-i {ip} -p {SOCKS_PORT} -u user -P p@ss").split(' '));
    let start = |mut command| cluster.fabric().spawn(&mut command, &dir.join("log"));
    [http, https, socks].into_iter().map(start).collect()
}
