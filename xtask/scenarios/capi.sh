# The C API's client, on the kernel's rdma_cm, against rdma-core's server.
#: needs capi:client
#: quick --link eth
#: full --link ib

prints '^received 16 bytes' pair rdma_server -- client "$ipv4:7471"
