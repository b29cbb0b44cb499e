"""Echoes datagrams on the UDP ports that are its arguments, until it is killed."""

import select
import socket
import sys

SO_RCVBUFFORCE = 33

sockets = []
for port in sys.argv[1:]:
    listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    listener.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 22)
    listener.bind(("", int(port)))
    sockets.append(listener)
print("listening", flush=True)
while True:
    for ready in select.select(sockets, [], [])[0]:
        ready.sendto(*ready.recvfrom(2048))
