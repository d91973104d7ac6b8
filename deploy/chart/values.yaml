image:
  # The name that `cargo xtask dist` gives the image.
  repository: localhost/ebpf-proxy
  # Defaults to the chart's appVersion.
  tag: ""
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
# More flags for the agent, such as --scheduler=maglev.
extraArgs: []
extraEnv: []

# Where probes and Prometheus connect. Keep them equal to the ports of
# healthzBindAddress and metricsBindAddress.
ports:
  health: 10256
  metrics: 10249

# No memory limit: the kernel charges the BPF maps to the pod that made them.
resources:
  requests:
    cpu: 50m
    memory: 64Mi

# Traffic keeps flowing while an agent restarts, but changes wait for it.
maxUnavailable: 10%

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
