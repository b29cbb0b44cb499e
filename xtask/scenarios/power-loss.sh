# Idle connections probe their peers' kernels, which answer for programs that are stopped: with
# reason 28 for a marker, and with 8 for librdmacm's peer, which has none. Two peers then lose their
# markers without a word, as in a restart. Two of librdmacm's lose their QPs so, which a keep-alive
# finds: one while our program is away, and one while every probe is answered. On Ethernet the last
# then falls silent.
#: needs example:rping
#: spoils-guest
#: full --kernel {6.1,6.12,latest} --link {ib,eth}

rejections() {
    cat /sys/class/infiniband/mlx5_0/ports/1/cm_rx_msgs/rej
}

# connect NAME ADDRESS PORT SERVER... -- CLIENT...: sets $server and $client, once they have pinged.
connect() {
    local name=$1 options=(-a "$2" -p "$3") port=$3 command=()
    shift 3
    while [[ $1 != -- ]]; do
        command+=("$1")
        shift
    done
    "${command[@]}" -s "${options[@]}" >"/tmp/$name.server" 2>&1 &
    server=$!
    until [[ $(rdma resource show cm_id) == *LISTEN*":$port "* ]]; do
        kill -0 $server || fail "$(<"/tmp/$name.server")"
        sleep 0.1
    done
    "${@:2}" -c -v "${options[@]}" >"/tmp/$name.client" 2>&1 &
    client=$!
    await 'ping data' "/tmp/$name.client" $client
}

# vanish PID: kills a program, but keeps its connection's file open, so that its kernel
# sends no disconnect. That is its last rdma_cm file but one, since the last has its marker.
# librdmacm's programs have only the one.
vanish() {
    python3 - "$1" <<'END' &
import ctypes, os, signal, sys

PIDFD_GETFD = 438
pid = int(sys.argv[1])
fds = f"/proc/{pid}/fd"
files = sorted(int(fd) for fd in os.listdir(fds) if os.readlink(f"{fds}/{fd}").endswith("rdma_cm"))
assert ctypes.CDLL(None).syscall(PIDFD_GETFD, os.pidfd_open(pid), files[-2:][0], 0) >= 0
os.kill(pid, signal.SIGKILL)
signal.pause()
END
}

# fails_with PATTERN FILE PID
fails_with() {
    timeout 60 tail --pid="$3" -f /dev/null || fail "$2: it still waits"
    prints "$1" cat "$2"
}

beside_peer=(ip netns exec peer)
connect foreign "$ipv4" 7300 rping -- "${beside_peer[@]}" stdbuf -oL /usr/bin/rping
kill -STOP $client
foreigns_server=$server
connect missed "$ipv4" 7303 rping -- "${beside_peer[@]}" stdbuf -oL /usr/bin/rping
kill -STOP $client
absent_server=$server missed_client=$client
connect unseen "$ipv4" 7304 rping -- "${beside_peer[@]}" stdbuf -oL /usr/bin/rping
kill -STOP $client
watchful_server=$server unseen_client=$client
connect first "$ipv4" 7301 rping -- "${beside_peer[@]}" rping
kill -STOP $client
our_server=$server stopped_client=$client
connect second "$peer_ipv6" 7302 "${beside_peer[@]}" rping -- rping
kill -STOP $server
our_client=$client stopped_server=$server

before=$(rejections)
sleep 30
for survivor in $foreigns_server $absent_server $watchful_server $our_server $our_client; do
    kill -0 $survivor || fail "a live peer was given up: $(tail -n 3 /tmp/*.server /tmp/second.client)"
done
(($(rejections) - before >= 15)) || fail "only $(($(rejections) - before)) probes were answered"

kill -STOP $absent_server
vanish $missed_client
vanish $unseen_client
vanish $stopped_client
vanish $stopped_server
fails_with 'has forgotten the connection' /tmp/first.server $our_server
fails_with 'has forgotten the connection' /tmp/second.client $our_client
kill -CONT $absent_server
fails_with 'did not answer a keep-alive' /tmp/missed.server $absent_server
fails_with 'did not answer a keep-alive' /tmp/unseen.server $watchful_server
kill -0 $foreigns_server || fail "it went with its neighbours: $(</tmp/foreign.server)"

if [[ $MLX5_VM_LINK == eth ]]; then
    peer ip address flush dev net1
    fails_with 'cannot reach .*timed out' /tmp/foreign.server $foreigns_server
fi
