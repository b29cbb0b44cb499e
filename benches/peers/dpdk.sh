# DPDK's rows of `cargo xtask count-peers`.
source xtask/scenarios/support/dpdk.sh

# DPDK must see the netdev of each card that it drives. Without IPv6, neither sends anything.
echo 1 | tee /proc/sys/net/ipv6/conf/{all,default}/disable_ipv6 >/dev/null
peer ip link set net1 netns 1
ip link set net1 up

# count KIND ROW RECEIVER_ARGUMENTS SENDER_ARGUMENTS
count() {
    dpdk_frames "${eal[@]}" -a "$(port mlx5_0 "$3")" -a "$(port mlx5_1 "$4")" -- "$1" "$2"
}

whole=rxq_cqe_comp_en=0
count receive frames_recv $whole ''
count receive-raw frames_recv_raw_free $whole ''
count receive-raw frames_recv_raw_free_compressed '' ''
count receive frames_recv_striding $whole,$striding ''
count send frames_send $whole txq_mpw_en=0
count send frames_send_multi_packet $whole txq_mpw_en=1
count send-fast-free frames_send_multi_packet_fast_free $whole txq_mpw_en=1
