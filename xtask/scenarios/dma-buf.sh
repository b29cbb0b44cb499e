# dma-bufs on the real kernel, from udmabuf: no GPU takes part. Debian's 6.1 has no udmabuf.
#: needs c:dma_buf_probe
#: quick --link {ib,eth}

# libibverbs judges the card.
prints 'came back' dma_buf_probe mlx5_0 "${gid[@]:1}"
