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

{{/*
After `helm upgrade --reuse-values`, the values that an earlier chart lacked are missing.
So the templates repeat the defaults of those.
*/}}
{{- define "ebpf-proxy.mode" -}}
{{ .Values.mode | default "serve" }}
{{- end }}

{{- define "ebpf-proxy.image" -}}
{{- $image := .Values.image }}
{{- $version := $image.digest | empty | ternary (printf ":%s" ($image.tag | default .Chart.AppVersion)) (printf "@%s" $image.digest) -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* How every container finds its settings and the API server. */}}
{{- define "ebpf-proxy.configArgs" -}}
- --config=/var/lib/kube-proxy/config.conf
{{- with .Values.apiServers }}
- {{ printf "--master=%s" (join "," .) | quote }}
{{- end }}
{{- end }}

{{- define "ebpf-proxy.configMount" -}}
- name: config
  mountPath: /var/lib/kube-proxy
  readOnly: true
{{- end }}

{{- define "ebpf-proxy.configVolume" -}}
- name: config
  configMap:
    name: {{ include "ebpf-proxy.configMapName" . | quote }}
{{- end }}

{{/* For the containers that leave the node alone. */}}
{{- define "ebpf-proxy.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
{{- end }}

{{/* What the DaemonSet's pods and the uninstall hook's have in common. */}}
{{- define "ebpf-proxy.podBasics" -}}
priorityClassName: {{ .Values.priorityClassName | quote }}
# The CNI and cluster DNS both wait for Services, so the agent uses neither.
hostNetwork: true
dnsPolicy: Default
enableServiceLinks: false
{{- range $field := list "tolerations" "imagePullSecrets" }}
{{- with get $.Values $field }}
{{ $field }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the values that hold nodeSelector and affinity. */}}
{{- define "ebpf-proxy.placement" -}}
nodeSelector:
  {{- toYaml (.nodeSelector | default (dict "kubernetes.io/os" "linux")) | nindent 2 }}
{{- with .affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
