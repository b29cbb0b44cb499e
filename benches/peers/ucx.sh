# UCX's rows of `cargo xtask count-peers`.
export UCX_MODULES=ib,mlx5 UCX_HANDLE_ERRORS=none UCX_TLS=rc_mlx5,ud_mlx5
# Short queues only make the start quicker.
export UCX_RC_RX_QUEUE_LEN=256 UCX_UD_RX_QUEUE_LEN=256

ucx_messages
ucx_tags software
ucx_tags card
