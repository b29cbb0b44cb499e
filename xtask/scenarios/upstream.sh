# A sample of rdma-core's own Python tests judges the card. `cargo xtask upstream` runs them all.
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

sample=(test_atomic_fetch_and_add test_rc_traffic_cq_ex test_rdmacm_async_read test_cq_events_rc)
if [[ $MLX5_VM_LINK == ib ]]; then
    sample+=(test_tag_matching)
else
    sample+=(test_udp_spec_flow_traffic test_timestamp_free_running_recv_raw_traffic)
fi
python3 xtask/upstream/judge.py "${sample[@]}"
