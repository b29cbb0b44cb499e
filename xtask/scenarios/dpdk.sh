# DPDK and Linux's netdev write WQEs and read CQEs with code of their own, so they judge the card's
# multi-packet sends, striding queues, CQE compression, RSS and flow counters. Then DPDK trades
# frames with the driver, which uses each of those.
#: needs c:dpdk_check example:udp_reflector bin:mlx5-direct
#: with --link eth --cpus 2 --package librte-net-mlx5-25,librte-mempool-ring25,librte-bus-pci25,libbsd-dev --bare-package libdpdk-dev
#: quick
#: full --env MORE=1 --timeout 900
#: full --kernel {6.1,latest}
#: spoils-guest

source xtask/scenarios/support/dpdk.sh

# counted NAME: the peer's netdev has a statistic of that name above zero.
counted() {
    prints "^ *$1: [1-9]" grep -w "$1" /tmp/statistics
}

# The netdev takes DPDK's bursts in compressed CQEs, on both of its rings, and echoes them in
# multi-packet WQEs. It checks each datagram against the checksum in its mini-CQE.
peer ethtool --set-priv-flags net1 rx_cqe_compress on
peer ping -c 1 -W 30 "$ipv4" >/dev/null
# The netdev has a send queue for each CPU, so an echo that moved between them could overtake itself.
exec {echo}< <(exec ip netns exec peer taskset -c 0 python3 -IS tests/peers/udp_echo.py 9000 9001)
echo_server=$!
read -r -u "$echo"
prints '^ok ' dpdk_check "${eal[@]}" -a "$(port mlx5_0)" -- 1 "$(peer cat /sys/class/net/net1/address)"
kill "$echo_server"
peer ethtool -S net1 >/tmp/statistics
for statistic in rx_cqe_compress_pkts rx_csum_complete rx0_packets rx1_packets tx_mpwqe_pkts; do
    counted "$statistic"
done
! dmesg | grep 'hw csum failure' || fail "a mini-CQE had a wrong checksum"

# DPDK must see the netdev of each card that it drives.
peer ip link set net1 netns 1
ip link set net1 up

# reflect COMPRESSED OPTION...: DPDK checks each of its bursts as the driver sends it back, in multi-packet
# WQEs, from the two queues of an RSS table.
reflect() {
    echo "+ the driver, with ${*:2}"
    coproc reflector { udp_reflector mlx5_1 9000 "${@:2}"; }
    local pid=$reflector_PID input=${reflector[1]} output
    exec {output}<&"${reflector[0]}"
    read -r -u "$output"
    # The checker looks for a compressed CQE straight after its send, which may be before any reply.
    prints '^ok ' dpdk_check "${eal[@]}" -a "$(port mlx5_0)" -- 1 "$(</sys/class/net/net1/address)"
    exec {input}>&-
    cat <&"$output" >/tmp/reflected
    wait "$pid"
    for pattern in "^queue "{0,1}": [1-9][0-9]* frames, $1 compressed" 'counted [1-9].* missed 0$'; do
        prints "$pattern" cat /tmp/reflected
    done
}

reflect '[1-9][0-9]*' --stride 256 --compression
prints ' 4 passed' mlx5-direct selftest --device mlx5_0 --timeout 60 --only multi-packet,striding,compression,rss

# judge QUEUES RECEIVER_ARGUMENTS SENDER_ARGUMENTS OUTCOME: DPDK sends from the second card to the first.
judge() {
    echo "+ $1 queues, $2, $3"
    prints "^ok .*; receive: $4" dpdk_check "${eal[@]}" -a "$(port mlx5_0 "$2")" -a "$(port mlx5_1 "$3")" -- "$1"
}

scalar=rx_vec_en=0 vector=rx_vec_en=1 whole=rxq_cqe_comp_en=0
single=txq_mpw_en=0 pointers=txq_mpw_en=1 inline=txq_mpw_en=1,txqs_min_inline=0

judge 1 $scalar $pointers 'Scalar; CQEs: compressed; hashes: all; send: Enhanced MPW'
judge 2 $vector $inline 'Vector SSE; CQEs: compressed; hashes: all; send: Enhanced MPW.* INLINE'
# A striding queue's mini-CQEs carry the stride in place of the hash.
judge 1 $scalar,$striding $single 'Multi-Packet RQ; CQEs: compressed; hashes: some; send: No MPW'
judge 1 $vector,$striding $pointers 'MPRQ Vector SSE; CQEs: compressed; hashes: some; send: Enhanced MPW'

[[ -v MORE ]] || return 0
reflect 0
reflect 0 --stride 64
reflect '[1-9][0-9]*' --compression
prints 'frames lost' mlx5-direct bench rate --op frames --device mlx5_0 --stride 256 --compression
judge 4 $scalar,$whole $inline 'Scalar; CQEs: whole; hashes: all; send: Enhanced MPW.* INLINE'
judge 4 $vector,$whole $single 'Vector SSE; CQEs: whole; hashes: all; send: No MPW'
judge 1 $vector $pointers 'Vector SSE; CQEs: compressed; hashes: all; send: Enhanced MPW'
judge 4 $scalar,$striding,$whole $pointers 'Multi-Packet RQ; CQEs: whole; hashes: all; send: Enhanced MPW'
judge 4 $vector,$striding,$whole $inline 'MPRQ Vector SSE; CQEs: whole; hashes: all; send: Enhanced MPW.* INLINE'
