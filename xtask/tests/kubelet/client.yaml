# Logs one line for each request: what answered, or FAILED. One connection stays open, and the rest are new.
apiVersion: v1
kind: Pod
metadata: {name: NAME}
spec:
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/busybox:test
      args:
        - sh
        - -c
        - |
          {
            for request in $(busybox seq 3000); do echo '?'; busybox sleep 1; done | busybox nc 10.96.0.81 80
            echo FAILED
          } &
          for request in $(busybox seq 3000); do
            busybox timeout 20 busybox wget -qO- http://10.96.0.80/hostname || echo FAILED
            busybox sleep 1
          done
