apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "ebpf-proxy.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy
  labels:
    {{- include "ebpf-proxy.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy
  labels:
    {{- include "ebpf-proxy.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy
    namespace: {{ .Release.Namespace }}
