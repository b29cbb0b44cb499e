# The command's tag-matched ping-pong.
#: needs bin:mlx5-direct
#: quick --link {ib,eth}
#: full --kernel 6.1 --link eth
#: full --kernel latest --link ib
#: full --profile {cx4lx,cx5,cx6dx,cx6-ib,vf}

prints mlx5_1 mlx5-direct devices
# A card that has a list must match every message, and software all of another's.
matcher=$(mlx5-direct devices --device mlx5_0 --json |
    jq -r 'if .devices[0].capabilities.max_tags > 0 then "matched_by_card" else "matched_in_software" end')
for size in 8 5000; do
    mlx5-direct ping --device mlx5_0 --count 200 --size $size --json |
        jq --exit-status --arg matcher "$matcher" '., (.round_trips == 200 and .payloads_verified == 400 and .[$matcher] == 400)'
done
