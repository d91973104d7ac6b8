//! The Helm chart, the manifest that is made from it, and its alerts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use toolchain::process::capture;

const RENDER: &str = "template ebpf-proxy deploy/chart --namespace kube-system";
const TWO_SERVERS: &str = "--set apiServers={https://192.0.2.1:6443,https://192.0.2.2:6443}";

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn helm(arguments: &str) -> Result<String> {
    let mut helm = Command::new("helm");
    capture(
        helm.args(arguments.split_whitespace())
            .current_dir(workspace()),
    )
}

fn render(settings: &str) -> Result<String> {
    helm(&format!("{RENDER} {settings}"))
}

#[test]
fn the_chart_passes_lint_with_each_part_on_and_off() -> Result<()> {
    let monitoring = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true";
    let everything = format!(
        "{TWO_SERVERS} --set {monitoring},monitoring.labels.a=b,podLabels.a=b,podAnnotations.a=b"
    );
    for settings in ["", &everything, "--set mode=observe", "--set mode=remove"] {
        let report = helm(&format!("lint --strict deploy/chart {settings}"))?;
        assert!(report.contains("0 chart(s) failed"), "{report}");
    }
    Ok(())
}

#[test]
fn the_manifest_is_the_chart_with_its_defaults() -> Result<()> {
    assert!(
        fs::read_to_string(workspace().join("deploy/ebpf-proxy.yaml"))? == render("")?,
        "they differ: run `helm {RENDER} > deploy/ebpf-proxy.yaml`"
    );
    Ok(())
}

#[test]
fn api_servers_replace_kubeadms_config_map() -> Result<()> {
    let rendered = render(&format!(
        "{TWO_SERVERS} --set config.clusterCIDR=10.244.0.0/16"
    ))?;
    assert!(rendered.contains("--master=https://192.0.2.1:6443,https://192.0.2.2:6443"));
    assert!(rendered.contains("clusterCIDR: 10.244.0.0/16"));
    assert!(!rendered.contains(r#"name: "kube-proxy""#));
    Ok(())
}

#[test]
fn off_needs_no_quotes_in_a_values_file() -> Result<()> {
    let values = tempfile::NamedTempFile::new()?;
    fs::write(&values, "socketLB: off\n")?;
    let rendered = render(&format!("--values {}", values.path().display()))?;
    assert!(rendered.contains("- --socket-lb=off\n"));
    Ok(())
}

#[test]
fn the_tc_path_is_on_unless_a_value_turns_it_off() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (value, flag) in [
        ("on", "on"),
        ("'on'", "on"),
        ("null", "on"),
        ("off", "off"),
        ("'off'", "off"),
    ] {
        fs::write(&file, format!("tcLB: {value}\n"))?;
        let rendered = render(&format!("--values {}", file.path().display()))?;
        assert!(rendered.contains(&format!("- --tc-lb={flag}\n")), "{value}");
    }
    Ok(())
}

#[test]
fn each_value_reaches_the_daemon_set() -> Result<()> {
    let digest = format!("sha256:{}", "0".repeat(64));
    let (by_digest, pinned) = (
        format!("image.digest={digest}"),
        format!("ebpf-proxy@{digest}\""),
    );
    // What it must then have, and what it must not.
    #[rustfmt::skip]
    let cases = [
        (&*by_digest, &*pinned, "ebpf-proxy:"),
        ("minReadySeconds=30", "minReadySeconds: 30", "minReadySeconds: 0"),
        ("maxUnavailable=3", "maxUnavailable: 3", "10%"),
        ("updateStrategy.type=OnDelete", "type: OnDelete", "rollingUpdate"),
        ("securityContext.privileged=false", "HostToContainer", "Bidirectional"),
        ("mode=observe", "- --observe\n", "10256"),
        ("mode=observe", "containerPort: 10269", "10249"),
        ("mode=remove,nodeSelector.pool=new", "- --until-kube-proxy", "pool: new"),
        ("mode=remove,updateStrategy.type=OnDelete", "RollingUpdate", "OnDelete"),
        ("mode=remove,remove.waitForKubeProxy=false", "- --cleanup", "--until-kube-proxy"),
    ];
    for (setting, present, absent) in cases {
        let rendered = render(&format!(
            "--show-only templates/daemonset.yaml --set {setting}"
        ))?;
        assert!(
            rendered.contains(present) && !rendered.contains(absent),
            "{setting}: {rendered}"
        );
    }
    Ok(())
}

/// As after `helm upgrade --reuse-values` from the first release.
#[test]
fn the_values_that_an_earlier_chart_lacked_may_be_missing() -> Result<()> {
    let added = "image.digest ports.probe ports.observeMetrics securityContext updateStrategy minReadySeconds remove";
    let missing = String::from_iter(added.split(' ').map(|name| format!(" --set {name}=null")));
    for (given, mode) in [
        ("null", "serve"),
        ("observe", "observe"),
        ("remove", "remove"),
    ] {
        assert_eq!(
            render(&format!("--set mode={given} {missing}"))?,
            render(&format!("--set mode={mode}"))?
        );
    }
    Ok(())
}

/// Applied with the rest, it would remove the proxy at once.
#[test]
fn a_template_has_no_uninstall_hook() -> Result<()> {
    assert!(!render("")?.contains("helm.sh/hook"));
    Ok(())
}

#[test]
fn values_that_cannot_work_are_refused_by_name() {
    for (setting, cause) in [
        ("existingConfigMap=", "set apiServers or existingConfigMap"),
        ("config.clusterCIDR=10.244.0.0/16", "needs apiServers"),
        ("apiServers={192.0.2.1}", "apiServers"),
        ("socketLB=pods", "socketLB"),
        ("tcLB=pods", "tcLB"),
        ("mode=watch", "mode"),
        ("image.digest=0123", "digest"),
        (
            "updateStrategy.rollingUpdate.maxSurge=10%",
            "maxSurge must be 0",
        ),
        ("apiServer=https://192.0.2.1", "apiServer"),
    ] {
        let error = render(&format!("--set {setting}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{setting}: {error}");
    }
}

#[test]
fn each_alert_fires_for_its_fault_and_not_for_a_healthy_node() -> Result<()> {
    for arguments in [
        ["check", "rules", "deploy/chart/monitoring/alerts.yaml"],
        ["test", "rules", "deploy/tests/alerts.yaml"],
    ] {
        let report = capture(
            Command::new("promtool")
                .args(arguments)
                .current_dir(workspace()),
        )?;
        assert!(report.contains("SUCCESS"), "{report}");
    }

    let cases = include_str!("../../deploy/tests/alerts.yaml");
    for line in include_str!("../../deploy/chart/monitoring/alerts.yaml").lines() {
        if let Some(alert) = line.trim().strip_prefix("- alert: ") {
            assert!(
                cases.contains(&format!("alertname: {alert}\n")),
                "{alert} has no test"
            );
        }
    }
    Ok(())
}
