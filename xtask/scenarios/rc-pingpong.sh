# Our example against ibv_rc_pingpong, as the server and as the client.
#: needs example:rc_pingpong
#: quick --link {ib,eth}
#: full --kernel 6.1 --link ib
#: full --kernel latest --link eth

both_ways() {
    pair rc_pingpong -d mlx5_0 "$@" -- ibv_rc_pingpong --events -d mlx5_1 "$@" "$ipv4"
    pair ibv_rc_pingpong --events -d mlx5_0 "$@" -- rc_pingpong -d mlx5_1 "$@" "$ipv4"
}
both_ways "${gid[@]}" -c -n 200 -s 8
both_ways "${gid[@]}" -c -n 20 -s 10000 -p 4791
both_ways -g 0 -c -n 20
pair rc_pingpong -d mlx5_0 -c -n 20 -- rc_pingpong -d mlx5_1 -c -n 20 "$ipv6"
