# The guest is as docs/vm.md promises.
#: quick --link {ib,eth}
#: full --kernel {6.1,latest} --link {ib,eth}

[[ $MLX5_VM_KERNEL == latest || $(uname -r) == "$MLX5_VM_KERNEL".* ]] || fail "booted $(uname -r)"

# The kernel takes its clock's rate from the host, and does not measure it.
khz=$(sed -n 's/.*tsc_early_khz=\([0-9]*\).*/\1/p' /proc/cmdline)
rate=$(printf '%d.%03d MHz' $((khz / 1000)) $((khz % 1000)))
[[ $(dmesg) == *"tsc: Detected $rate"* ]] || fail "the kernel's clock does not run at $rate"

received() { cat /sys/class/net/net0/statistics/rx_packets; }
before=$(received)
ping -c 1 -w 30 "$peer_ipv4"
peer ping -c 1 -w 30 "$ipv6"
(($(received) >= before + 2)) || fail "the pings did not cross the link"

dd if=/dev/zero of=/mnt/disk/direct oflag=direct bs=4k count=4
fallocate -l 2M /dev/hugepages/page
rm /mnt/disk/direct /dev/hugepages/page
