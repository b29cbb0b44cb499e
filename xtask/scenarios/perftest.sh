# perftest judges the card. No code of the driver runs here.
#: quick --link {ib,eth}
#: full --kernel 6.1 --link ib
#: full --kernel latest --link eth

# perftest TOOL OPTION...
perftest() {
    local common=("$@" -F "${perftest_gid[@]}")
    prints '^ *[0-9]+ +[0-9]+ ' pair "${common[@]}" -d mlx5_0 -- "${common[@]}" -d mlx5_1 "$ipv4"
}
perftest ib_send_lat -n 30
perftest ib_write_bw -n 300 -s 4096
perftest ib_read_bw -n 300 -s 4096
