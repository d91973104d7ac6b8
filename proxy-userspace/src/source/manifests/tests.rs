use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use tempfile::tempdir;
use tokio::time::timeout;

use super::*;
use crate::metrics::Metrics;
use crate::model::Model;
use crate::source::{Source, snapshot, start};
use crate::testing::config;

fn service(name: &str) -> String {
    format!(
        "---\nkind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: 10.96.0.1, ports: [{{port: 80}}]}}\n"
    )
}

fn names(model: &Model) -> String {
    let mut names: Vec<_> = model.keys().map(|key| key.name.as_str()).collect();
    names.sort_unstable();
    names.join(" ")
}

struct Follower {
    source: Source,
    model: Model,
}

impl Follower {
    async fn start(path: &Path) -> Result<Self> {
        let config = config(&format!("--manifests {}", path.display()))?;
        Ok(Self {
            source: start(&config, Metrics::new()).await?,
            model: Model::new(config.node_facts()),
        })
    }

    /// The Services after the very next reload, so that a passing wrong state fails the test.
    async fn next(&mut self) -> String {
        loop {
            let event = timeout(Duration::from_secs(20), self.source.events.recv())
                .await
                .unwrap()
                .unwrap();
            let last = event == Event::ListFinished(Resource::Services);
            self.model.apply(event);
            if last {
                return names(&self.model);
            }
        }
    }
}

#[tokio::test]
async fn a_bad_file_keeps_its_last_good_content_and_stops_no_other() {
    let dir = tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    write("a.yaml", &service("a"));
    for ignored in ["README.md", ".a.yaml", "a.yaml~", "a.yaml.swp"] {
        write(ignored, "[");
    }
    let mut follower = Follower::start(dir.path()).await.unwrap();
    assert_eq!(follower.next().await, "a");

    write("a.yaml", &(service("lost") + "  oops: ["));
    write("b.YML", &service("b"));
    assert_eq!(follower.next().await, "a b");
    write("a.yaml", &service("c"));
    assert_eq!(follower.next().await, "b c");
    fs::remove_file(dir.path().join("b.YML")).unwrap();
    assert_eq!(follower.next().await, "c");
}

#[tokio::test]
async fn no_way_of_saving_shows_a_partial_state() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("all.yaml");
    fs::write(&path, service("a") + &service("z")).unwrap();
    let mut follower = Follower::start(dir.path()).await.unwrap();
    assert_eq!(follower.next().await, "a z");

    let mut slow = fs::File::create(&path).unwrap();
    for name in ["b", "z"] {
        std::thread::sleep(Duration::from_millis(200));
        slow.write_all(service(name).as_bytes()).unwrap();
    }
    drop(slow);
    assert_eq!(follower.next().await, "b z");

    fs::write(dir.path().join("new.tmp"), service("c") + &service("z")).unwrap();
    fs::rename(dir.path().join("new.tmp"), &path).unwrap();
    assert_eq!(follower.next().await, "c z");

    fs::rename(&path, dir.path().join("all.yaml~")).unwrap();
    std::thread::sleep(Duration::from_millis(60));
    let mut new = fs::File::create(&path).unwrap();
    std::thread::sleep(Duration::from_millis(200));
    new.write_all((service("d") + &service("z")).as_bytes())
        .unwrap();
    drop(new);
    assert_eq!(follower.next().await, "d z");
}

#[tokio::test]
async fn a_config_map_is_followed_through_its_links() {
    for followed in ["", "all.yaml"] {
        let dir = tempdir().unwrap();
        let publish = |name: &str| {
            fs::create_dir(dir.path().join(format!("..{name}"))).unwrap();
            fs::write(dir.path().join(format!("..{name}/all.yaml")), service(name)).unwrap();
            symlink(format!("..{name}"), dir.path().join("..data_tmp")).unwrap();
            fs::rename(dir.path().join("..data_tmp"), dir.path().join("..data")).unwrap();
        };
        publish("a");
        symlink("..data/all.yaml", dir.path().join("all.yaml")).unwrap();
        let mut follower = Follower::start(&dir.path().join(followed)).await.unwrap();
        assert_eq!(follower.next().await, "a");
        publish("b");
        assert_eq!(follower.next().await, "b");
    }
}

#[tokio::test]
async fn lists_are_unpacked_other_kinds_skipped_and_only_our_node_is_ours() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("cluster");
    let text = "
kind: List
items:
- {kind: Deployment, apiVersion: apps/v1, spec: 3}
- {kind: Service, apiVersion: serving.knative.dev/v1, spec: 3}
- {kind: Node, metadata: {name: here, labels: {topology.kubernetes.io/zone: a}}}
- kind: Node
  metadata: {name: far, labels: {topology.kubernetes.io/zone: b}}
  status: {addresses: [{type: InternalIP, address: 172.16.0.2}]}
---
kind: ServiceList
items: [{metadata: {name: a}, spec: {clusterIP: 10.96.0.1}}]";
    fs::write(&path, text).unwrap();
    let config = config(&format!("--manifests {}", path.display())).unwrap();
    let model = snapshot(&config, Duration::from_secs(20)).await.unwrap();
    assert_eq!(
        (names(&model), model.facts().zone.clone()),
        ("a".into(), Some("a".into()))
    );

    let nodes = Follower::start(&path).await.unwrap().source.nodes;
    assert_eq!(
        nodes.addresses("far").await.unwrap(),
        [std::net::IpAddr::from([172, 16, 0, 2])]
    );
    assert!(nodes.addresses("unknown").await.unwrap().is_empty());
}

#[tokio::test]
async fn an_error_at_start_gives_the_file_the_place_and_the_cause() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("web.yaml");
    let error = async || Follower::start(&path).await.err().unwrap().to_string();
    assert!(error().await.contains("web.yaml: No such file"));
    for (text, expected) in [
        (
            service("a") + &service("b").replace("80", "80000"),
            "document 2: Service b: spec.ports[0].port: invalid value: integer `80000`, expected a port number",
        ),
        (
            service("a").replace("10.96.0.1", "10.96.0"),
            "document 1: Service a: clusterIP \"10.96.0\" is not valid",
        ),
        (
            "kind: List\nitems: [{kind: Pod}, {kind: Service}]".into(),
            "document 1: item 2: Service with no name: missing field `metadata`",
        ),
        (
            "kind: service".into(),
            "document 1: kind \"service\" is misspelt",
        ),
        (
            "kind: Service.".into(),
            "document 1: kind \"Service.\" is misspelt",
        ),
        (
            service("a").replace("kind", "Kind"),
            "document 1: it has no kind, so it is not a Kubernetes object: write \"Kind\" as \"kind\"",
        ),
        (
            service("a").replace("{port", "{Port"),
            "document 1: Service a: spec.ports[0]: missing field `port`; unknown field \"spec.ports.Port\" is ignored: did you mean \"port\"?",
        ),
        (service("''"), "document 1: a Service has an empty name"),
        ("some text".into(), "document 1: it has no kind"),
        ("a: b\n\tc: d".into(), "invalid YAML"),
    ] {
        fs::write(&path, text).unwrap();
        let error = error().await;
        assert!(error.contains(&format!("web.yaml: {expected}")), "{error}");
    }
    fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
    assert!(error().await.contains("larger than the limit of 64 MiB"));
}

#[tokio::test]
async fn a_miscased_key_is_named_once_in_yaml_and_json_and_the_rest_is_served() {
    let dir = tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    let with_node_port = |name| service(name).replace("80}", "80, nodeport: 30080}");
    write("a.yaml", &(with_node_port("a") + &with_node_port("b")));
    write(
        "b.json",
        r#"{"kind": "List", "Items": []}
           {"kind": "Service", "metadata": {"name": "c", "namespace": "Shop"}, "spec": {"clusterIp": "10.96.0.3"}}"#,
    );
    let mut follower = Follower::start(dir.path()).await.unwrap();
    assert_eq!(follower.next().await, "a b");

    let folder = format!("{}/", dir.path().display());
    assert_eq!(
        manifest_warnings(dir.path())
            .join("\n")
            .replace(&folder, ""),
        r#"a.yaml: Service a: unknown field "spec.ports.nodeport" is ignored: did you mean "nodePort"? (2 times in this file)
b.json: List: unknown field "Items" is ignored: did you mean "items"?
b.json: Service c: namespace "Shop" is not a Kubernetes name, so it may not match: use a-z, 0-9 and inner hyphens
b.json: Service c: unknown field "spec.clusterIp" is ignored: did you mean "clusterIP"?
b.json: Service c is skipped: it has no spec.clusterIP"#
    );
}
