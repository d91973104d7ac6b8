//! `--observe`. A node can have one observer, so each scenario runs alone.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Host, Kind, Launch, Node, Observer, PATIENCE, Policy, Proxy, SocketLb};
use lab::{Spec, Targets, meanwhile, program, scenario};

const SHORT_GRACE: Duration = Duration::from_millis(100);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(it_changes_nothing_and_counts_each_connection).alone(),
        scenario!(each_planted_difference_is_named).alone(),
        scenario!(a_change_in_flight_is_no_difference).alone(),
    ]
}

/// Ours, in the mode of the node's kube-proxy.
pub fn ours(c: &Cluster, flags: &[&str]) -> Launch {
    let mode = match c.config().launch.proxy {
        Proxy::Nftables => "--proxy-mode=nftables",
        _ => "--proxy-mode=iptables",
    };
    Proxy::Ours(SocketLb::All).with_flags(&[&[mode], flags].concat())
}

fn connect(client: &Host, targets: &Targets) -> Result<()> {
    (targets.iter()).try_for_each(|target| client.probe(*target, PATIENCE)?.answer().map(drop))
}

/// All that an agent could change on a node.
fn state_of(node: &Node) -> Result<String> {
    // A bridge and its ports show running timers.
    let script = "nft --stateless list ruleset; ip route show table all; tc qdisc
        ip -details address | sed -E 's/_timer +[0-9.]+/_timer/g'
        grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/netfilter --exclude=nf_conntrack_count; true";
    let state = node.run(program("sh")?.args(["-c", script]))?;
    let pinned = node.pin_dir().exists();
    Ok(format!(
        "{:?} {pinned} {:#?}",
        node.attachments()?,
        Vec::from_iter(state.lines())
    ))
}

fn it_changes_nothing_and_counts_each_connection(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (a, b, client) = (
        node.backend("a")?,
        c.node(1).backend("b")?,
        node.pod("client")?,
    );
    let outsider = c.outsider("outsider")?;
    let web = c.service("web", |s| s.kind(Kind::NodePort).backends([&a, &b]))?;

    let before = state_of(node)?;
    let observer = Observer::start(c, node, ours(c, &["--probe-port=10266"]), SHORT_GRACE)?;
    observer.await_grace();
    let mut made = 0;
    for (client, targets) in [
        (&client, web.cluster_ip(80)),
        (&*a, web.cluster_ip(80)),
        (&**node, web.cluster_ip(80) + web.node_port(node, 80)),
        (&outsider, web.node_port(node, 80)),
    ] {
        connect(client, &targets)?;
        made += targets.len();
    }
    connect(&client, &Targets::new(b.ips().both(), lab::BACKEND_PORT))?;

    let found = observer.findings()?;
    ensure!(
        found["same"] == made && found["different"] == 0,
        "{made} made: {found}"
    );
    let get = |port, path| node.http_get((Ipv4Addr::LOCALHOST, port).into(), path);
    let (_, metrics) = get(10269, "/metrics")?;
    for (verdict, count) in [("same", made), ("different", 0)] {
        let line =
            format!("ebpf_proxy_observed_connections_total{{verdict=\"{verdict}\"}} {count}\n");
        ensure!(metrics.contains(&line), "no {line} in {metrics}");
    }
    ensure!(get(10266, "/readyz")?.0 == 200);
    let after = state_of(node)?;
    let changed = Vec::from_iter(
        before
            .lines()
            .zip(after.lines())
            .filter(|(a, b)| a != b)
            .take(5),
    );
    ensure!(before == after, "the node changed: {changed:#?}");

    node.kill_proxy();
    for port in [10249, 10256] {
        ensure!(get(port, "/healthz").is_err(), "port {port} is taken");
    }
    ensure!(!observer.process.log().contains("can't listen"));
    Ok(())
}

struct Plant<'a> {
    flags: &'a [&'a str],
    /// What the observer is told of the Service, in place of the truth.
    edit: Option<&'a dyn Fn(&mut Spec)>,
    client: &'a Host,
    targets: Targets,
    reason: &'a str,
    words: &'a str,
}

fn each_planted_difference_is_named(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (far, other, pod) = (
        c.node(1).backend("far")?,
        node.backend("other")?,
        node.pod("client")?,
    );
    let (outsider, external) = (c.outsider("outsider")?, c.external_ips());
    let web = c.service("web", |s| {
        s.kind(Kind::LoadBalancer)
            .external_ips(external.both())
            .backends([&far])
    })?;
    for ip in web.balancer_ips.iter().copied().chain(external.both()) {
        let family = lab::Family::of(ip);
        outsider.ip(&format!("route add {ip} via {}", node.ips().of(family)))?;
    }
    node.stop_proxy()?;
    let no_pods = "--cluster-cidr=10.99.0.0/16";
    node.start_proxy(c.config().launch.proxy.with_flags(&[no_pods]))?;
    c.settle()?;

    let plant = |client, targets, reason, words| Plant {
        flags: &[],
        edit: None,
        client,
        targets,
        reason,
        words,
    };
    let (v4, v6) = (web.cluster_ip(80).v4(), web.cluster_ip(80).v6());
    let (node_port, listener) = (
        web.node_port(node, 80),
        node.host_network_backend("listener")?,
    );
    let listened = listener.endpoint().port;
    let is_no_pod = [no_pods];
    let plants = [
        Plant {
            flags: &["--masquerade-all"],
            ..plant(
                &pod,
                v6.clone(),
                "masqueraded",
                "kube-proxy keeps its address",
            )
        },
        plant(
            &pod,
            v4.clone(),
            "not_masqueraded",
            "and kube-proxy makes it",
        ),
        Plant {
            flags: &is_no_pod,
            ..plant(&pod, v4.tcp(), "not_masqueraded", "--socket-lb host")
        },
        Plant {
            flags: &["--nodeport-addresses=10.99.0.0/16"],
            ..plant(&outsider, node_port.v4(), "not_served", "nodePortAddresses")
        },
        Plant {
            flags: &["--external-ip-allowlist=10.99.0.0/16"],
            ..plant(
                &outsider,
                web.external_ip(80),
                "not_served",
                "--external-ip-allowlist",
            )
        },
        Plant {
            edit: Some(&|s| _ = s.backends([&other])),
            ..plant(&pod, v6.clone(), "backend", "not an endpoint")
        },
        Plant {
            edit: Some(&|s| _ = s.endpoints([other.endpoint(), far.endpoint().unready()])),
            ..plant(&pod, v6.clone(), "backend", "not ready")
        },
        Plant {
            edit: Some(&|s| _ = s.external_policy(Policy::Local)),
            ..plant(&outsider, node_port.clone(), "backend", "not on this node")
        },
        Plant {
            edit: Some(&|s| s.source_ranges = vec!["10.99.0.0/16".into()]),
            ..plant(
                &outsider,
                web.balancer(80).v4(),
                "source_range",
                "loadBalancerSourceRanges",
            )
        },
        Plant {
            edit: Some(&|s| _ = s.node_ports.insert(80, listened)),
            ..plant(
                &outsider,
                Targets::new(node.ips().both(), listened),
                "not_translated",
                "leaves it alone",
            )
        },
    ];
    plants.iter().try_for_each(|plant| {
        (is_named(c, &web, plant)).with_context(|| format!("{}: {}", plant.reason, plant.words))
    })
}

fn is_named(c: &Cluster, service: &Spec, plant: &Plant) -> Result<()> {
    let mut launch = ours(c, plant.flags);
    if let Some(edit) = plant.edit {
        let mut told = service.clone();
        edit(&mut told);
        launch
            .flags
            .push(Observer::misinformed(c, c.node(0), [&told])?);
    }
    let observer = Observer::start(c, c.node(0), launch, SHORT_GRACE)?;
    observer.await_grace();
    connect(plant.client, &plant.targets)?;

    let found = observer.findings()?;
    ensure!(
        found["different"] == plant.targets.len() && found["same"] == 0,
        "{found}"
    );
    for difference in found["differences"].as_array().context("no list")? {
        ensure!(difference["reason"] == plant.reason, "{found}");
    }
    let table = c.node(0).run(c.node(0).cli()?.arg("status"))?;
    for text in [table, observer.process.log()] {
        let name = format!("default/{}", service.name);
        let is_told = [&*name, plant.reason, plant.words].map(|part| text.contains(part));
        ensure!(is_told == [true; 3], "{text}");
    }
    Ok(())
}

/// Each proxy in turn is stopped while the backend changes. Only a longer lag is a difference.
fn a_change_in_flight_is_no_difference(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    let (a, b, client) = (
        node.backend("a")?,
        c.node(1).backend("b")?,
        node.pod("client")?,
    );
    let mut web = c.service("web", |s| s.backends([&a]))?;
    let targets = web.cluster_ip(80).tcp();
    let stop_kube_proxy = |is_stopped| {
        let mut proxy = node.proxy();
        let proxy = proxy.as_mut().context("no kube-proxy")?;
        if is_stopped {
            proxy.pause()
        } else {
            proxy.resume()
        }
    };

    let mut observer = Observer::start(c, node, ours(c, &[]), Duration::from_secs(60))?;
    let made = meanwhile(
        Duration::from_millis(20),
        || connect(&client, &targets),
        || {
            stop_kube_proxy(true)?;
            web.change_nowait(|s| s.backends([&b]))?;
            thread::sleep(Duration::from_millis(300));
            stop_kube_proxy(false)?;
            c.settle()?;
            observer.process.pause()?;
            web.change(|s| s.backends([&a]))?;
            observer.process.resume()
        },
    )?;
    let made = made.into_iter().collect::<Result<Vec<()>>>()?.len() * targets.len();
    lab::eventually(|| {
        // A connection that the observer hears of before its change waits out the grace.
        let found = observer.status()?;
        let count = |field: &str| found[field].as_u64().unwrap_or_default() as usize;
        ensure!(
            count("same") + count("pending") >= made,
            "{made} made: {found}"
        );
        ensure!(
            count("pending") < count("same") && count("different") == 0,
            "{found}"
        );
        Ok(())
    })?;
    drop(observer);

    let observer = Observer::start(c, node, ours(c, &[]), SHORT_GRACE)?;
    stop_kube_proxy(true)?;
    web.change_nowait(|s| s.backends([&b]))?;
    let outcome = lab::eventually(|| {
        connect(&client, &targets)?;
        let found = observer.findings()?;
        ensure!(found["differences"][0]["reason"] == "backend", "{found}");
        Ok(())
    });
    stop_kube_proxy(false).and(outcome)
}
