# An ordinary UDP socket behind the second card sends a multicast feed into our ring on the first,
# and receives the orders that we send as raw frames.
#: needs example:tick_to_trade
#: quick --link eth
#: full --kernel {6.1,latest} --link eth

exchange=(python3 -IS tests/peers/exchange.py)

is_member() {
    [[ $(ip maddress show dev "$1") == *" $2"* ]]
}

# start INTERFACE GROUP SOCKET: starts our engine, and waits until the kernel has joined for it.
start() {
    ! is_member "$1" "$2" || fail "$1 is in $2 already"
    # Emptied here, since `await` could otherwise read the last engine's output.
    : >/tmp/engine
    tick_to_trade live "$1" --device mlx5_0 --group "$3" --count 4 >/tmp/engine 2>&1 &
    engine=$!
    await '^listening' /tmp/engine "$engine"
    is_member "$1" "$2" || fail "$1 has not joined $2"
}

# trade PEER_INTERFACE GROUP OUR_ADDRESS FRAGMENTS FRAMES_OF_OTHER_VLANS
trade() {
    prints "^order 6 from $3\$" peer "${exchange[@]}" feed "$1" "$2" 30001
    wait "$engine" || fail "$(</tmp/engine)"
    prints '^gap: ticks 4 to 5 ' cat /tmp/engine
    grep -Eq '^tick 6 at [0-9.]+: order sent [1-9][0-9]* ns later' /tmp/engine
    grep -q '^4 orders, 2 ticks missing, 0 frames dropped' /tmp/engine
    local expected="discarded: Discards { bad_checksum: 0, fragment: $4, other_vlan: $5, malformed: 0, unsubscribed: 0, too_long: 0 }"
    [[ $(grep -E 'ignored|discarded' /tmp/engine || true) == "$expected" ]] || fail "$(</tmp/engine)"
}

# The peer's kernel checks our checksums itself.
peer ethtool -K net1 rx off

# While the rule stands, the kernel gets the group's other port but not the feed. Then it gets both.
start net0 233.252.0.1 233.252.0.1:30001
declare -A listener
for port in 30001 30002; do
    "${exchange[@]}" listen net0 233.252.0.1 $port >/tmp/$port &
    listener[$port]=$!
    await joined /tmp/$port $!
done
peer "${exchange[@]}" send net1 233.252.0.1 30002
await '^got' /tmp/30002 "${listener[30002]}"
# The feed counts fragments, which have no port, and the socket still gets them.
peer "${exchange[@]}" large net1 233.252.0.1 30002
await '^got eeee' /tmp/30002 "${listener[30002]}"
trade net1 233.252.0.1 "$ipv4" 3 0
peer "${exchange[@]}" send net1 233.252.0.1 30001
await '^got ffff' /tmp/30001 "${listener[30001]}"
[[ $(grep -c '^got' /tmp/30001) == 1 ]] || fail "the kernel got the feed too"
kill "${listener[@]}"

start net0 ff0e::db8:0:1 '[ff0e::db8:0:1]:30001'
peer "${exchange[@]}" large net1 ff0e::db8:0:1 30001
trade net1 ff0e::db8:0:1 "$ipv6" 3 0
! is_member net0 ff0e::db8:0:1 || fail "the membership outlived the engine"

# On a VLAN interface, the same group on another VLAN is not ours. Its tick would hide all others.
/load 8021q
ip link add link net0 name feed type vlan id 7
ip address add 198.51.100.1/24 dev feed
ip link set feed up
peer ip -batch - <<END
link add link net1 name feed type vlan id 7
address add 198.51.100.2/24 dev feed
link set feed up
END
start feed 233.252.0.2 233.252.0.2:30001
peer "${exchange[@]}" send net1 233.252.0.2 30001
trade feed 233.252.0.2 198.51.100.1 0 1

ip link delete feed
peer ip link delete feed
peer ethtool -K net1 rx on
