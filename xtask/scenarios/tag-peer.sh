# The tag list and the tag endpoint against a C program on libibverbs: eager and rendezvous, both
# ways. Only on InfiniBand, since libmlx5 cannot make a tag-matching SRQ on RoCE.
#: needs test:suite c:tag_peer example:tagged
#: quick --link ib
#: full --kernel {6.1,latest} --link ib

MLX5_TEST_TAG_PEER=tag_peer prints ' 5 passed' suite libibverbs_peer:: tagged::libibverbs::
prints 'a block of 262144 bytes' tagged mlx5_0
