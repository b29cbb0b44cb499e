# Tagged messages both ways between the driver and a C program on libibverbs. Only on InfiniBand,
# since libmlx5 cannot make a tag-matching SRQ on RoCE.
#: needs test:suite c:tag_peer
#: quick
#: full --kernel {6.1,latest}
#: full --no-blueflame --user --env MLX5_TEST_TRANSPORT=write

export MLX5_TEST_TAG_PEER=tag_peer
prints 'result: ok\. [1-9]' suite "${@:-libibverbs_peer}"
