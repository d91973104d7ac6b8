apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "ebpf-proxy.metadata" . | nindent 2 }}
spec:
  {{- include "ebpf-proxy.daemonSetSpec" (list . (include "ebpf-proxy.mode" .)) | nindent 2 }}
