# The tag endpoint against a libibverbs program: eager and rendezvous, both ways, in both modes.
#: needs test:suite c:tag_peer example:tagged
#: quick --link ib
#: full --kernel {6.1,latest} --link ib

MLX5_TEST_TAG_PEER=$(command -v tag_peer) prints ' 1 passed' suite tagged::libibverbs
prints 'a block of 262144 bytes' tagged mlx5_0
