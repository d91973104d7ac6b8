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
    for settings in ["", &everything] {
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
fn values_that_cannot_work_are_refused_by_name() {
    for (setting, cause) in [
        ("existingConfigMap=", "set apiServers or existingConfigMap"),
        ("config.clusterCIDR=10.244.0.0/16", "needs apiServers"),
        ("apiServers={192.0.2.1}", "apiServers"),
        ("socketLB=pods", "socketLB"),
        ("tcLB=pods", "tcLB"),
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
