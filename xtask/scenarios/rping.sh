# Connections by address between our examples and rdma-core's tools, each as client and as server.
#: needs example:rping example:rdma_exchange
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

ours=$(type -P rping) theirs=/usr/bin/rping
[[ $ours != "$theirs" ]] || fail "our rping is not on the PATH"

for address in "$ipv4" "$ipv6"; do
    options=(-a "$address" -p 7200 -C 20 -S 5000 -V)
    prints '^served 20 pings' pair "$ours" -s "${options[@]}" -- "$theirs" -c "${options[@]}"
    prints '^20 pings answered' pair "$theirs" -s "${options[@]}" -- "$ours" -c "${options[@]}"
done

prints "^received from $peer_ipv4" pair rdma_exchange server -- rdma_client -s "$ipv4"
prints "^received from $ipv4" pair rdma_server -- rdma_exchange client -s "$ipv4"

# The client's process dies in the middle of its pings. Our server fails unless every buffer comes back.
killed_after_a_ping() {
    stdbuf -oL "$1" -c -a "$2" -v >/tmp/pings &
    until [[ -s /tmp/pings ]]; do
        kill -0 $! || return
        sleep 0.1
    done
    kill -KILL $!
}
export -f killed_after_a_ping
rm -f /tmp/pings
prints '^served [1-9]' pair "$ours" -s -- bash -c 'killed_after_a_ping "$@"' - "$theirs" "$ipv4"
