"""Collectives and their benchmarks on the virtual hosts. Each scenario checks its own results."""

import contextlib
import io
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from collectives import battery

from harness import efa
from ibsync import ClusterError
from ibsync.cli.main import main
from ibsync.collectives.group import Group, communicator_of, connect_group
from ibsync.collectives.transport.connector import Connector
from ibsync.config.settings import GroupSettings

DATAGRAMS = "verbs (datagrams, made reliable)"
NODE, NODES = int(os.environ.get("NODE", 0)), int(os.environ.get("NODES", 1))


def join(port, **options):
    place = {"server": "node0"} if NODE else {"clients": NODES - 1}
    return Group(**place, port=port, **options)


def compare_with_numpy(group, counts):
    for count in counts:
        battery.check_reductions(group, count, "float32", "sum")
        battery.check_copies(group, count, "float32")
    noise = np.random.default_rng(group.rank).standard_normal(1009, np.float32)
    assert len(np.unique(group.all_gather(group.all_reduce(noise)), axis=0)) == 1


def by_rc(port):
    with join(port) as group:
        assert group.transport == "verbs (RC)"
        compare_with_numpy(group, (0, 1, 1009, 65537))
        for dtype, op in (("float16", "mean"), ("float64", "min"), ("int8", "max")):
            battery.check_reductions(group, 131, dtype, op)
        battery.check_reductions(group, 1_000_003, "float32", "mean")  # The rings wrap round.


def one_to_eight_ranks(port):
    """Ranks are threads, dealt out to the hosts. Those of one host use verbs too."""
    settings = GroupSettings.read({"transport": "verbs", "shm": "off"})

    def work(connector, rank, addresses):
        with connect_group(connector, rank, addresses) as group:
            assert group.size == 1 or group.transport == "verbs (RC)"
            compare_with_numpy(group, (0, 1, 1009))

    with join(port, transport="tcp") as hosts, ThreadPoolExecutor(8) as threads:
        communicator_of(hosts).set_spinning(False)
        for size in range(1, 9):
            connectors = {
                r: Connector(f"10.77.0.{NODE + 1}", settings) for r in range(NODE, size, NODES)
            }
            table = np.zeros(size, "S1000")
            table[list(connectors)] = [connector.address for connector in connectors.values()]
            hosts.all_reduce(table.view(np.uint8), "or")
            list(
                threads.map(
                    work, connectors.values(), connectors, [table.tolist()] * len(connectors)
                )
            )


def collectives_within_efas_limits(port):
    with efa.limits():
        with join(port) as group:
            assert group.transport == DATAGRAMS
            compare_with_numpy(group, (0, 1, 1009))
            battery.check_reductions(group, 200_003, "float32", "mean")
        assert [table["connection"] for table in bandwidth(port + 100)] == ["UD", "UD"]


def with_a_pyverbs_rank(port):
    with join(port, transport="pyverbs" if NODE == 1 else "auto") as group:
        assert group.transport == DATAGRAMS
        compare_with_numpy(group, (1009,))


def until_a_rank_dies(port):
    group = join(port)
    group.barrier()
    if NODE == 2:
        os._exit(0)
    try:
        group.all_reduce(np.ones(100_000))
    except ClusterError as error:
        assert "on 10.77.0.3" in str(error), error
    else:
        raise AssertionError("the call returned")


def bench(port, name, *options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        address = ["node0" if NODE else str(NODES - 1), str(port)]
        assert main(["bench", name, *address, "--json", *options]) == 0
    return json.loads(output.getvalue())


def bandwidth(port):
    tables = bench(port, "bw", "-s", "20000", "-n", "5")["tables"]
    for table in tables:
        (row,) = table["rows"]
        assert row["peak_bytes_per_s"] >= row["average_bytes_per_s"] > 0
    return tables


def benchmarks(port):
    assert [table["connection"] for table in bandwidth(port)] == ["RC", "UD"] * 2
    found = bench(port + 100, "allreduce", "-b", "8", "-e", "64K", "-f", "64", "-n", "2", "-w", "0")
    assert (found["transport"], found["out_of_bounds"]) == ("verbs (RC)", 0)


def collectives_over_soft_roce(port):
    parts = [by_rc, one_to_eight_ranks, with_a_pyverbs_rank, benchmarks, until_a_rank_dies]
    for number, part in enumerate(parts):
        print(time.strftime("%X"), part.__name__, flush=True)
        part(port + 200 * number)


COLLECTIVES = [collectives_over_soft_roce, collectives_within_efas_limits]
