{{/*
Cleans every node before `helm uninstall` deletes anything. The lookup finds nothing under
`helm template`, whose output is often applied whole, which would run the hook at once.
*/}}
{{- define "ebpf-proxy.hookMetadata" -}}
name: ebpf-proxy-uninstall
namespace: {{ .Release.Namespace }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $remove := .Values.remove | default dict }}
{{- $spec := include "ebpf-proxy.daemonSetSpec" (list . "remove") | fromYaml | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "ebpf-proxy.hookMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "ebpf-proxy.hookMetadata" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ebpf-proxy]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "ebpf-proxy.hookMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ebpf-proxy-uninstall
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy-uninstall
    namespace: {{ .Release.Namespace }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "ebpf-proxy.hookMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: ebpf-proxy-uninstall
      restartPolicy: Never
      {{- include "ebpf-proxy.podBasics" . | nindent 6 }}
      {{- include "ebpf-proxy.placement" $remove | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "ebpf-proxy.image" . | nindent 10 }}
          args:
            {{- include "ebpf-proxy.configArgs" . | nindent 12 }}
            - uninstall
            - --namespace={{ .Release.Namespace }}
            - --patience={{ $remove.patienceSeconds | default 90 | int }}
            {{- /* The kubelet would expand this pod's variables in it. */}}
            - {{ printf "--spec=%s" $spec | replace "$" "$$" | quote }}
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- include "ebpf-proxy.unprivileged" . | nindent 10 }}
          volumeMounts:
            {{- include "ebpf-proxy.configMount" . | nindent 12 }}
      volumes:
        {{- include "ebpf-proxy.configVolume" . | nindent 8 }}
{{- end }}
