# Our example against ibv_uc_pingpong and ibv_ud_pingpong, as the server and as the client.
#: needs example:rc_pingpong
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

# both_ways TRANSPORT OPTION...
both_ways() {
    local ours=(rc_pingpong --transport "$1") theirs=("ibv_$1_pingpong" --events)
    pair "${ours[@]}" -d mlx5_0 "${@:2}" -- "${theirs[@]}" -d mlx5_1 "${@:2}" "$ipv4"
    pair "${theirs[@]}" -d mlx5_0 "${@:2}" -- "${ours[@]}" -d mlx5_1 "${@:2}" "$ipv4"
}
both_ways uc "${gid[@]}" -c -n 20 -s 5000
both_ways ud "${gid[@]}" -c -n 20 -s 1024
# A global route header on InfiniBand, and RoCE v1 on Ethernet.
both_ways ud -g 0 -c -n 20 -s 8
