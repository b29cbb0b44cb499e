# A region past 4 GiB, which the kernel pins whole.
#: needs test:suite
#: full --memory 6 --timeout 900

output=$(suite a_region_reaches_past_4_gib 2>&1) || fail "$output"
[[ $output == *"ok. 1 passed"* && $output != *skipped* ]] || fail "the test did not run: $output"
