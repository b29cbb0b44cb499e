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

# A listener whose peer is killed in the middle of a stream says so, and does not wait for silence.
mlx5-direct bench -d mlx5_0 --listen 2>/tmp/listener &
listener=$!
until listening $listener; do sleep 0.1; done
ip netns exec peer mlx5-direct bench rate -d mlx5_1 --connect "$ipv4" -n 1e9 &
until (($(rdma resource show qp | grep -c 'type RC state RTS') >= 2)); do
    kill -0 $! || fail "the client ended before it connected"
    sleep 0.1
done
sleep 1
kill -KILL $!
! wait $listener || fail "the listener succeeded without its peer"
grep 'the peer has gone' /tmp/listener
