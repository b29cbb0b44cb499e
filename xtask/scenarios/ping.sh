# The command's tag-matched ping-pong.
#: needs bin:mlx5-direct
#: quick --link {ib,eth}
#: full --kernel 6.1 --link eth
#: full --kernel latest --link ib

prints mlx5_1 mlx5-direct devices
for size in 8 5000; do
    mlx5-direct ping --device mlx5_0 --count 200 --size $size --json |
        jq --exit-status '., (.round_trips == 200 and .payloads_verified >= 200 and .matched_by_card >= 200)'
done
