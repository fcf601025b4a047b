"""The fields of a datagram, for tests that watch or change one on its way."""

import struct

KIND_AT, VERSION_AT, ACKS_AT = 9, 28, 36
DELTA, POSITION, OFFER, FEEDBACK, DELTAS, DIFFERENCES = 1, 2, 3, 5, 7, 8


def kind(datagram):
    return datagram[KIND_AT] & 15


def with_version(datagram, change):
    (version,) = struct.unpack_from("<Q", datagram, VERSION_AT)
    return datagram[:VERSION_AT] + struct.pack("<Q", change(version)) + datagram[ACKS_AT:]
