#!/usr/bin/env bash
# record.sh frames|keys [PREFIX]
# Prints that file of tests/data from the rdma-core that is installed under PREFIX, by default /usr.
# It needs a C compiler, and no card or root.
set -euo pipefail
here=$(dirname "$0") name=$1 prefix=$(realpath "${2:-/usr}")
peer=$here/../../../benches/versus/peer
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

cc -Wall -Werror -rdynamic -I"$peer" -I"$prefix/include" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" \
    "$here/$name.c" "$peer/null_device.c" -libverbs -Wl,--no-as-needed -lmlx5 -o "$work/$name"

verbs=$work/class/infiniband_verbs device=$work/class/infiniband/null_0
mkdir -p "$verbs/uverbs0" "$device/device"
echo 6 >"$verbs/abi_version"
echo 1 >"$verbs/uverbs0/abi_version"
echo null_0 >"$verbs/uverbs0/ibdev"
echo 1:3 >"$verbs/uverbs0/dev"
echo '1: CA' >"$device/node_type"
echo pci:v000015B3d00001017sv000015B3sd00000007bc02sc07i00 >"$device/device/modalias"

library=$(realpath "$(ldd "$work/$name" | awk '/libmlx5/ { print $3 }')")
env -i SYSFS_PATH="$work" "$work/$name" "${library##*/}"
