"""ibsync's idea on raw channels: an owner multicasts its total, and the others unicast to it.

    python examples/channels.py                    an owner and two adders, as threads on loopback
    python examples/channels.py eth0 owner         on one machine; over RDMA if eth0 has it
    python examples/channels.py eth0 1             on a second
    python examples/channels.py eth0 2             on a third

Any datagram may be lost or come twice. So an adder numbers each delta, and sends it again until a
position of the owner's acknowledges it.
"""

import argparse
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from ibsync import IBSyncError, RawChannel

ADDERS, DELTAS, PATIENCE_S = 2, 100, 60
DELTA = struct.Struct("<BId")  # The adder, the delta's number, and its value.
POSITION = struct.Struct(f"<d{ADDERS}I")  # The total, and each adder's count. An address follows.


def own(channel: RawChannel) -> None:
    total, counts = 0.0, [0] * ADDERS
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        channel.multicast(POSITION.pack(total, *counts) + channel.address)
        if datagram := channel.receive(0.05):
            adder, number, value = DELTA.unpack(datagram)
            if number == counts[adder]:
                total, counts[adder] = total + value, number + 1
            # At the end it stays a moment, in case its last position was lost.
            deadline = time.monotonic() + (1 if min(counts) == DELTAS else PATIENCE_S)
    print(f"The total is {total:g}, by {channel.description}")


def add(channel: RawChannel, adder: int) -> None:
    sent, sent_at = -1, 0.0
    while datagram := channel.receive(PATIENCE_S):
        count = POSITION.unpack_from(datagram)[1 + adder]
        if count == DELTAS:
            return
        if count > sent or time.monotonic() > sent_at + 0.05:
            channel.send(datagram[POSITION.size :], DELTA.pack(adder, count, adder + 1))
            sent, sent_at = count, time.monotonic()
    raise SystemExit("The owner is not heard. Is it running, and does multicast reach here?")


def main() -> None:
    roles = ["owner", *map(str, range(1, ADDERS + 1))]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("interface", nargs="?", default="lo")
    parser.add_argument("role", nargs="?", choices=roles)
    parser.add_argument("--group", type=int, default=7100)
    args = parser.parse_args()

    def play(role: str) -> None:
        with RawChannel(args.interface, group=args.group) as channel:
            own(channel) if role == "owner" else add(channel, int(role) - 1)

    try:
        with ThreadPoolExecutor(len(roles)) as threads:
            list(threads.map(play, [args.role] if args.role else roles))
    except IBSyncError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
