# DC. UCX's dc_mlx5 and two libmlx5 peers judge the card; rdma-core's DC tests are in `cargo xtask upstream`.
# Then the driver talks to a libmlx5 peer, and to itself.
#: needs c:ucx_check c:dc_peer test:suite
#: with --bare-package libucx0,libucx-dev
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

export UCX_MODULES=ib,mlx5 UCX_HANDLE_ERRORS=none UCX_RC_RX_QUEUE_LEN=256 UCX_DC_MLX5_RX_QUEUE_LEN=256
UCX_TLS=dc_mlx5 prints 'lane\[0\]: +[0-9]+:dc_mlx5/mlx5_0:1.* am ' ucx_check sizes order memory

# Each peer reads its commands from one pipe and answers on another.
pipes=$(mktemp -d)
mkfifo "$pipes"/{to,from}_{near,far}
dc_peer mlx5_0 "${gid[@]:1}" <"$pipes/to_near" >"$pipes/from_near" &
near_pid=$!
peer dc_peer mlx5_1 "${gid[@]:1}" <"$pipes/to_far" >"$pipes/from_far" &
far_pid=$!
exec {to_near}>"$pipes/to_near" {from_near}<"$pipes/from_near" {to_far}>"$pipes/to_far" {from_far}<"$pipes/from_far"
read -r -u "$from_near" near_address
read -r -u "$from_far" lid far_gid target key memory rkey

# ask near|far COMMAND ANSWER
ask() {
    local to=to_$1 from=from_$1 answer
    echo "$2" >&"${!to}"
    read -r -u "${!from}" answer
    [[ $answer == "$3" ]] || fail "$1 answered \"$2\" with \"$answer\", not \"$3\""
}

# A wrong access key, a wrong rkey and a missing target each fail the initiator alone.
ask near "aim $lid $far_gid $target $((key ^ 1)) $memory $rkey" ok
ask near 'send 1 8' 'failed 10'
ask near "aim $lid $far_gid $target $key $memory $((rkey ^ 1))" ok
ask near 'write 0 1 8' 'failed 10'
ask near "aim $lid $far_gid $((target + 1000)) $key $memory $rkey" ok
ask near 'send 1 8' 'failed 12'

ask near "aim $lid $far_gid $target $key $memory $rkey" ok
ask far "aim $near_address" ok
for ends in 'near far' 'far near'; do
    read -r one other <<<"$ends"
    ask "$one" 'send 2 50000' ok
    ask "$other" 'receive 2' 50000
    ask "$one" 'send-imm 3 0' ok
    ask "$other" 'receive 3' '0 3'
    ask "$one" 'write 100 4 300000' ok
    ask "$other" 'check 100 4 300000' ok
    ask "$other" 'fill 64 5 20000' ok
    ask "$one" 'read 64 5 20000' ok
    ask "$one" 'add 8 7' 0
    ask "$one" 'swap 8 7 9' 7
    ask "$one" 'add 8 0' 9
done
exec {to_near}>&- {to_far}>&-
wait "$near_pid"
wait "$far_pid"
rm -r "$pipes"

MLX5_TEST_DC_PEER="ip netns exec peer dc_peer mlx5_1 ${gid[*]:1}" prints ' 1 passed' suite verbs::dc_peer::
prints 'result: ok\. [1-9]' suite verbs::dc:: verbs::resizing::
