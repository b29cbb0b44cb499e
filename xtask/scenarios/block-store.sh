# The block store on a real disk file: direct I/O, and a sync between a write and its reply.
#: needs example:block_store
#: quick --link eth
#: full --kernel {6.1,6.12,latest} --link {ib,eth}

file=/mnt/disk/blocks trace=/tmp/block-store.trace
pair strace -f --seccomp-bpf -o $trace -e trace=openat,pwrite64,pread64,fdatasync \
    block_store --blocks 200 serve $file "$ipv4:7471" --clients 1 -- block_store --blocks 200 verify "$ipv4:7471"
prints "$file.*O_DIRECT" cat <(grep openat $trace | grep $file)
# The client reads only once every write is acknowledged, so the last write was synced before that.
steps=$(grep -Eo 'fdatasync|p(read|write)64\(.*, 4096,' $trace | cut -d'(' -f1 | uniq | tail -n 3 | xargs)
[[ $steps == "pwrite64 fdatasync pread64" ]] || fail "the server's last steps were: $steps"
rm $file $trace
