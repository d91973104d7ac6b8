{{- define "ebpf-proxy.monitoringMetadata" -}}
{{ include "ebpf-proxy.metadata" . }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "ebpf-proxy.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "ebpf-proxy.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # A Service's series name its namespace, which the agent's own must not replace.
      honorLabels: true
      relabelings:
        # The job that kube-proxy's dashboards and alerts select, unless kube-proxy still has it.
        - targetLabel: job
          replacement: {{ eq (include "ebpf-proxy.mode" .) "observe" | ternary "ebpf-proxy-observe" "kube-proxy" }}
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_node_name]
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ebpf-proxy.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | trim | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ebpf-proxy-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "ebpf-proxy.labels" . | nindent 4 }}
    {{- merge (dict) .Values.monitoring.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  ebpf-proxy.json: |
    {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
