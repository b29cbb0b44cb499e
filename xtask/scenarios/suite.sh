# The integration suite, which also runs on the embedded card. The quick runs between them cover
# both link types, both transports, BlueFlame and its absence, and an ordinary user.
#: needs test:suite
#: quick --timeout 900 --link ib --env MLX5_TEST_TRANSPORT=ioctl
#: quick --timeout 900 --link eth --env MLX5_TEST_TRANSPORT=write
#: quick --timeout 900 --link eth --env MLX5_TEST_TRANSPORT=ioctl --no-blueflame --user
#: full --timeout 900 --kernel {6.1,6.12,latest} --link {ib,eth} --env MLX5_TEST_TRANSPORT={ioctl,write}
#: full --timeout 900 --kernel {6.1,6.12,latest} --link ib --env MLX5_TEST_TRANSPORT=write --no-blueflame --user
#: full --timeout 900 --link {ib,eth} --cards 1

prints 'result: ok\. [1-9]' suite "$@"
