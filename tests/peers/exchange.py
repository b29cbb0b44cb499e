"""An exchange made of ordinary UDP sockets, for the `ethernet` scenario.

exchange.py feed INTERFACE GROUP PORT    sends ticks 1, 2, 3 and 6, and checks the order for each
exchange.py send INTERFACE GROUP PORT    sends one datagram
exchange.py large INTERFACE GROUP PORT   sends one datagram in three fragments
exchange.py listen INTERFACE GROUP PORT  joins, then prints what arrives until it is killed
"""

import socket
import struct
import sys

role, interface, group, port = sys.argv[1:]
index = socket.if_nametoindex(interface)
family = socket.AF_INET6 if ":" in group else socket.AF_INET
udp = socket.socket(family, socket.SOCK_DGRAM)
if family == socket.AF_INET:
    membership = struct.pack("4s4xi", socket.inet_pton(family, group), index)
    join = (socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP)
    udp.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, membership)
else:
    membership = struct.pack("16si", socket.inet_pton(family, group), index)
    join = (socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP)
    udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)

if role == "feed":
    udp.settimeout(60)
    for sequence in (1, 2, 3, 6):
        number = struct.pack(">Q", sequence)
        udp.sendto(number + b"ACME 101.25", (group, int(port)))
        order, sender = udp.recvfrom(100)
        if order != b"BUY " + number:
            sys.exit(f"tick {sequence} got {order!r}")
        print(f"order {sequence} from {sender[0]}")
elif role == "send":
    udp.sendto(b"\xff" * 8, (group, int(port)))
elif role == "large":
    udp.sendto(b"\xee" * 4000, (group, int(port)))
else:
    udp.bind((group, int(port)))
    udp.setsockopt(*join, membership)
    print("joined", flush=True)
    while True:
        print("got", udp.recv(100).hex(), flush=True)
