# An idle connection probes its peer's kernel, which answers for a program that is stopped. On
# Ethernet the peer then goes without a word, and the wait fails.
#: needs example:rping
#: spoils-guest
#: full --kernel {6.1,6.12} --link {ib,eth}

rejections() {
    cat /sys/class/infiniband/mlx5_0/ports/1/cm_rx_msgs/rej
}

options=(-a "$ipv4" -p 7300)
rping -s "${options[@]}" >/tmp/server 2>&1 &
server=$!
until listening $server; do sleep 0.1; done
ip netns exec peer stdbuf -oL /usr/bin/rping -c -v "${options[@]}" >/tmp/client &
client=$!
await 'ping data' /tmp/client $client
kill -STOP $client

before=$(rejections)
sleep 30
kill -0 $server || fail "a live peer was given up: $(</tmp/server)"
(($(rejections) - before >= 5)) || fail "only $(($(rejections) - before)) probes were answered"

if [[ $MLX5_VM_LINK == eth ]]; then
    peer ip address flush dev net1
    timeout 60 tail --pid=$server -f /dev/null || fail "the server still waits"
    prints 'then: .*[Ff]lushed' cat /tmp/server
fi
