# The two cards share a cable, and a port loses packets that are longer than its MTU. No code of the driver runs.
#: spoils-guest
#: quick --link eth
#: full --kernel {6.1,latest} --link eth

await_peer_port() {
    for _ in {1..600}; do
        [[ $(</sys/class/infiniband/mlx5_1/ports/1/state) == *"$1" ]] && return
        sleep 0.1
    done
    fail "the peer's port did not become $1"
}

pingpong=(ibv_rc_pingpong -n 5 -s 8192 -m 4096 "${gid[@]}")

ip link set net0 mtu 9000
peer ip link set net1 mtu 9000
pair "${pingpong[@]}" -d mlx5_0 -- "${pingpong[@]}" -d mlx5_1 "$ipv4"

# The client's port still carries 4,096 bytes, and the server's no longer does.
ip link set net0 mtu 1500
"${pingpong[@]}" -d mlx5_0 -p 18516 &
server=$!
until listening $server; do sleep 0.1; done
output=$(peer "${pingpong[@]}" -d mlx5_1 -p 18516 "$ipv4" 2>&1) && fail "a packet past the MTU arrived"
[[ $output == *'retry counter exceeded'* ]] || fail "$output"
kill $server

ip link set net0 down
await_peer_port DOWN
ip link set net0 up
await_peer_port ACTIVE
