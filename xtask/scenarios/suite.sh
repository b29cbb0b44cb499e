# The integration suite, which also runs on the embedded card. The quick runs between them cover
# both link types, both transports, BlueFlame and its absence, and an ordinary user.
#: needs test:suite
#: quick --timeout 900 --link ib --env MLX5_TEST_TRANSPORT=write
#: quick --timeout 900 --link eth --env MLX5_TEST_TRANSPORT=ioctl --no-blueflame --user
#: full --timeout 900 --link ib --env MLX5_TEST_TRANSPORT=ioctl
#: full --timeout 900 --link eth --env MLX5_TEST_TRANSPORT=write
#: full --timeout 900 --kernel 6.1 --link ib --env MLX5_TEST_TRANSPORT=write
#: full --timeout 900 --kernel 6.1 --link eth --env MLX5_TEST_TRANSPORT=ioctl
#: full --timeout 900 --kernel latest --link ib --env MLX5_TEST_TRANSPORT=ioctl --user
#: full --timeout 900 --kernel latest --link eth --env MLX5_TEST_TRANSPORT=write

prints 'result: ok\. [1-9]' suite "$@"
