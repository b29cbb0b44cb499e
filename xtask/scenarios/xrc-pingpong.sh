# Our example against ibv_xsrq_pingpong, as the server and as the client.
#: needs example:xrc_pingpong
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

pair ibv_xsrq_pingpong -e -d mlx5_0 "${gid[@]}" -- ibv_xsrq_pingpong -e -d mlx5_1 "${gid[@]}" "$ipv4"
for options in '-n 50 -s 8' '-n 10 -s 10000'; do
    read -ra options <<<"$options ${gid[*]}"
    # As a client, the tool sends back the buffer that it received into, so our server's check holds.
    pair xrc_pingpong -d mlx5_0 "${options[@]}" -- ibv_xsrq_pingpong -e -d mlx5_1 "${options[@]}" "$ipv4"
    pair ibv_xsrq_pingpong -e -d mlx5_0 "${options[@]}" -- xrc_pingpong -d mlx5_1 "${options[@]}" "$ipv4"
done
pair xrc_pingpong -d mlx5_0 -- xrc_pingpong -d mlx5_1 "$ipv6"
