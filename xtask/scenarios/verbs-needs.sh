# The tests that need a second process, huge pages or a disk must run here, and not skip.
#: needs test:suite
#: quick --link ib
#: full --kernel {6.1,6.12,latest} --link {ib,eth}

output=$(MLX5_TEST_DISK=/mnt/disk suite the_opener_still_receives huge_pages disk_file lies_on_the_node 2>&1) || fail "$output"
echo "$output"
[[ $output == *"ok. 5 passed"* && $output != *skipped* ]] || fail "a test did not run"
