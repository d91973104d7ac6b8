{{/* Takes the chart's context and a mode. The uninstall hook uses it too. */}}
{{- define "ebpf-proxy.daemonSetSpec" -}}
{{- $mode := last . }}
{{- with first . }}
{{- $removes := eq $mode "remove" }}
{{- $remove := .Values.remove | default dict -}}
selector:
  matchLabels:
    {{- include "ebpf-proxy.labels" . | nindent 4 }}
minReadySeconds: {{ $removes | ternary 0 .Values.minReadySeconds | int }}
updateStrategy:
  {{- if and .Values.updateStrategy (not $removes) }}
  {{- if dig "rollingUpdate" "maxSurge" 0 .Values.updateStrategy | toString | regexMatch "[1-9]" }}
  {{- fail "updateStrategy.rollingUpdate.maxSurge must be 0: a node can run only one agent" }}
  {{- end }}
  {{- toYaml .Values.updateStrategy | nindent 2 }}
  {{- else }}
  type: RollingUpdate
  rollingUpdate:
    # An agent locks its pin folder, so the old one must exit first.
    # The kernel keeps serving in between.
    maxSurge: 0
    maxUnavailable: {{ .Values.maxUnavailable }}
  {{- end }}
template:
  metadata:
    labels:
      {{- include "ebpf-proxy.labels" . | nindent 6 }}
      ebpf-proxy/mode: {{ $mode }}
      {{- with .Values.podLabels }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- if or .Values.apiServers .Values.podAnnotations }}
    annotations:
      {{- if .Values.apiServers }}
      checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
      {{- end }}
      {{- with .Values.podAnnotations }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- end }}
  spec:
    serviceAccountName: ebpf-proxy
    {{- include "ebpf-proxy.podBasics" . | nindent 4 }}
    {{- include "ebpf-proxy.placement" ($removes | ternary $remove .Values) | nindent 4 }}
    {{- if $removes }}
    initContainers:
      {{- if dig "waitForKubeProxy" true $remove }}
      - name: wait-for-kube-proxy
        {{- include "ebpf-proxy.agent" (list . "--until-kube-proxy") | nindent 8 }}
      {{- end }}
      - name: cleanup
        {{- include "ebpf-proxy.agent" (list . "--cleanup") | nindent 8 }}
    containers:
      # So the pod is Ready once its node is clean.
      - name: ebpf-proxy
        {{- include "ebpf-proxy.image" . | nindent 8 }}
        args: [pause]
        {{- include "ebpf-proxy.unprivileged" . | nindent 8 }}
    {{- else }}
    {{- $probePort := .Values.ports.probe | default 10266 | int }}
    {{- $metricsPort := .Values.ports.observeMetrics | default 10269 | int }}
    {{- $arguments := list . (printf "--probe-port=%d" $probePort) }}
    {{- if eq $mode "observe" }}
    {{- $arguments = concat $arguments (list "--observe" (printf "--observe-metrics-port=%d" $metricsPort)) }}
    {{- end }}
    containers:
      - name: ebpf-proxy
        {{- include "ebpf-proxy.agent" $arguments | nindent 8 }}
        ports:
          {{- if eq $mode "observe" }}
          - name: metrics
            containerPort: {{ $metricsPort }}
          {{- else }}
          - name: health
            containerPort: {{ .Values.ports.health }}
          - name: metrics
            containerPort: {{ .Values.ports.metrics }}
          {{- end }}
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: {{ $probePort }}, path: /readyz}
          periodSeconds: 5
          timeoutSeconds: 3
        livenessProbe:
          httpGet: {host: 127.0.0.1, port: {{ $probePort }}, path: /livez}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 12
    {{- end }}
    volumes:
      {{- include "ebpf-proxy.configVolume" . | nindent 6 }}
      - name: bpffs
        hostPath:
          path: /sys/fs/bpf
          type: Directory
      - name: cgroups
        hostPath:
          path: /sys/fs/cgroup
          type: Directory
{{- end }}
{{- end }}

{{/* A container that works on the node. Takes the chart's context, and then the container's own flags. */}}
{{- define "ebpf-proxy.agent" -}}
{{- $flags := rest . }}
{{- with first . }}
{{- $security := .Values.securityContext | default (dict "privileged" true "readOnlyRootFilesystem" true) }}
{{- include "ebpf-proxy.image" . }}
args:
  {{- include "ebpf-proxy.configArgs" . | nindent 2 }}
  - --hostname-override=$(NODE_NAME)
  {{- /* YAML reads a bare `off` as false. */}}
  - --socket-lb={{ .Values.socketLB | default "off" }}
  - --tc-lb={{ has (toString .Values.tcLB) (list "off" "false") | ternary "off" "on" }}
  {{- if .Values.fastPath }}
  - --fast-path=true
  {{- end }}
  {{- range $flags }}
  - {{ . }}
  {{- end }}
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.resources }}
resources:
  {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  {{- toYaml $security | nindent 2 }}
volumeMounts:
  {{- include "ebpf-proxy.configMount" . | nindent 2 }}
  # If the node has no bpffs, a privileged agent mounts one, and it must outlive the pod.
  - name: bpffs
    mountPath: /sys/fs/bpf
    mountPropagation: {{ $security.privileged | empty | ternary "HostToContainer" "Bidirectional" }}
  # The node's whole tree: a container may otherwise see only its own part.
  - name: cgroups
    mountPath: /sys/fs/cgroup
{{- end }}
{{- end }}
