#!/bin/sh
# Makes a guest into a node with containerd and the bridge CNI plugin.
set -eu

# A kubelet changes the whole machine's settings. Only a guest has this file.
test -e /run/guest/job

modprobe -a virtio_net nf_conntrack
ip address add "$NODE_IP/16" dev eth0
ip link set eth0 up
ip route add default via "$GATEWAY"
hostname guest
echo 1 >/proc/sys/net/ipv4/ip_forward

# As under systemd, except that mounting bpffs is left to the agent.
umount /sys/fs/bpf
mount --make-rshared /
for dir in /var/lib/containerd /var/lib/kubelet /var/log /etc/cni/net.d; do
    mkdir -p $dir
    mount -t tmpfs tmpfs $dir
done
export PATH="$CONTAINER_RUNTIME/usr/bin:$CONTAINER_RUNTIME/usr/sbin:$PATH"

cat >/etc/cni/net.d/bridge.conf <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "$POD_CIDR"}}
END

cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$CONTAINER_RUNTIME/usr/lib/cni"
END
containerd --config /run/containerd.toml --log-level warn &
# ctr waits for a socket that is missing, but not for one that refuses it.
timeout 120 sh -c 'until ctr version >/dev/null 2>&1; do sleep 1; done'
for image in "$BUSYBOX_IMAGE" "$KUBE_PROXY_IMAGE" "$AGENT_IMAGE"; do
    ctr --connect-timeout 120s --namespace k8s.io images import "$image"
done
# For the upgrade.
ctr --namespace k8s.io images tag "localhost/ebpf-proxy:$VERSION" localhost/ebpf-proxy:next

cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
resolvConf: ""
makeIPTablesUtilChains: false
# The root is a view of the host's disk, however full that is.
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
imageGCHighThresholdPercent: 100
END
exec kubelet --config /run/kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IP" --housekeeping-interval 60s
