# What only a real kernel shows of connections by address: a client with the larger MTU, the options
# that librdmacm and we agree on, and how many default connections a virtual function holds.
#: needs example:rping test:suite
#: quick --profile cx6dx
#: full --profile vf --env MLX5_TEST_THOUSAND=1 --timeout 1800

# Alone, since the packaged rping resolves no address on a device whose GUID is zero.
if [[ -v MLX5_TEST_THOUSAND ]]; then
    prints 'ok\. 1 passed' suite a_thousand_connections
    exit
fi

options=(-a "$ipv4" -p 7200 -C 3 -S 5000 -V)

rejected_then_served() {
    ip link set net1 mtu 9000
    refusal=$(rping -c "$@" 2>&1) && return 1
    echo "$refusal"
    ip link set net1 mtu 1500
    /usr/bin/rping -c "$@"
}
export -f rejected_then_served
prints 'MTU is 4096 bytes.*port carries 1024' \
    pair rping -s "${options[@]}" -- bash -ec 'rejected_then_served "$@"' - "${options[@]}"
prints '^3 pings answered' pair /usr/bin/rping -s "${options[@]}" -- rping -c "${options[@]}"

prints 'ECE options 0x3' suite --nocapture cm::connections::cards_agree_on_ece
