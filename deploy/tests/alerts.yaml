# For `promtool test rules`. In each case node "bad" must alert, and node "good" must not.
rule_files: [../chart/monitoring/alerts.yaml]
tests:
  - name: only a target that was an agent counts as down
    interval: 1m
    input_series:
      - {series: 'up{job="p",instance="bad"}', values: 1 0x10}
      - {series: 'ebpf_proxy_build_info{job="p",instance="bad"}', values: 1 stale}
      - {series: 'up{job="other",instance="good"}', values: 1 0x10}
      - {series: 'up{job="p",instance="good"}', values: 1 0 0 1x8}
      - {series: 'ebpf_proxy_build_info{job="p",instance="good"}', values: 1 stale _ 1x8}
    alert_rule_test:
      - eval_time: 10m
        alertname: EbpfProxyDown
        exp_alerts:
          - exp_labels: {job: p, instance: bad, severity: critical}
            exp_annotations:
              summary: The agent on bad is down, so Services there no longer follow changes.

  - name: a table that is soon restored is no outage
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_conntrack_path_up{instance="bad"}', values: 0x5}
      - {series: 'ebpf_proxy_conntrack_path_up{instance="good"}', values: 1x4 0}
    alert_rule_test:
      - eval_time: 5m
        alertname: EbpfProxyConntrackPathDown
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad serves no NodePorts or load balancers. Run `ebpf-proxy check` there.

  - name: a quiet cluster is not an unreachable one
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_api_last_contact_age_seconds{instance="bad"}', values: 0+60x10}
      - {series: 'ebpf_proxy_api_last_contact_age_seconds{instance="good"}', values: 59x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: EbpfProxyApiUnreachable
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad cannot hear the API server, and serves the last state it saw.

  - name: an agent that never wrote is stuck, but not a busy or an idle one
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_build_info{instance="bad"}', values: 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="bad"}', values: 2x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="bad"}', values: 1x10}
      - {series: 'ebpf_proxy_build_info{instance="good"}', values: 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="good"}', values: 2+60x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="good"}', values: 1+60x10}
      - {series: 'ebpf_proxy_build_info{instance="new"}', values: 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="new"}', values: 1x10}
      - {series: 'ebpf_proxy_build_info{instance="idle"}', values: 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="idle"}', values: 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="idle"}', values: 2x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: EbpfProxyChangesStuck
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad has changes that it cannot write to the kernel. Its log says why.
          - exp_labels: {instance: new, severity: critical}
            exp_annotations:
              summary: new has changes that it cannot write to the kernel. Its log says why.

  - name: full tables
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_refused_services{instance="bad"}', values: 3x20}
      - {series: 'ebpf_proxy_table_entries{instance="bad",table="backends"}', values: 95x20}
      - {series: 'ebpf_proxy_table_capacity{instance="bad",table="backends"}', values: 100x20}
      - {series: 'ebpf_proxy_refused_services{instance="good"}', values: 0x20}
      - {series: 'ebpf_proxy_table_entries{instance="good",table="backends"}', values: 85x20}
      - {series: 'ebpf_proxy_table_capacity{instance="good",table="backends"}', values: 100x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: EbpfProxyServicesRefused
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: bad has no capacity for 3 Services. Raise --max-frontends or --max-backends.
      - eval_time: 20m
        alertname: EbpfProxyTableNearlyFull
        exp_alerts:
          - exp_labels: {instance: bad, table: backends, severity: warning}
            exp_annotations:
              summary: The backends table on bad is 95% full.

  - name: one large repair is not a pattern
    interval: 10m
    input_series:
      - {series: 'ebpf_proxy_repairs_total{instance="bad",kind="link"}', values: 0+1x4}
      - {series: 'ebpf_proxy_repairs_total{instance="good",kind="entry"}', values: 0 5000x3}
    alert_rule_test:
      - eval_time: 40m
        alertname: EbpfProxyRepeatedRepairs
        exp_alerts:
          - exp_labels: {instance: bad, kind: link, severity: warning}
            exp_annotations:
              summary: Something on bad keeps damaging the proxy's kernel state (link).

  - name: an ejection that Kubernetes catches up with is routine
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_ejected_nodes{instance="bad"}', values: 2x12}
      - {series: 'ebpf_proxy_ejected_nodes{instance="good"}', values: 0x10 1 1}
    alert_rule_test:
      - eval_time: 12m
        alertname: EbpfProxyNodesEjected
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: bad cannot reach 2 nodes whose pods are still listed as ready.

  - name: a Service fails when many of its connections do, and not by its own policy
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="bad",port="80",result="ok"}', values: 0+600x12}
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="bad",port="80",result="timeout"}', values: 0+60x12}
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="busy",port="80",result="ok"}', values: 0+6000x12}
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="busy",port="80",result="refused"}', values: 0+60x12}
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="quiet",port="80",result="refused"}', values: 0+1x12}
      - {series: 'ebpf_proxy_service_connections_total{namespace="a",service="fenced",port="80",result="dropped"}', values: 0+600x12}
    alert_rule_test:
      - eval_time: 12m
        alertname: EbpfProxyServiceFailing
        exp_alerts:
          - exp_labels: {namespace: a, service: bad, port: "80", severity: warning}
            exp_annotations:
              summary: Over 5% of connections to a/bad fail. `kubectl ebpf-proxy explain` says why.

  - name: a backend that is ejected again and again is reported, and one that recovers is not
    interval: 1m
    input_series:
      - {series: 'ebpf_proxy_service_ejected_backends{namespace="a",service="bad",port="80"}', values: 1x8 0 1x8}
      - {series: 'ebpf_proxy_service_ejected_backends{namespace="a",service="good",port="80"}', values: 1x3 0x14}
    alert_rule_test:
      - eval_time: 17m
        alertname: EbpfProxyBackendsEjected
        exp_alerts:
          - exp_labels: {namespace: a, service: bad, port: "80", severity: warning}
            exp_annotations:
              summary: a/bad lists a backend as ready that keeps failing.
