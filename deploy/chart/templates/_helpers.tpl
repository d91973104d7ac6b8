{{/* Names are fixed, not made from the release's: a node can run only one agent. */}}
{{- define "ebpf-proxy.labels" -}}
app.kubernetes.io/name: ebpf-proxy
{{- end }}

{{- define "ebpf-proxy.metadata" -}}
name: ebpf-proxy
namespace: {{ .Release.Namespace }}
labels:
  {{- include "ebpf-proxy.labels" . | nindent 2 }}
{{- end }}

{{- define "ebpf-proxy.configMapName" -}}
{{- if .Values.apiServers -}}
ebpf-proxy
{{- else if .Values.config -}}
{{- fail "config goes into the chart's own ConfigMap, which needs apiServers: set them, or edit the existing ConfigMap instead" -}}
{{- else -}}
{{- required "the agent needs the API server's real address: set apiServers or existingConfigMap" .Values.existingConfigMap -}}
{{- end -}}
{{- end }}
