# Forks, a change of user and the memlock limit.
#: needs test:process
#: quick --link ib
#: full --kernel {6.1,latest} --link ib
#: full --kernel {6.1,6.12,latest} --link eth

output=$(process --nocapture fork:: privileges:: 2>&1) || fail "$output"
[[ $output == *"ok. "[1-9]* && $output != *skipped* ]] || fail "a test did not run: $output"
