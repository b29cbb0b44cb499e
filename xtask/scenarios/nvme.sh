# NVMe over Fabrics: our target serves Linux's host, and our host uses Linux's target.
#: needs example:nvme_target example:nvme_host
#: with --package nvme-cli,e2fsprogs --module nvme-rdma,nvmet-rdma --timeout 900
#: quick --link eth
#: full --kernel {6.1,6.12,latest} --link {ib,eth} --env FLAP=1
#: spoils-guest

# Both of the kernel's ends use the first network namespace, so ours runs beside the second card.
name=nqn.2014-08.org.example:mlx5-direct file=/mnt/disk/nvme mounted=/tmp/nvme trace=/tmp/nvme.trace

# within SECONDS COMMAND...: the command succeeds before that long.
within() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: ${*:2}"
        sleep 0.2
    done
}

# Program $1 has connected QPs on the second card, and the kernel has its own on the first.
crosses_the_link() {
    local qps
    qps=$(rdma resource show qp)
    grep -q "mlx5_1/1 .* type RC state RTS .* comm $1" <<<"$qps" &&
        grep -Eq 'mlx5_0/1 .* type RC state RTS .*\[(rdma_cm|nvmet?_rdma)\]' <<<"$qps" ||
        fail "the traffic does not cross the link: $qps"
}

start_target() {
    ip netns exec peer nvme_target $file "$peer_ipv4:4420" --mebibytes 64 --threads 2 &
    target=$!
    within 60 listening $target
}

controller() { echo /sys/class/nvme/nvme[0-9]*; }
state_is() { [[ $(<"$(controller)/state") == "$1" ]]; }
find_disk() { disk=$(compgen -G '/dev/nvme[0-9]n1'); }

# through FAULT...: writes a new file while the fault happens.
through() {
    echo "+ through $*"
    head -c 2M /dev/urandom >"/tmp/data/$1"
    dd if="/tmp/data/$1" of="$mounted/$1" bs=64k oflag=direct conv=fsync status=none &
    local writer=$!
    "$@"
    within 120 state_is live
    wait $writer
}

reset_controller() { nvme reset "/dev/$(basename "$(controller)")"; }

flap_link() {
    ip link set net0 down
    # RoCE loses its GID, and so its queues. InfiniBand's connections outlive the interface.
    if [[ $MLX5_VM_LINK == eth ]]; then within 120 state_is connecting; else sleep 2; fi
    ip link set net0 up
}

kill_target() {
    kill -KILL $target
    wait $target || true
    within 120 state_is connecting
    start_target
}

echo "+ Linux's host, and our target"
# A target that starts while the disk is mounted must not keep it so, in its copy of the mounts.
mount --make-shared /tmp
start_target
nvme connect -t rdma -a "$peer_ipv4" -s 4420 -n $name --reconnect-delay 1 \
    --hostnqn nqn.2014-08.org.example:linux --hostid 00000000-0000-4000-8000-000000000001
within 60 find_disk
crosses_the_link nvme_target
flags=$(sed -n 's/^flags:\s*//p' "/proc/$target/fdinfo/$(basename "$(find /proc/$target/fd -lname $file)")")
((flags & 040000)) || fail "the file is not open with O_DIRECT"

mkdir $mounted /tmp/data
mkfs.ext4 -q -E lazy_journal_init=1 "$disk"
mount "$disk" $mounted

# refused STATUS ARGUMENT...: the command gets that NVMe status.
refused() {
    local output
    ! output=$(nvme io-passthru "$disk" "${@:2}" 2>&1) || fail "accepted: ${*:2}"
    [[ $output == *"$1"* ]] || fail "${*:2} gave: $output"
}
refused 'Invalid Command Opcode' -n 1 --opcode 0x90
refused 'LBA Out of Range' -n 1 --opcode 2 --read --data-len 4096 --cdw10 16384
refused 'SGL Length Invalid' -n 1 --opcode 2 --read --data-len 4096 --cdw12 1

strace -qq -f -e trace=fdatasync -o $trace -p $target &
tracer=$!
flush_reaches_the_file() { nvme flush "$disk" -n 1 >/dev/null && grep -qs fdatasync $trace; }
within 30 flush_reaches_the_file
kill $tracer
wait $tracer || true

through reset_controller
if [[ -v FLAP ]]; then through flap_link; fi
through kill_target

umount $mounted
e2fsck -fn "$disk"
[[ ! -e /sys/fs/ext4/${disk##*/} ]] || fail "the file system is still mounted, so its cache would be checked"
mount "$disk" $mounted
diff -r -x lost+found /tmp/data $mounted
umount $mounted
nvme disconnect -n $name
kill $target
wait $target || true
# The file itself holds the data, whatever the host had cached.
debugfs -R 'cat kill_target' $file | cmp - /tmp/data/kill_target

echo "+ our host, and Linux's target"
mount -t configfs configfs /sys/kernel/config
subsystem=/sys/kernel/config/nvmet/subsystems/$name port=/sys/kernel/config/nvmet/ports/1
rm $file
truncate -s 8M $file
mkdir -p $subsystem/namespaces/1 $port
echo 1 >$subsystem/attr_allow_any_host
echo -n $file >$subsystem/namespaces/1/device_path
echo 1 >$subsystem/namespaces/1/enable
echo rdma >$port/addr_trtype
echo ipv4 >$port/addr_adrfam
echo "$ipv4" >$port/addr_traddr
echo 4420 >$port/addr_trsvcid
ln -s $subsystem $port/subsystems/

# The namespace `peer` has only the second card's address, and the target only the first's.
# The kernel's responses end every loan, and each window is bound again and again.
prints '^read and verified 512 transfers, 64 at a time; the target ended 1024 of 1024 loans' \
    peer nvme_host "$ipv4:4420" --overwrite 512 --kibibytes 8
prints '^read and verified 8 transfers' \
    peer nvme_host "$ipv4:4420" --overwrite 8 --kibibytes 256
cmp -s -n 8192 -i $((511 * 8192)):0 $file /dev/zero && fail "the last transfer is not in the file"
rm $port/subsystems/$name
