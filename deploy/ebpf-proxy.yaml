---
# Source: ebpf-proxy/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebpf-proxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-proxy
---
# Source: ebpf-proxy/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-proxy
  labels:
    app.kubernetes.io/name: ebpf-proxy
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
# Source: ebpf-proxy/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-proxy
  labels:
    app.kubernetes.io/name: ebpf-proxy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: ebpf-proxy
subjects:
  - kind: ServiceAccount
    name: ebpf-proxy
    namespace: kube-system

---
# Source: ebpf-proxy/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-proxy
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-proxy
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ebpf-proxy
  minReadySeconds: 0
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # An agent locks its pin folder, so the old one must exit first.
      # The kernel keeps serving in between.
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebpf-proxy
        ebpf-proxy/mode: serve
    spec:
      serviceAccountName: ebpf-proxy
      priorityClassName: "system-node-critical"
      # The CNI and cluster DNS both wait for Services, so the agent uses neither.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: ebpf-proxy
          image: "localhost/ebpf-proxy:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
            - --socket-lb=all
            - --tc-lb=on
            - --probe-port=10266
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: config
              mountPath: /var/lib/kube-proxy
              readOnly: true
            # If the node has no bpffs, a privileged agent mounts one, and it must outlive the pod.
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
            # The node's whole tree: a container may otherwise see only its own part.
            - name: cgroups
              mountPath: /sys/fs/cgroup
          ports:
            - name: health
              containerPort: 10256
            - name: metrics
              containerPort: 10249
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10266, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 10266, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
      volumes:
        - name: config
          configMap:
            name: "kube-proxy"
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
