# observe: change nothing, and compare kube-proxy's connections with what the agent would do.
# serve:   take the traffic.
# remove:  hand each node's open connections to kube-proxy, and clean the node.
mode: serve

image:
  # The name that `cargo xtask dist` gives the image.
  repository: localhost/ebpf-proxy
  # Defaults to the chart's appVersion.
  tag: ""
  # For example sha256:0123…. It is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent is what makes the `kubernetes` ClusterIP work, so it needs the API
# server's real address. That comes from one of two places.
#
# 1. A ConfigMap in the release's namespace, laid out as kubeadm's, with the
#    keys config.conf and kubeconfig.conf. Used while apiServers is empty.
existingConfigMap: kube-proxy
# 2. These URLs, tried in turn. The chart then writes its own ConfigMap.
apiServers: []

# KubeProxyConfiguration fields for the chart's own ConfigMap, for example:
#   clusterCIDR: 10.244.0.0/16
#   metricsBindAddress: 0.0.0.0:10249
config: {}

# Whose TCP connections are translated at connect(): all, host or "off".
socketLB: all
# Whether pods' other traffic to ClusterIPs is translated at their devices: "on" or "off".
# Conntrack serves whatever these two leave.
tcLB: "on"
# Established Service flows skip the node's stack. The firewall then sees only two of a flow's packets a second.
fastPath: false
# More flags for the agent, such as --scheduler=maglev.
extraArgs: []
extraEnv: []

ports:
  # Keep these two equal to the ports of healthzBindAddress and metricsBindAddress.
  health: 10256
  metrics: 10249
  # The kubelet's probes, on 127.0.0.1. They work while kube-proxy holds the health port.
  probe: 10266
  # Metrics in observe mode, which leaves the other two ports to kube-proxy.
  observeMetrics: 10269

# The manual lists the capabilities that do in place of privilege.
securityContext:
  privileged: true
  readOnlyRootFilesystem: true

# No memory limit: the kernel charges the BPF maps to the pod that made them.
resources:
  requests:
    cpu: 50m
    memory: 64Mi

# Traffic keeps flowing while an agent restarts, but changes wait for it.
maxUnavailable: 10%
# The DaemonSet's whole updateStrategy, in place of maxUnavailable. For example: {type: OnDelete}
updateStrategy: {}
# How long a new agent must stay Ready before the next node is updated.
minReadySeconds: 0

# For remove mode, which `helm uninstall` also goes through.
remove:
  # Clean a node only once kube-proxy has written its rules there. Turn it off if another proxy takes over.
  waitForKubeProxy: true
  # `helm uninstall` gives up once no further node has become clean for this long.
  patienceSeconds: 90
  # Every node that has ever run the agent needs cleaning, so the selectors below don't apply.
  nodeSelector: {}
  affinity: {}

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}

monitoring:
  # These two need the Prometheus Operator, and a metricsBindAddress that is not loopback.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Put on all three, for the selectors that pick them up.
  labels: {}
