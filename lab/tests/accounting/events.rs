//! Kubernetes Events, for what a Service's owner can fix.

use anyhow::{Context, Result, ensure};
use lab::suite::Scenario;
use lab::{Cluster, Spec, in_parallel, scenario, within};
use serde_json::{Value, json};

use crate::support::SETTLING;

const POSTS: &str = "rest_client_requests_total{code=\"409\"";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(three_nodes_leave_one_event_for_each_problem).alone(),
        scenario!(a_full_table_is_an_event).alone(),
        scenario!(without_the_right_the_agent_logs_and_goes_on).alone(),
    ]
}

/// Each one's reason and message, found by uid as `kubectl describe` finds them. The API server
/// sometimes posts one of its own, when it checks its address allocations.
fn events(c: &Cluster, web: &Spec) -> Result<Vec<String>> {
    let (api, base) = (c.control_plane()?, "/api/v1/namespaces/default");
    let service = api.get(&format!("{base}/services/{}", web.name))?;
    let uid = service["metadata"]["uid"].as_str().context("no uid")?;
    let list = api.get(&format!(
        "{base}/events?fieldSelector=involvedObject.uid%3D{uid},source%3Debpf-proxy"
    ))?;
    let line = |event: &Value| format!("{} {}", event["reason"], event["message"]);
    let mut lines = Vec::from_iter(list["items"].as_array().into_iter().flatten().map(line));
    lines.sort();
    Ok(lines)
}

fn three_nodes_leave_one_event_for_each_problem(c: &Cluster) -> Result<()> {
    let duplicates = || {
        (c.nodes()
            .iter()
            .map(|node| node.metric(POSTS).unwrap_or(0.0)))
        .sum::<f64>()
    };
    let (before, a) = (duplicates(), c.node(0).backend("a")?);
    let mut web = c.service("web", |s| {
        s.kind(lab::Kind::LoadBalancer)
            .annotation("ebpf-proxy/slow-start", "soon");
        s.with(|s| s.balancer_ips = vec![[127, 0, 0, 1].into()])
    })?;
    within(SETTLING, || {
        ensure!(duplicates() == before + 4.0, "{}", duplicates());
        Ok(())
    })?;
    // Another change posts nothing again.
    web.change(|s| s.backends([&a]))?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    let found = events(c, &web)?;
    ensure!(
        matches!(&found[..], [address, annotation]
            if address.starts_with("\"AddressRefused\" \"127.0.0.1")
                && annotation.starts_with("\"BadAnnotation\" \"ebpf-proxy/slow-start")),
        "{found:#?}"
    );
    ensure!(duplicates() == before + 4.0);
    Ok(())
}

fn a_full_table_is_an_event(c: &Cluster) -> Result<()> {
    let node = c.node(0);
    node.kill_proxy();
    node.start_proxy(node.launch().proxy.with_flags(&["--max-backends=30"]))?;
    node.wait_until_ready()?;
    let endpoints = (0..40).map(|number| c.far_endpoint(number));
    let web = c.service_nowait("web", |s| {
        s.families(&[lab::Family::V4]).endpoints(endpoints)
    })?;
    within(SETTLING, || {
        let found = events(c, &web)?;
        ensure!(
            matches!(&found[..], [one] if one.contains("TableFull") && one.contains("backends")),
            "{found:?}"
        );
        Ok(())
    })
}

fn without_the_right_the_agent_logs_and_goes_on(c: &Cluster) -> Result<()> {
    let (api, path) = (
        c.control_plane()?,
        "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node-proxier",
    );
    let all = api.get(path)?["rules"].take();
    let rules = all.as_array().into_iter().flatten();
    let fewer = Vec::from_iter(rules.filter(|rule| rule["resources"] != json!(["events"])));
    api.request("PATCH", path, &json!({"rules": fewer}))?;
    let a = c.node(1).backend("a")?;
    let story = || {
        let web = within(SETTLING, || {
            let web = c.service("web", |s| {
                s.backends([&a]).annotation("ebpf-proxy/split", "all")
            })?;
            ensure!(c.node(0).proxy_log().contains("can't post Events"));
            Ok(web)
        })?;
        c.node(0).pod("client")?.reaches(web.cluster_ip(80), [&a])?;
        ensure!(c.node(0).proxy_log().matches("can't post Events").count() == 1);
        Ok(())
    };
    let result = story();
    api.request("PATCH", path, &json!({"rules": all}))?;
    // They would post nothing for ten minutes.
    in_parallel(c.nodes(), |node| node.restart_proxy())?;
    result
}
