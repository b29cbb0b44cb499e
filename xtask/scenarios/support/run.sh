# Runs one scenario in the guest: run.sh PROGRAM_DIRECTORY SCRIPT [ARGUMENT...]
# The script fails with its first failing command, and may use all that is defined here.
set -Eeuo pipefail
trap 'echo "failed at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR
PATH=$1:$PATH
script=$2
shift 2
export RUST_BACKTRACE=0

# The first card's addresses, and the second's.
ipv4=192.0.2.1 ipv6=2001:db8::1
peer_ipv4=192.0.2.2 peer_ipv6=2001:db8::2

# The option of rdma-core's ping-pongs, and of perftest, for the RoCE v2 GID of the IPv4 address.
gid=() perftest_gid=()
if [[ $MLX5_VM_LINK == eth ]]; then gid=(-g 3) perftest_gid=(-x 3); fi

fail() {
    echo "$*" >&2
    exit 1
}

# peer COMMAND...: runs it in the second card's network namespace.
peer() {
    ip netns exec peer "$@"
}

# prints PATTERN COMMAND...: the command succeeds, and a line of its output matches the pattern.
prints() {
    local output status=0
    { output=$("${@:2}" 2>&1 3>&- | tee >(cat >&3)) || status=$?; } 3>&1
    ((status == 0)) || fail "${*:2} exited with $status"
    grep -Eq -- "$1" <<<"$output" || fail "${*:2} printed nothing like: $1"
}

# await PATTERN FILE PID: the process writes a matching line before it ends.
await() {
    until grep -q "$1" "$2"; do
        kill -0 "$3" 2>/dev/null || fail "no line like '$1' in: $(<"$2")"
        sleep 0.1
    done
}

# Whether process $1, or any other of its network namespace, listens by TCP or rdma_cm.
listening() {
    grep -qs ' 0A ' "/proc/$1/net/tcp" "/proc/$1/net/tcp6" ||
        [[ $(rdma resource show cm_id) == *LISTEN* ]]
}

# pair SERVER... -- CLIENT...: starts the server beside the first card, and once it listens, the
# client beside the second. Both must succeed.
pair() {
    local server=() pid
    echo "+ $*"
    while [[ $1 != -- ]]; do
        server+=("$1")
        shift
    done
    shift
    "${server[@]}" &
    pid=$!
    until listening "$pid"; do
        kill -0 "$pid" 2>/dev/null || fail "${server[*]} ended before it listened"
        sleep 0.1
    done
    peer "$@" || fail "$* exited with $?"
    wait "$pid" || fail "${server[*]} exited with $?"
}

source "$script"
