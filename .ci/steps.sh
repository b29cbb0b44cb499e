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
