# UCX writes WQEs and reads CQEs with code of its own, so it judges the card and not the driver.
#: needs c:ucx_check
#: with --bare-package libucx0,libucx-dev
#: quick --link ib
#: full --link eth
#: full --link ib --env MORE=1 --timeout 1800
#: full --kernel {6.1,latest} --link ib

# Short queues only make the start quicker.
export UCX_RC_RX_QUEUE_LEN=256 UCX_UD_RX_QUEUE_LEN=256
export UCX_MODULES=ib,mlx5 UCX_HANDLE_ERRORS=none UCX_WARN_UNUSED_ENV_VARS=n

# judge TRANSPORT offload|software CHECK...: the checks pass, and the messages went that way.
judge() {
    local matching=software
    echo "+ $*"
    ucx_check "${@:3}" >/tmp/ucx 2>&1 || fail "$(</tmp/ucx)"
    prints "lane\[0\]: +[0-9]+:$1/mlx5_0:1.* am " grep -E 'lane\[|^ok|UCX +(WARN|ERROR)' /tmp/ucx
    if grep -q 'lane\[.* tag_offload' /tmp/ucx; then matching=offload; fi
    [[ $matching == "$2" ]] || fail "tags were matched by $matching, not by $2"
}

checks=(sizes order cancel memory)
# RC needs UD to set its connections up.
export UCX_TLS=rc_mlx5,ud_mlx5
judge rc_mlx5 software "${checks[@]}"
UCX_TLS=ud_mlx5 judge ud_mlx5 software "${checks[@]}"

# Without DEVX, libmlx5 cannot make a tag-matching queue on RoCE.
[[ $MLX5_VM_LINK == ib ]] || return 0
# Every receive goes to the card's list, however short.
export UCX_RC_TM_ENABLE=y UCX_TM_THRESH=0
judge rc_mlx5 offload "${checks[@]}"

[[ -v MORE ]] || return 0
# UD has no tag list, so UCX must leave the offload out.
UCX_TLS=ud_mlx5 judge ud_mlx5 software sizes order
UCX_RC_TM_LIST_SIZE=3 judge rc_mlx5 offload sizes order
UCX_RNDV_THRESH=1024 judge rc_mlx5 offload sizes order
UCX_TM_SW_RNDV=y judge rc_mlx5 offload sizes order
UCX_RC_MLX5_MMIO_MODE=db judge rc_mlx5 offload sizes
UCX_RC_MLX5_MMIO_MODE=db UCX_RC_TM_LIST_SIZE=1 judge rc_mlx5 offload flood
