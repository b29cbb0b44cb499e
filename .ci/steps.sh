# What .ci/run and .ci/full share.

# Nothing is built twice here, so incremental state would only cost time.
export CARGO_INCREMENTAL=0

# step COMMAND...: runs it under a heading, and says how long it took.
step() {
    local start=$SECONDS
    printf '\n=== %s\n' "$*"
    "$@"
    echo "=== $((SECONDS - start)) s, $SECONDS s in all"
}

# install PACKAGE...: from Debian.
install() {
    step apt-get update --quiet=2
    step env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "$@"
}

# side_by_side FIRST SECOND: runs two functions at once, and prints the second's output after the first's.
side_by_side() {
    local log first second status=0
    log=$(mktemp)
    "$1" &
    first=$!
    "$2" >"$log" 2>&1 &
    second=$!
    wait "$first" || status=$?
    wait "$second" || status=$?
    cat "$log"
    rm "$log"
    return "$status"
}
