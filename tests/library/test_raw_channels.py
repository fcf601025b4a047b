import pytest

from harness import free_port
from harness.processes import PATIENCE_S
from ibsync import ClosedError, InputError, RawChannel


def test_unicast_and_multicast():
    group = free_port()
    with RawChannel("lo", group=group) as one, RawChannel("lo", group=group) as other:
        for data in (b"", b"\xff" * 30, bytes(one.max_bytes)):
            one.multicast(data)
            assert other.receive(PATIENCE_S) == data
            other.send(bytearray(one.address), b"heard")
            assert one.receive(PATIENCE_S) == b"heard"
        assert one.receive(0.05) is None  # It does not hear its own multicasts.


def test_mistakes():
    with pytest.raises(InputError, match="no-such"):
        RawChannel("no-such")
    with pytest.raises(InputError, match="group is 5"):
        RawChannel("lo", group=5)
    with RawChannel("lo") as channel:
        with pytest.raises(InputError, match="Split it"):
            channel.send(channel.address, bytes(channel.max_bytes + 1))
        for address in (b"127.0.0.1", channel.address.replace(b"127.0.0.1", b"\xff")):
            with pytest.raises(InputError, match="not the address"):
                channel.send(address, b"")
        with pytest.raises(InputError, match="not a str"):
            channel.send(channel.address, "text")
        for timeout_s in (None, float("nan")):
            with pytest.raises(InputError, match="timeout_s is"):
                channel.receive(timeout_s)
        with pytest.raises(InputError, match="in no group"):
            channel.multicast(b"")
    with pytest.raises(ClosedError):
        channel.receive(0)
