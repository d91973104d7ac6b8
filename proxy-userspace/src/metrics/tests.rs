use std::time::{Duration, UNIX_EPOCH};

use super::*;
use crate::model::samples::{facts, service, slice};
use crate::model::{Changes, Family, Policy, Service, ServiceKey};
use crate::plan::plan;

fn value(metrics: &Metrics, series: &str) -> f64 {
    let text = metrics.render();
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value
        .unwrap_or_else(|| panic!("no {series} in\n{text}"))
        .parse()
        .unwrap()
}

#[test]
fn changes_are_pending_until_a_sync_and_old_triggers_are_not_timed() {
    let metrics = Metrics::new();
    let triggers = vec![(Family::V4, SystemTime::now()), (Family::V4, UNIX_EPOCH)];
    metrics.sync.queued(Changes {
        services: 1,
        slices: 2,
        triggers,
    });
    let values = || {
        [
            "kubeproxy_sync_proxy_rules_endpoint_changes_total",
            "kubeproxy_sync_proxy_rules_endpoint_changes_pending",
            "kubeproxy_network_programming_duration_seconds_count{ip_family=\"IPv4\"}",
            "kubeproxy_sync_proxy_rules_duration_seconds_bucket{ip_family=\"IPv4\",le=\"0.004\"}",
        ]
        .map(|series| value(&metrics, series))
    };
    assert_eq!(values(), [2.0, 2.0, 0.0, 0.0]);
    metrics
        .sync
        .finished(SyncKind::Partial, Duration::from_millis(3));
    assert_eq!(values(), [2.0, 0.0, 1.0, 1.0]);
}

#[test]
fn ports_without_local_endpoints_are_counted_while_that_lasts() {
    let metrics = Metrics::new();
    let key = ServiceKey::new("default", "web");
    let service = Service {
        internal_policy: Policy::Local,
        ..service()
    };
    let series = r#"kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal"}"#;
    for (endpoints, expected) in [
        ("1 @far", 1.0),
        ("2 @far", 1.0),
        ("1 @here", 0.0),
        ("", 0.0),
        ("1 @far", 1.0),
    ] {
        metrics.sync.planned(
            &key,
            Some(&plan(&service, &[slice("s", endpoints)], &facts())),
        );
        assert_eq!(value(&metrics, series), expected, "{endpoints}");
    }
    metrics.sync.planned(&key, None);
    assert_eq!(value(&metrics, series), 0.0);
}

#[test]
fn the_kernel_is_read_at_each_scrape_and_every_metric_is_documented() {
    let metrics = Metrics::new();
    metrics.read_kernel_with(|| {
        Some(KernelStats {
            services: Some(ServiceStats {
                ports: [(PortLabels::new(["a", "b", "c"], 80), PortStats::default())].into(),
                knows_open: true,
                uncounted: [("limit", 0), ("unknown", 0)],
            }),
            connections: vec![("tc", 5)],
            retries: [("refused", 4), ("silent", 1)],
            ejected_backends: 1,
            flow_table_overflows: 2,
            conntrack_path_is_up: true,
            drops: vec![("no_backend", 7)],
            tables: vec![TableUse {
                name: "flows",
                entries: 3,
                capacity: 10,
            }],
        })
    });
    for (series, expected) in [
        ("ebpf_proxy_connections_total{path=\"tc\"}", 5.0),
        ("ebpf_proxy_flow_table_overflows_total", 2.0),
        ("ebpf_proxy_conntrack_path_up", 1.0),
    ] {
        assert_eq!(value(&metrics, series), expected, "{series}");
    }
    assert_eq!(
        value(&metrics, "ebpf_proxy_drops_total{reason=\"no_backend\"}"),
        7.0
    );
    assert_eq!(
        value(&metrics, "ebpf_proxy_table_entries{table=\"flows\"}"),
        3.0
    );
    for (series, least) in [
        ("process_cpu_seconds_total", 0.0),
        ("process_max_fds", 3.0),
        ("process_open_fds", 3.0),
        ("process_resident_memory_bytes", 1e6),
        ("process_start_time_seconds", 1e9),
        ("process_virtual_memory_bytes", 1e6),
    ] {
        assert!(value(&metrics, series) >= least, "{series}");
    }

    metrics.api.contact();
    metrics.api.request("api:6443", "GET", None, Duration::ZERO);
    metrics.repaired("entry", 1);
    let observed = metrics.observed();
    observed.count_different("backend", 1);
    observed.count_skipped("settling", 1);
    metrics.sync.queued(Changes::default());
    metrics.sync.finished(SyncKind::Full, Duration::ZERO);
    for line in metrics
        .render()
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            include_str!("../../../docs/metrics.md").contains(&format!("`{name}`")),
            "{name}"
        );
    }
}
