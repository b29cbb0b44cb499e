# The benchmarks for a real card run to their end, so that they work on the first day.
#: needs bin:mlx5-direct bench:hardware
#: quick --link eth
#: full --link ib

options=(--op send,write,read,tagged --size 8,8k --count 20 --depth 8)
for kind in lat bw; do
    prints '^tagged +8192 ' pair mlx5-direct bench -d mlx5_0 --listen -- \
        mlx5-direct bench $kind -d mlx5_1 --connect "$ipv4" "${options[@]}"
done

prints '^bw +read +65536 +[0-9.]+ +[0-9.]+ Gb/s' hardware --quick --device mlx5_0 --command mlx5-direct
