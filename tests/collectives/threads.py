"""Ranks as threads of the test's own process, joined by real sockets and shared memory."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from ibsync.collectives.group import connect_group
from ibsync.collectives.transport import connector
from ibsync.config.settings import GroupSettings


def make_connectors(machines, **options):
    """`machines` names each rank's machine; ranks on different ones talk by TCP."""
    settings = GroupSettings.read({"transport": "tcp", "peer_timeout": 60, **options})
    with mock.patch.object(connector, "this_machine", side_effect=list(map(str, machines))):
        return [connector.Connector("127.0.0.1", settings) for _ in machines]


def start_ranks(machines, work, **options):
    """Return the finished future of `work(group)` for each rank. A number is of local ranks."""
    connectors = make_connectors(
        [0] * machines if isinstance(machines, int) else machines, **options
    )
    addresses = [each.address for each in connectors]

    def run(rank):
        with connect_group(connectors[rank], rank, addresses) as group:
            return work(group)

    with ThreadPoolExecutor(len(connectors)) as threads:
        return [threads.submit(run, rank) for rank in range(len(connectors))]


def run_ranks(machines, work, **options):
    futures = start_ranks(machines, work, **options)
    # A failed assertion on one rank is the cause of the others' errors.
    for future in sorted(futures, key=lambda each: "has failed" in str(each.exception())):
        future.result()
    return [future.result() for future in futures]
