# rdma-core's own tools judge the card. No code of the driver runs here.
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

layer=InfiniBand
[[ $MLX5_VM_LINK == ib ]] || layer=Ethernet
for device in mlx5_0 mlx5_1; do
    prints PORT_ACTIVE ibv_devinfo -v -d $device
    prints "link_layer:\s+$layer" ibv_devinfo -d $device
done

# pingpong TOOL OPTION...
pingpong() {
    pair "$@" -d mlx5_0 "${gid[@]}" -- "$@" -d mlx5_1 "${gid[@]}" "$ipv4"
}
pingpong ibv_rc_pingpong -c -n 30 -s 10000
pingpong ibv_rc_pingpong -c -n 600 -s 8 --events
pingpong ibv_rc_pingpong -c -n 30 --new_send
pingpong ibv_srq_pingpong -c -n 100 --events
pingpong ibv_uc_pingpong -c -n 30 --events
pingpong ibv_ud_pingpong -c -n 30 -s 512 --events
