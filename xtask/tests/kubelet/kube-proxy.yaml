# kube-proxy, with the names and labels that kubeadm gives it.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kube-proxy, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "kubeadm:node-proxier"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: ServiceAccount, name: kube-proxy, namespace: kube-system}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-proxy, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-proxy}}
  template:
    metadata: {labels: {k8s-app: kube-proxy}}
    spec:
      serviceAccountName: kube-proxy
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: kube-proxy
          image: localhost/kube-proxy:test
          args: [--config=/var/lib/kube-proxy/config.conf, --hostname-override=guest]
          securityContext: {privileged: true}
          volumeMounts: [{name: config, mountPath: /var/lib/kube-proxy}]
      volumes: [{name: config, configMap: {name: kube-proxy}}]
