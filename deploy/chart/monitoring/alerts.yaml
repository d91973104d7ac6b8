# Prometheus rules. They find the agents by their metrics, so the job may have any name.
groups:
  - name: ebpf-proxy
    rules:
      - alert: EbpfProxyDown
        expr: up == 0 and on (job, instance) last_over_time(ebpf_proxy_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} is down, so Services there no longer follow changes.

      - alert: EbpfProxyConntrackPathDown
        expr: ebpf_proxy_conntrack_path_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no NodePorts or load balancers. Run `ebpf-proxy check` there."

      - alert: EbpfProxyApiUnreachable
        expr: ebpf_proxy_api_last_contact_age_seconds > 180
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot hear the API server, and serves the last state it saw."

      - alert: EbpfProxyChangesStuck
        # A busy agent nearly always has a change waiting, but it also keeps finishing some.
        expr: |
          max by (job, instance) (
            kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
            unless kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
              <= kubeproxy_sync_proxy_rules_last_timestamp_seconds
            unless changes(kubeproxy_sync_proxy_rules_last_timestamp_seconds[3m]) > 0
          )
          and on (job, instance) ebpf_proxy_build_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has changes that it cannot write to the kernel. Its log says why."

      - alert: EbpfProxyServicesRefused
        expr: ebpf_proxy_refused_services > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no capacity for {{ $value }} Services. Raise --max-frontends or --max-backends."

      - alert: EbpfProxyTableNearlyFull
        expr: ebpf_proxy_table_entries / ebpf_proxy_table_capacity > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.table }} table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.

      - alert: EbpfProxyRepeatedRepairs
        # Counted in scrapes, since one accident can take thousands of repairs.
        expr: changes(ebpf_proxy_repairs_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps damaging the proxy's kernel state ({{ $labels.kind }}).

      - alert: EbpfProxyNodesEjected
        # Kubernetes removes a dead node's endpoints within a minute, so this is a partition.
        expr: ebpf_proxy_ejected_nodes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} nodes whose pods are still listed as ready."

      - alert: EbpfProxyServiceFailing
        # Dropped connections don't count: the Service's own policy asks for that.
        expr: |
          sum by (namespace, service, port) (rate(ebpf_proxy_service_connections_total{result=~"refused|timeout"}[5m])) > 0.1
          and
          sum by (namespace, service, port) (rate(ebpf_proxy_service_connections_total{result=~"refused|timeout"}[5m]))
            > 0.05 * sum by (namespace, service, port) (rate(ebpf_proxy_service_connections_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of connections to {{ $labels.namespace }}/{{ $labels.service }} fail. `kubectl ebpf-proxy explain` says why.

      - alert: EbpfProxyBackendsEjected
        # A readiness probe would have removed a crashed pod by now.
        expr: max by (namespace, service, port) (max_over_time(ebpf_proxy_service_ejected_backends[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.service }} lists a backend as ready that keeps failing."
