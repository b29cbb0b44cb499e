# Ordinary sockets behind the second card send a MoldUDP64 feed on two lossy lines of 200 groups,
# and take our orders over Linux's TCP. A tap runs throughout. Halfway the link goes down, and the
# exchange comes back with another MAC address.
#: needs example:order_gateway example:tick_to_trade bin:mlx5-direct
#: with --module 8021q
#: quick --link eth
#: full --kernel {6.1,latest} --link eth

# The B line has the same groups, on a VLAN, from one source.
ip link add link net0 name line-b type vlan id 7
ip link set line-b up
peer ip -batch - <<END
link add link net1 name line-b type vlan id 7
address add 198.51.100.2/24 dev line-b
link set line-b up
END
# The peer's kernel checks our checksums itself, and ours must ask for its address.
peer ethtool -K net1 rx off
ip neighbour flush dev net0
old_mac=$(peer cat /sys/class/net/net1/address)

mlx5-direct capture --device mlx5_0 /tmp/day.pcapng >/tmp/tap 2>&1 &
tap=$!
await '^capturing' /tmp/tap $tap
peer python3 -IS tests/peers/venue.py "$peer_ipv4" 198.51.100.2 /tmp/resume >/tmp/venue 2>&1 &
venue=$!
await '^listening' /tmp/venue $venue
order_gateway --device mlx5_0 --line net0 --line line-b@198.51.100.2 --exchange "$peer_ipv4:9000" >/tmp/gateway 2>&1 &
gateway=$!
await '^connected' /tmp/gateway $gateway

# The kernel has joined 400 groups on few descriptors, and keeps the session's port from others.
for line in net0 line-b; do
    (($(ip -4 maddress show dev $line | grep -c 233.252.0) == 200)) || fail "$line has not joined 200 groups"
done
(($(grep -c 0xc6336402 /proc/net/mcfilter) == 200)) || fail "the B line's joins do not name its source"
descriptors=(/proc/$gateway/fd/*)
((${#descriptors[@]} < 50)) || fail "the gateway has ${#descriptors[@]} descriptors"
port=$(sed -En 's/^connected from [0-9.]+:([0-9]+) .*/\1/p' /tmp/gateway)
prints '^hello$' python3 -ISc "
import socket
try: socket.create_server(('$ipv4', $port)); exit('the port is not reserved')
except OSError: print(socket.create_connection(('$peer_ipv4', 9000)).recv(9).decode())"

await '^flap' /tmp/venue $venue
ip link set net0 down
await '^LinkDown(LineId(1))' /tmp/gateway $gateway
peer ip link set net1 address 02:00:00:00:77:01
ip link set net0 up
await '^LinkUp(LineId(1))' /tmp/gateway $gateway
touch /tmp/resume

wait $gateway || fail "$(</tmp/gateway)"
wait $venue || fail "$(</tmp/venue)"
prints '^every order came once' cat /tmp/venue
prints '^266 orders fired.*next_hop_mac: [^,]*02:00:00:00:77:01' cat /tmp/gateway
(($(grep -c 'other_vlan: [1-9].*drops: Some(0)' /tmp/gateway) == 2)) || fail "a line lost frames, or delivered the other's"

# The tap has seen the feed come in and the first order go out. Its file replays.
kill $tap
wait $tap
prints '^[0-9]{4} frames captured, 0 too long' cat /tmp/tap
python3 -ISc "
day = open('/tmp/day.pcapng', 'rb').read()
assert b'SESSION001' in day and b'O' + (1001).to_bytes(8, 'big') in day
assert b'O' + (1000).to_bytes(8, 'big') not in day"
prints '^1 orders' tick_to_trade replay /tmp/day.pcapng

ip link delete line-b
peer ip link delete line-b
peer ip link set net1 address "$old_mac"
peer ethtool -K net1 rx on
ip neighbour flush dev net0
# The kernel forgets IPv6 addresses when a link goes down.
ip address replace "$ipv6/64" dev net0 nodad
