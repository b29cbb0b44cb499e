# The kernel lets go of the card and takes it again, and the card works afterwards.
#: spoils-guest
#: full --kernel {6.1,6.12,latest} --link {ib,eth}

function=$(basename "$(readlink /sys/class/infiniband/mlx5_0/device)")
for _ in 1 2; do
    echo "$function" >/sys/bus/pci/drivers/mlx5_core/unbind
    [[ ! -e /sys/class/infiniband/mlx5_0 ]] || fail "mlx5_0 outlived its PCI function"
    echo "$function" >/sys/bus/pci/drivers/mlx5_core/bind
done

netdev=$(ls /sys/class/infiniband/mlx5_0/device/net)
# On Ethernet the link is down until now, and the kernel learns of its return from a port event.
ip link set "$netdev" up
ip address add "$ipv4/24" dev "$netdev"
# On InfiniBand the new interface has a new QP, which is part of its address.
peer ip neighbour flush all
ping -c 1 -w 30 "$peer_ipv4"
pair /usr/bin/rping -s -a "$ipv4" -C 5 -V -- /usr/bin/rping -c -a "$ipv4" -C 5 -V
