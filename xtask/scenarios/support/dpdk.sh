# What a script needs to start a DPDK program in the guest.

echo 64 >/proc/sys/vm/nr_hugepages
eal=(-l 0 --in-memory --no-telemetry --log-level=error)

# port DEVICE [ARGUMENTS]: the value of EAL's option -a for a card. The card has no DEVX, so rules go
# through verbs.
port() {
    echo "$(basename "$(readlink "/sys/class/infiniband/$1/device")"),dv_flow_en=0${2:+,$2}"
}

# Device arguments for a striding queue. DPDK's default buffers would not fit the guest.
striding=mprq_en=1,rxqs_min_mprq=1,mprq_log_stride_num=8,mprq_log_stride_size=7
