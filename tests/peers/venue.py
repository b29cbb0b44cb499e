"""An exchange made of ordinary sockets, for the `trading` scenario. examples/order_gateway.rs has the messages.

venue.py A_ADDRESS B_ADDRESS RESUME_FILE

It sends a MoldUDP64 feed from the two addresses, and takes orders by TCP on the first. It prints
"flap" when the link should go down, and goes on once RESUME_FILE exists.
"""

import os
import random
import socket
import struct
import sys
import time

GROUPS = 200
*addresses, resume = sys.argv[1:]
chance = random.Random(1)
sequence = [0] * GROUPS
lines = [socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in addresses]
for line, address in zip(lines, addresses):
    line.bind((address, 0))
    line.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))


def packet(group, *messages):
    header = struct.pack(">10sQH", b"SESSION001", sequence[group] + 1, len(messages))
    sequence[group] += len(messages)
    return group, header + b"".join(struct.pack(">H", len(it)) + it for it in messages)


def publish(packets):
    """Four packets in ten are lost on one line or the other."""
    for group, data in packets:
        lost = chance.randrange(5)
        for index, line in enumerate(lines):
            if index != lost:
                line.sendto(data, (f"233.252.0.{group + 1}", 30001))


def trading_round(first):
    """Arms an order in each group, cancels every third, and then asks for them all."""
    arms, fires, orders = [], [], []
    for group in range(GROUPS):
        number = struct.pack(">Q", first + group)
        price = struct.pack(">I", chance.getrandbits(32))
        arms.append(packet(group, b"A" + number))
        cancel = [b"C" + number] if group % 3 == 0 else []
        fires.append(packet(group, *cancel, b"F" + number + price))
        orders += [] if cancel else [b"O" + number + price]
    return arms + fires, orders


def expect(orders):
    received = [stream.read(13) for _ in orders]
    if sorted(received) != sorted(orders):
        sys.exit(f"missing: {set(orders) - set(received)}; unasked: {set(received) - set(orders)}")


listener = socket.create_server((addresses[0], 9000))
print("listening", flush=True)
gateway, _ = listener.accept()
gateway.settimeout(200)
stream = gateway.makefile("rb")
gateway.sendall(b"welcome")

# The host's own TCP reaches the same port while the session stands.
with listener.accept()[0] as other:
    other.sendall(b"hello\n")

packets, orders = trading_round(1000)
publish(packets)
expect(orders)

# The link goes down in this round, so it is sent again, as a retransmission server would.
packets, orders = trading_round(2000)
publish(packets[: GROUPS + 50])
print("flap", flush=True)
publish(packets[GROUPS + 50 : GROUPS + 150])
while not os.path.exists(resume):
    time.sleep(0.1)
publish(packets)
expect(orders + [b"P" + bytes(12)])

publish([packet(0, b"Z" + bytes(8))])
if extra := stream.read():
    sys.exit(f"after the last order came {extra!r}")
print("every order came once, and no cancelled one")
