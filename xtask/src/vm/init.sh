#!/busybox sh
# The guest's first process. It runs /job in a copy-on-write view of the host's
# files, with the output on ttyS1 and the exit status on ttyS2. If it fails
# itself, the kernel panics and QEMU exits.
set -e
/busybox mkdir -p /bin /host /changes /new
/busybox --install -s /bin
export PATH=/bin

for module in /boot-modules/*; do
    insmod "$module"
done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t bpf bpf /new/sys/fs/bpf
mount -t tmpfs run /new/run
mount -t devtmpfs dev /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s /proc/self/fd/0 /new/dev/stdin
ln -s /proc/self/fd/1 /new/dev/stdout
ln -s /proc/self/fd/2 /new/dev/stderr

# A guest of another architecture has programs and libraries of its own.
if [ -L /userland ]; then
    for dir in bin sbin lib; do
        mount --bind "/host$(readlink /userland)/$dir" "/new/usr/$dir"
    done
fi

mkdir -p /new/lib/modules /new/run/guest
mount --bind "/host$(readlink /modules)" /new/lib/modules
cp /busybox /job /new/run/guest/
ip link set lo up

# A real change of root, not a chroot: the lab unshares and moves mounts.
exec switch_root /new /run/guest/busybox sh -c '
    # The lab needs this for its bridges, and never loads a module itself.
    /sbin/modprobe br_netfilter
    stty -F /dev/ttyS1 -opost
    HOME=/root TERM=dumb /bin/sh /run/guest/job </dev/null >/dev/ttyS1 2>&1
    status=$?
    # Setting a terminal waits until its output has been sent.
    stty -F /dev/ttyS1 -opost
    echo $status >/dev/ttyS2
    poweroff -f
'
