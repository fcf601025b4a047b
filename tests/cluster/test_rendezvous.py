import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import free_port
from ibsync import ClusterError, IBSync, InputError
from ibsync.cluster.tcp.key import load_key


@pytest.mark.parametrize("server", ["localhost", "127.0.0.1", "::1"])
def test_the_server_by_name_ipv4_or_ipv6(make_pair, server):
    if ":" in server and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    make_pair(server=server).finish_whole()


def join(port, floats=10, **keywords):
    with IBSync(np.zeros(floats, np.float32), port=port, **keywords):
        pass


def test_at_the_deadline_all_that_came_are_told_who_did():
    port = free_port()
    with ThreadPoolExecutor() as pool:
        client = pool.submit(join, port, server="127.0.0.1", join_timeout=60)
        server = pool.submit(join, port, clients=2, join_timeout=3)
    for each in (server, client):
        with pytest.raises(ClusterError, match=r"Only 1 of 2 clients .*\(127.0.0.1\)"):
            each.result()


def test_a_client_without_a_server_gives_up():
    with pytest.raises(ClusterError, match="Connection refused"):
        join(free_port(), server="127.0.0.1", join_timeout=0.5)


@pytest.mark.parametrize("keywords", [{"floats": 11}, {"merge": "mean"}, {"peer_timeout": 3}])
def test_a_joiner_that_differs_is_turned_away_and_the_job_goes_on(make_pair, keywords):
    pair = make_pair()
    with pytest.raises(InputError, match="different net or settings"):
        join(pair.port, server="127.0.0.1", **{"floats": 5000, "merge": "sum", **keywords})
    pair.finish_whole()


def test_ranks_that_start_at_once_make_one_private_key(tmp_path, monkeypatch):
    monkeypatch.delenv("IBSYNC_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda _: load_key().secret, range(64)))) == 1
    (file,) = (tmp_path / "ibsync").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = load_key().secret
    file.write_bytes(b"\xef\xbb\xbf" + secret + b"\r\n")
    assert load_key().secret == secret
    os.truncate(file, 0)
    with pytest.raises(InputError, match="is empty"):
        load_key()
