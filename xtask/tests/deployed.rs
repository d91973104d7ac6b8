//! The files in `deploy/`, against a real API server, a real agent and a real Prometheus.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Config, Host, Proxy, SocketLb, eventually, program, scenario};
use serde_json::Value;
use toolchain::process::capture;

const OURS: Proxy = Proxy::Ours(SocketLb::All);

fn main() -> ExitCode {
    let config = Config {
        zones: vec!["zone-a".to_owned()],
        ..Config::default()
    };
    let scenarios = [
        scenario!(the_manifests_account_is_enough_and_no_more).alone(),
        scenario!(the_agent_accepts_what_the_chart_gives_it),
        scenario!(every_dashboard_query_and_alert_finds_data),
    ];
    lab::suite::run(&[config], &scenarios)
}

fn deploy(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../deploy")
        .join(name)
}

fn kubectl(c: &Cluster) -> Result<Command> {
    let mut command = program("kubectl")?;
    command
        .arg("--kubeconfig")
        .arg(c.control_plane()?.admin_kubeconfig());
    command.arg("--cache-dir").arg(c.scratch_dir()?);
    Ok(command)
}

fn the_manifests_account_is_enough_and_no_more(c: &Cluster) -> Result<()> {
    let run = |arguments: &str| c.fabric().run(kubectl(c)?.args(arguments.split(' ')));
    let apply = ["apply", "--validate=strict", "--warnings-as-errors", "-f"];
    c.fabric()
        .run(kubectl(c)?.args(apply).arg(deploy("ebpf-proxy.yaml")))?;

    let token = c.scratch_dir()?.join("token");
    fs::write(
        &token,
        run("-n kube-system create token ebpf-proxy")?.trim(),
    )?;
    let mut kubeconfig: Value =
        serde_json::from_slice(&fs::read(c.control_plane()?.proxy_kubeconfig())?)?;
    kubeconfig["users"][0]["user"]["tokenFile"] = token.to_str().into();
    let kubeconfig_file = token.with_file_name("kubeconfig");
    fs::write(&kubeconfig_file, kubeconfig.to_string())?;

    let node = c.node(0);
    node.stop_proxy()?;
    node.start_proxy(OURS.with_flags(&[&format!("--kubeconfig={}", kubeconfig_file.display())]))?;
    let backend = node.backend("a")?;
    let web = c.service("web", |s| s.backends([&backend]))?;
    node.pod("client")?
        .reaches(web.cluster_ip(80), [&backend])?;
    eventually(|| get(node, "http://127.0.0.1:10256/readyz"))?;
    let metrics = get(node, "http://127.0.0.1:10249/metrics")?;
    ensure!(
        !metrics.contains(r#"code="403""#),
        "the agent was refused something"
    );

    let account = "--as=system:serviceaccount:kube-system:ebpf-proxy";
    for forbidden in ["get secrets", "get pods", "delete node node-0"] {
        let refusal = run(&format!("{account} {forbidden}")).err();
        ensure!(
            refusal.is_some_and(|error| format!("{error:#}").contains("Forbidden")),
            "the account may {forbidden}"
        );
    }
    Ok(())
}

fn the_agent_accepts_what_the_chart_gives_it(c: &Cluster) -> Result<()> {
    let dir = c.scratch_dir()?;
    let servers = format!("--set=apiServers={{{}}}", c.control_plane()?.url());
    let rendered = capture(
        program("helm")?
            .args(["template", "--namespace=kube-public", &servers])
            .args([
                "--set=config.clusterCIDR=10.244.0.0/16",
                "--set=monitoring.dashboard=true",
            ])
            .arg(deploy("chart")),
    )?;
    fs::write(dir.join("chart.yaml"), rendered)?;
    let apply = [
        "apply",
        "--dry-run=server",
        "--validate=strict",
        "--output=json",
        "-f",
    ];
    let accepted = c
        .fabric()
        .run(kubectl(c)?.args(apply).arg(dir.join("chart.yaml")))?;
    let accepted: Value = serde_json::from_str(&accepted)?;
    let field = |pointer| {
        let mut objects = accepted["items"].as_array().into_iter().flatten();
        objects
            .find_map(|object| object.pointer(pointer))
            .context(pointer)
    };

    let config = field("/data/config.conf")?.as_str().unwrap_or_default();
    fs::write(dir.join("config.conf"), config)?;
    let arguments = field("/spec/template/spec/containers/0/args")?;
    let arguments = serde_json::from_value::<Vec<String>>(arguments.clone())?
        .into_iter()
        .map(|argument| {
            argument
                .replace("/var/lib/kube-proxy", &dir.to_string_lossy())
                .replace("$(NODE_NAME)", "some-node")
        });
    // With this flag the agent checks its settings and exits, having touched nothing.
    let effective = dir.join("effective");
    c.node(0).run(
        c.node(0)
            .cli()?
            .args(arguments)
            .arg("--write-config-to")
            .arg(&effective),
    )?;
    let effective = fs::read_to_string(effective)?;
    for setting in [
        "10.244.0.0/16",
        "some-node",
        "/var/lib/kube-proxy/kubeconfig.conf",
    ] {
        ensure!(effective.contains(setting), "no {setting} in:\n{effective}");
    }
    Ok(())
}

fn every_dashboard_query_and_alert_finds_data(c: &Cluster) -> Result<()> {
    let (node, dir) = (c.node(0), c.scratch_dir()?);
    let backend = node.backend("a")?;
    let web = c.service("web", |s| s.backends([&backend]))?;
    let client = node.pod("client")?;
    let connect = || client.reaches(web.cluster_ip(80), [&backend]);
    connect()?;
    let metrics = get(node, "http://127.0.0.1:10249/metrics")?;
    promtool_accepts(&metrics, &dir)?;

    let alerts = fs::read_to_string(deploy("chart/monitoring/alerts.yaml"))?;
    let words = alerts.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in
        words.filter(|word| word.starts_with("ebpf_proxy_") || word.starts_with("kubeproxy_"))
    {
        ensure!(
            metrics.contains(&format!("# TYPE {name} ")),
            "an alert uses the missing {name}"
        );
    }

    let scrape = "scrape_configs: [{job_name: agents, scrape_interval: 500ms, \
                  static_configs: [{targets: ['127.0.0.1:10249']}]}]";
    fs::write(dir.join("prometheus.yml"), scrape)?;
    let mut prometheus = program("prometheus")?;
    prometheus
        .current_dir(&dir)
        .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
        .arg("--web.listen-address=127.0.0.1:9090");
    let _prometheus = node.spawn(&mut prometheus, &dir.join("log"))?;

    let queries = dashboard_queries()?;
    ensure!(!queries.is_empty(), "the dashboard has no query");
    queries
        .iter()
        .try_for_each(|query| eventually(|| connect().and_then(|_| has_data(node, query))))
}

fn promtool_accepts(metrics: &str, dir: &Path) -> Result<()> {
    // A gauge named like a counter. The name is kube-proxy's.
    let inherited = "kubeproxy_sync_proxy_rules_no_local_endpoints_total";
    fs::write(dir.join("metrics"), metrics.replace(inherited, "renamed"))?;
    let mut promtool = program("promtool")?;
    let metrics = fs::File::open(dir.join("metrics"))?;
    let output = promtool
        .args(["check", "metrics"])
        .stdin(metrics)
        .output()?;
    ensure!(
        output.status.success(),
        "promtool: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

/// With Grafana's variables filled in.
fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value =
        serde_json::from_slice(&fs::read(deploy("chart/monitoring/dashboard.json"))?)?;
    let panels = dashboard["panels"].as_array().into_iter().flatten();
    panels
        .flat_map(|panel| panel["targets"].as_array().into_iter().flatten())
        .map(|target| {
            let query = target["expr"].as_str().context("a target has no query")?;
            Ok(query
                .replace("$job", "agents")
                .replace("$instance", ".+")
                .replace("$__rate_interval", "1m"))
        })
        .collect()
}

fn has_data(node: &Host, query: &str) -> Result<()> {
    let mut request = curl("http://127.0.0.1:9090/api/v1/query")?;
    let answer = node.run(request.args(["--data-urlencode", &format!("query={query}")]))?;
    let answer: Value = serde_json::from_str(&answer)?;
    ensure!(
        !answer["data"]["result"][0].is_null(),
        "{query} gave {answer}"
    );
    Ok(())
}

fn get(host: &Host, url: &str) -> Result<String> {
    host.run(&mut curl(url)?)
}

fn curl(url: &str) -> Result<Command> {
    let mut curl = program("curl")?;
    curl.args([
        "--fail",
        "--silent",
        "--show-error",
        "--noproxy",
        "*",
        "--max-time",
        "20",
        url,
    ]);
    Ok(curl)
}
