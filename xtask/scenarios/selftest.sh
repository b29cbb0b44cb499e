# The self-test and the doctor on a real kernel. Only raw frames may be skipped, and only with cause.
#: needs bin:mlx5-direct
#: quick --link {ib,eth}
#: full --link {ib,eth} --user
#: full --kernel {6.1,latest} --link {ib,eth}

# The six checks that need raw frames.
skipped=6
if [[ $MLX5_VM_LINK == eth && $EUID == 0 ]]; then skipped=0; fi
prints "^selftest: [0-9]+ passed, 0 failed, $skipped skipped" mlx5-direct selftest --device mlx5_0 --timeout 60
prints '^ok +nodes +/dev/infiniband/rdma_cm' mlx5-direct doctor
