//! `check` reads the cluster, and names what would be served otherwise than by kube-proxy.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Cni, Config, Kind, Node, Policy, Proxy, Source, program, scenario, sctp, tcp};
use serde_json::{Value, json};

use crate::check::{check, finds};
use crate::support::{DATAPATH, find, has_line, json, text, without_api_server};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(each_difference_is_named_beside_kube_proxy)
            .when(|config| config.source == Source::Kubernetes),
        scenario!(manifests_are_read_as_the_agent_reads_them)
            .when(without_api_server)
            .alone(),
    ]
}

/// The check warns of exactly these items, each of which is given by some of its parts.
fn names(findings: &Value, name: &str, expected: &[&[&str]]) -> Result<()> {
    finds(findings, name, "warn", &[])?;
    let items = find(findings, json!({"check": name}))?["items"].clone();
    let items: Vec<String> = serde_json::from_value(items)?;
    ensure!(items.len() == expected.len(), "{name} has {items:#?}");
    (expected.iter()).try_for_each(|parts| has_line(&items.join("\n"), parts))
}

/// No agent ever runs in this cluster, and the command has only kube-proxy's rights.
fn each_difference_is_named_beside_kube_proxy(_: &Cluster) -> Result<()> {
    let c = &Cluster::start(Config {
        zones: vec!["zone-a".into()],
        ..Config::new(Cni::Routed, Proxy::Iptables)
    })?;
    let node = c.node(0);
    let (pod, on_host) = (node.backend("a")?, node.host_network_backend("b")?);
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_policy(Policy::Local)
            .ports([tcp(80), sctp(90)])
            .external_ips(c.external_ips().both())
            .backends([&pod, &on_host])
    })?;
    let file = c.scratch_dir()?.join("config.conf");
    let configure = |settings: &str| {
        let kubeconfig = c.control_plane()?.proxy_kubeconfig();
        let text = format!(
            "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration
clientConnection: {{kubeconfig: {kubeconfig:?}}}\nconntrack: {{maxPerCore: 0}}\n{settings}"
        );
        anyhow::Ok(fs::write(&file, text)?)
    };
    let line = format!("check --config={}", file.display());

    // As `kubectl exec` runs it in the agent's pod.
    configure("clusterCIDR: 10.240.0.0/12")?;
    let mut command = node.cli()?;
    let table = node.run(command.args(line.split(' ')).env("NODE_NAME", node.name()))?;
    ensure!(
        table.lines().skip(1).all(|row| row.contains("  ok  ")),
        "{table}"
    );
    has_line(&table, &["kubernetes", "v1."])?;
    has_line(&table, &["kube-proxy-rules", "is serving"])?;
    has_line(&table, &["routes", "10.96.", "fd00:96:"])?;

    a_dump_has_no_unknown_field(c)?;

    let at = |name, ip: IpAddr, port| {
        c.service_nowait(name, |s| s.ports([tcp(port)]).external_ips([ip]))
    };
    let api: IpAddr = [192, 168, 0, 1].into();
    let captor = at("captor", api, 6443)?;
    let stranger = at("stranger", [203, 0, 113, 9].into(), 80)?;
    let on_link = at("on-link", [192, 168, 0, 77].into(), 80)?;
    let rival = at("rival", web.cluster_ips.v4.into(), 80)?;
    let labelled = c.service_nowait("labelled", |s| {
        s.with(|s| (s.labels).insert("service.kubernetes.io/headless".into(), String::new()))
    })?;
    let misnamed = (0..12).map(|_| c.service_nowait("typo", |s| s.annotation(DATAPATH, "c\x1b")));
    let misnamed = misnamed.collect::<Result<Vec<_>>>()?;
    node.nft(&format!(
        "table ip own {{ chain divert {{ type nat hook prerouting priority -150; ip daddr {} redirect; }}; }}",
        stranger.cluster_ips.v4
    ))?;
    for rule in ["-A INPUT -j ACCEPT", "-P INPUT DROP"] {
        node.run(program("iptables-nft")?.args(rule.split(' ')))?;
    }
    configure("clusterCIDR: 10.250.0.0/16\nmode: ipvs\nipvs: {scheduler: wrr}\nbindaddress: '::'")?;
    let line = format!(
        "{line} --hostname-override={} --max-frontends=5 --external-ip-allowlist={}",
        node.name(),
        (web.external_ips.iter())
            .chain(&on_link.external_ips)
            .chain([&api, &web.cluster_ips.v4.into()])
            .map(|ip| format!("{ip}/{}", if ip.is_ipv4() { 32 } else { 128 }))
            .collect::<Vec<_>>()
            .join(",")
    );

    let findings = json(node, &line)?;
    let (pod_ip, web_ip) = (pod.ips().v4.to_string(), web.cluster_ips.v4.to_string());
    let health_port = web.health_check_port.context("no health port")?.to_string();
    let expected: [(_, &[&[&str]]); 9] = [
        (
            "addresses",
            &[
                &[&captor.name, "API server's address"],
                &[&stranger.name, "203.0.113.9", "allowlist"],
            ],
        ),
        ("conflicts", &[&[&rival.name, "loses TCP", &web_ip]]),
        ("labels", &[&[&labelled.name]]),
        ("capacity", &[&["--max-frontends is 5"]]),
        ("dnat-rules", &[&[&stranger.name, "ip own divert"]]),
        ("health-check-ports", &[&[&web.name, &health_port]]),
        ("arp", &[&[&on_link.name, "192.168.0.77"]]),
        (
            "pod-range",
            &[
                &["Node's 10.240.0.0/16"],
                &[&pod_ip, &web.name],
                &["/marker"],
            ],
        ),
        (
            "settings",
            &[&["\"wrr\"", "round-robin"], &["did you mean bindAddress"]],
        ),
    ];
    for (name, items) in expected {
        names(&findings, name, items)?;
    }
    let all: Vec<_> = (misnamed.iter().map(|typo| [&*typo.name, r"\u{1b}"])).collect();
    let all: Vec<_> = all.iter().map(|parts| &parts[..]).collect();
    names(&findings, "annotations", &all)?;
    let table = text(node, &line)?;
    ensure!(table.matches("/typo-").count() == 10, "{table}");
    has_line(&table, &["and 2 more"])?;

    let findings = json(node, &format!("{line} --hostname-override=nobody"))?;
    finds(&findings, "node", "warn", &["no Node is named nobody"])?;
    unusable_servers_leave_the_nodes_checks(node, &line)?;
    ensure!(!node.pin_dir().exists(), "the check pinned something");
    Ok(())
}

fn a_dump_has_no_unknown_field(c: &Cluster) -> Result<()> {
    let dir = c.scratch_dir()?;
    for (group, plural) in [
        ("api/v1", "services"),
        ("api/v1", "nodes"),
        ("apis/discovery.k8s.io/v1", "endpointslices"),
        ("apis/networking.k8s.io/v1", "servicecidrs"),
    ] {
        let list = c.control_plane()?.get(&format!("/{group}/{plural}"))?;
        fs::write(dir.join(format!("{plural}.json")), list.to_string())?;
    }
    let (findings, _) = check(c.node(0), &format!("--manifests={}", dir.display()))?;
    finds(&findings, "manifests", "ok", &[])
}

fn unusable_servers_leave_the_nodes_checks(node: &Node, line: &str) -> Result<()> {
    let closed = format!("{line} --master=192.168.0.1:1");
    let findings = json(node, &closed)?;
    finds(&findings, "cluster", "warn", &["192.168.0.1:1", "refused"])?;
    finds(&findings, "programs", "ok", &["accepts all"])?;
    let findings = json(node, &format!("{closed},192.168.0.1:6443"))?;
    finds(&findings, "cluster", "ok", &["Services read"])
}

fn manifests_are_read_as_the_agent_reads_them(c: &Cluster) -> Result<()> {
    let (node, shared) = (c.node(0), c.external_ips().v4.into());
    let file = c.manifests()?.join("typo.yaml");
    fs::write(
        &file,
        "{kind: Service, metadata: {name: typo}, spec: {clusterIp: 10.96.9.9}}",
    )?;
    let claimants = ["a", "b"].map(|name| {
        let backend = node.backend(name)?;
        let service = c.service(name, |s| {
            (s.ports([tcp(80)]).external_ips([shared])).backends([&backend])
        })?;
        anyhow::Ok((service, backend))
    });
    let claimants = claimants.into_iter().collect::<Result<Vec<_>>>()?;

    let (findings, _) = check(node, &format!("--manifests={}", file.display()))?;
    let typo = ["typo.yaml", "\"spec.clusterIp\"", "mean \"clusterIP\""];
    names(&findings, "manifests", &[&typo, &["typo is skipped"]])?;
    has_line(&node.proxy_log(), &typo)?;

    let (findings, _) = check(node, &format!("--manifests={}", c.manifests()?.display()))?;
    fs::remove_file(file)?;
    names(&findings, "conflicts", &[&[&shared.to_string()]])?;
    let conflict = find(&findings, json!({"check": "conflicts"}))?["items"][0].as_str();
    let (winner, backend) = (claimants.iter())
        .find(|(service, _)| conflict.is_some_and(|text| text.ends_with(&service.name)))
        .context("neither Service wins")?;
    let client = node.pod("client")?;
    client.reaches(winner.external_ip(80), [backend]).map(drop)
}
