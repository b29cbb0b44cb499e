# Sets the guest up, runs the agent and powers off. This is process 1, under busybox's shell; the
# host's boot directory is at /boot. If a step fails, the host shows the console.
set -eu
trap 'poweroff -f' EXIT

mkdir -p /image /usr /etc /tmp /run /var/tmp /mnt/disk /dev/shm /dev/hugepages /dev/pts
/load virtio_console virtio_blk crc32c_generic ext4
mount -t ext4 -o ro /dev/vda /image
mount -o bind /image/usr /usr
for dir in bin sbin lib lib64; do ln -s "usr/$dir" "/$dir"; done
ln -s /image/etc/libibverbs.d /image/etc/protocols /image/etc/services /etc/
ln -s /run /var/run
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
printf 'root:x:0:0::/tmp:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n' >/etc/passwd
printf 'root:x:0:\nuser:x:1000:\n' >/etc/group
printf '127.0.0.1 localhost guest\n::1 localhost guest\n' >/etc/hosts
echo 'hosts: files' >/etc/nsswitch.conf
echo guest >/proc/sys/kernel/hostname

mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /dev/shm
mount -t devpts devpts /dev/pts
mount -t hugetlbfs -o mode=1777 hugetlbfs /dev/hugepages
echo 32 >/proc/sys/vm/nr_hugepages
mount -t ext4 /dev/vdb /mnt/disk
chmod 1777 /mnt/disk /var/tmp
chmod 755 /

# The host writes each path as a symbolic link, so that no shell ever parses one.
path_in() {
    path=$(readlink -n "$1" && echo .)
    path=${path%.}
}
for link in /boot/share*; do
    path_in "$link"
    mkdir -p "$path"
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=mmap "${link##*/}" "$path"
done

/load mlx5_core mlx5_ib rdma_ucm ib_umad
if [ "$MLX5_VM_LINK" = ib ]; then /load ib_ipoib; fi
cp /boot/modules/* /modules
/load $(cat /modules/wanted)

# Waits up to half a minute for a command to succeed.
await() {
    what=$1
    shift
    for _ in $(seq 300); do
        if "$@"; then return; fi
        usleep 100000
    done
    echo "init: gave up waiting for $what"
    exit 1
}

has_netdev() {
    set -- /sys/class/infiniband/"$1"/device/net/*
    netdev=${1##*/}
    [ -e "$1" ]
}

has_carrier() {
    /usr/bin/ip $1 -o link show "$2" | grep -q 'state UP'
}

# Arguments: the card's number, and the option that selects its network namespace.
bring_up() {
    if [ ! -e "/sys/class/infiniband/mlx5_$1" ]; then
        echo "init: the kernel's drivers did not take card $1"
        exit 1
    fi
    await "the netdev of mlx5_$1" has_netdev "mlx5_$1"
    /usr/bin/ip link set "$netdev" name "net$1" ${2:+netns peer}
    /usr/bin/ip $2 -batch - <<END
link set lo up
link set net$1 addrgenmode none
link set net$1 up
address add 192.0.2.$(($1 + 1))/24 dev net$1
address add 2001:db8::$(($1 + 1))/64 dev net$1 nodad
address add fe80::$(($1 + 1))/64 dev net$1 nodad
route add 224.0.0.0/4 dev net$1
END
}

/usr/bin/ip link set lo up
if [ "$MLX5_VM_CARDS" != 0 ]; then
    bring_up 0 ''
    export MLX5_TEST_DEVICE=mlx5_0
fi
if [ "$MLX5_VM_CARDS" = 2 ]; then
    /usr/bin/ip netns add peer
    bring_up 1 '-n peer'
    export MLX5_TEST_PEER_DEVICE=mlx5_1
    # The two cards share a cable, so neither has a link until both are up.
    await "the link of net1" has_carrier '-n peer' net1
fi
if [ "$MLX5_VM_CARDS" != 0 ]; then
    await "the link of net0" has_carrier '' net0
fi

# As udev and the limits of a host that is set up for RDMA would have it.
find /dev/infiniband ! -name 'umad*' ! -name 'issm*' -type c -exec chmod 666 {} +
ulimit -l unlimited
ulimit -n 65536

ln -s /dev/vport*p1 /dev/agent
path_in /boot/cwd
cd "$path"
export PATH=/usr/bin:/usr/sbin HOME=/tmp LANG=C.UTF-8
/boot/agent vm-agent
sync
