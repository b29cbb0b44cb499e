# The card is unbound under load.
#: needs test:process
#: spoils-guest
#: quick --late-doorbells --link ib
#: full --late-doorbells --kernel {6.1,latest} --link ib
#: full --late-doorbells --kernel {6.1,6.12,latest} --link eth

output=$(MLX5_TEST_UNBIND=1 process --nocapture unbind:: 2>&1) || fail "$output"
[[ $output == *"ok. 1 passed"* && $output != *skipped* ]] || fail "the test did not run: $output"
