# Connecting and disconnecting across the two cards leaves no descriptor or kernel object behind.
#: needs test:cm_cycles
#: quick --link {ib,eth} --env MLX5_TEST_CYCLES=20
#: full --link {ib,eth} --timeout 1800

cm_cycles --nocapture
