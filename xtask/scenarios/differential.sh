# The embedded face answers good and bad commands as the real kernel does.
#: needs test:differential
#: quick --link {ib,eth} --timeout 900 --env MLX5_TEST_STRIDE=7
#: full --link {ib,eth} --timeout 1800

# The kernel complains about many of them, and the console is slow.
dmesg --console-level crit
trap 'dmesg --console-level 5' EXIT

MLX5_TEST_SUBJECT=${1-} prints '^[1-9][0-9]* commands compared' differential --nocapture --test-threads 1 --quiet
