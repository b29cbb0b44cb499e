# dma-bufs on the real kernel, from udmabuf: no GPU takes part. Debian's 6.1 has no udmabuf.
#: needs c:dma_buf_probe test:suite
#: quick --link {ib,eth}

# libibverbs judges the card.
prints 'came back' dma_buf_probe mlx5_0 "${gid[@]:1}"

# The driver's tests skip themselves where there is no udmabuf, and here must not.
[[ -c /dev/udmabuf ]] || fail 'this kernel has no udmabuf'
prints ' 6 passed' suite verbs::dma_buf::
