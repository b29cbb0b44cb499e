# A pod on the second card: a network namespace with a VLAN interface of its own, and one of the two
# device nodes. Its interface has the name that the host gives to the first card's.
#: needs bin:mlx5-direct example:rping example:rc_pingpong
#: with --module 8021q,macvlan,bonding
#: quick --link eth
#: full --kernel {6.1,latest} --link eth
#: full --profile vf

host_ipv4=198.51.100.1 pod_ipv4=198.51.100.2
ip netns add pod
ip -batch - <<END
link add link net0 name net0.7 type vlan id 7
address add $host_ipv4/24 dev net0.7
link set net0.7 up
END
peer ip link add link net1 name net0 netns pod type vlan id 7
ip -n pod link set net0 addrgenmode none
ip -n pod link set net0 up

mkdir /dev/pod-nodes
cp -a /dev/infiniband/{uverbs1,rdma_cm} /dev/pod-nodes
pod() {
    ip netns exec pod sh -c 'mount --bind /dev/pod-nodes /dev/infiniband && exec "$@"' - "$@"
}
refuses() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "${*:2} succeeded: $output"
    grep -Eq -- "$1" <<<"$output" || fail "${*:2} said nothing like '$1': $output"
}
names() {
    "${@:2}" --json | jq --exit-status --arg name "$1" '[.devices[].name] == [$name]'
}
# The kernel adds GIDs in the background.
await_gid() {
    local gid
    gid=$(printf '%02x%02x:%02x%02x' ${1//./ })
    until grep -qs "$gid\$" /sys/class/infiniband/*/ports/1/gids/{?,??}; do sleep 0.1; done
}

# With no address of its own, the pod does not borrow another namespace's.
refuses 'this network namespace has no address' pod mlx5-direct ping --count 1
ip -n pod address add $pod_ipv4/24 dev net0
await_gid $pod_ipv4

pod mlx5-direct devices --json | jq --exit-status --arg ip $pod_ipv4 '
    [.devices[].name] == ["mlx5_1"] and
    ([.devices[0].ports[0].gids[] | select(.foreign | not) | [.address, .interface]] | unique) == [[$ip, "net0"]]'
refuses 'uverbs0 does not exist' pod mlx5-direct devices --device mlx5_0
prints "default is GID [0-9]+: $pod_ipv4 \(RoCE v2 on net0\)" pod mlx5-direct doctor
prints '^mlx5_1: 50 round trips' pod mlx5-direct ping --count 50
prints '^mlx5_1: 5 round trips' pod mlx5-direct ping --count 5 --device net0 --gid net0
refuses 'net1 is not there' pod mlx5-direct ping --gid net1

# A name means the caller's interface, even where sysfs is still the host's.
names mlx5_0 mlx5-direct devices --device net0
names mlx5_1 pod mlx5-direct devices --device net0
names mlx5_1 nsenter --net=/run/netns/pod mlx5-direct devices --device net0

# Connections leave the pod by its VLAN: by address, and by hand with the default GID.
connects() {
    local server=$1
    "$server" "${@:3}" &
    until listening $!; do
        kill -0 $! || fail "$server ended before it listened"
        sleep 0.1
    done
    # Split on purpose: it is a list of options.
    pod "$server" $2
    wait $!
}
prints '^5 pings answered' connects rping "-c -a $host_ipv4 -C 5 -V" -s -a $host_ipv4 -C 5
vlan_gid=$(mlx5-direct devices --device net0.7 --json |
    jq --arg ip $host_ipv4 '.devices[0].ports[0].gids[] | select(.address == $ip and .type == "RoCE v2").index')
connects rc_pingpong "-c -n 5 $host_ipv4" -c -n 5 -d net0.7 -g "$vlan_gid"

# Interfaces that are stacked on a card name it, with an address or without.
ip -batch - <<END
link add link net0 name mac0 type macvlan
link add link net0 name net0.8 type vlan id 8
link add bond7 type bond
link set net0.8 master bond7
END
for interface in net0.7 mac0 bond7; do
    names mlx5_0 mlx5-direct devices --device $interface
done

for interface in bond7 net0.8 mac0 net0.7; do ip link delete $interface; done
ip -n pod link delete net0
ip netns delete pod
rm -r /dev/pod-nodes
