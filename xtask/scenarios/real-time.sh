# A card in real-time mode: our clock and stamps agree with the PTP clock that Linux reads from it.
#: needs bin:mlx5-direct
#: with --real-time-clock --cards 1
#: full --kernel {6.1,6.12} --profile cx6dx

prints 'real-time clock' mlx5-direct devices

ptp_seconds() {
    python3 -IS -c '
import os, time
print(int(time.clock_gettime(~os.open("/dev/ptp0", os.O_RDONLY) << 3 | 3)))'
}
before=$(ptp_seconds)
stamped=$(mlx5-direct selftest --only timestamps --json | tee /dev/stderr | grep -Po 'stamp was \K[0-9]+')
((before > 1000000000 && before <= stamped && stamped <= $(ptp_seconds))) || fail "stamped $stamped after $before"

# Every kind of QP but XRC takes a CQ that asks for real time.
prints '^selftest: [0-9]+ passed, 0 failed' mlx5-direct selftest --timeout 60
prints 'real_time_stamps' mlx5-direct selftest --only xrc-open-qp
