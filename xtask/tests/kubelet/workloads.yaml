apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/busybox:test
          # GET /hostname tells which pod answered.
          args: [httpd, -f, -p, "8080", -h, /etc]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 30}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30080}]
---
# For looking at the node.
apiVersion: v1
kind: Pod
metadata: {name: inspector}
spec:
  hostNetwork: true
  containers:
    - name: inspector
      image: localhost/busybox:test
      securityContext: {privileged: true}
      volumeMounts: [{name: node, mountPath: /node, mountPropagation: HostToContainer}]
  volumes: [{name: node, hostPath: {path: /}}]
