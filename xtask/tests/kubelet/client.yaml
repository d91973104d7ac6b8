# Logs one line for each request: the pod that answered, or FAILED.
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:test
      args:
        - sh
        - -c
        - |
          for request in $(busybox seq 3000); do
            busybox timeout 20 busybox wget -qO- http://10.96.0.80/hostname || echo FAILED
            busybox usleep 200000
          done
