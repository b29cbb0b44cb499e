# The kernel and libmlx5 judge what the card offers beyond the ping-pongs. No code of the driver runs.
#: needs c:card_probe
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}
#: full --kernel {6.1,6.12,latest} --no-blueflame --env BLUEFLAME_BYTES=0

# The kernel offers BlueFlame only if its test for write combining passed.
prints "^${BLUEFLAME_BYTES:-256}$" card_probe mlx5_0 blueflame

# The probes below connect by LID.
if [[ $MLX5_VM_LINK == ib ]]; then
    card_probe mlx5_0 events
    card_probe mlx5_0 source-qpn
    counters=/sys/class/infiniband/mlx5_0/ports/1/hw_counters
    echo 0 >$counters/lifespan
    before=$(<$counters/out_of_buffer)
    card_probe mlx5_0 drop-three
    prints "^$((before + 3))$" cat $counters/out_of_buffer
fi

pingpong() {
    pair "$@" -d mlx5_0 "${gid[@]}" -- "$@" -d mlx5_1 "${gid[@]}" "$ipv4"
}
pingpong ibv_xsrq_pingpong -n 10 --events
MLX5_CQE_SIZE=128 pingpong ibv_rc_pingpong -n 10 -s 48 --events
pair /usr/bin/rping -s -a "$ipv4" -C 5 -V -- /usr/bin/rping -c -a "$ipv4" -C 5 -V
pair rdma_server -- rdma_client -s "$ipv4"

# The kernel's own traffic: fragments, and a TCP stream that an Ethernet card has to segment.
ping -c 1 -s 9000 "$peer_ipv4"
ping -c 1 -s 9000 "$peer_ipv6"
pair card_probe "$ipv4" tcp-receive -- card_probe "$ipv4" tcp-send
