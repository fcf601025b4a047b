"""`ibsync bench`: its tables, its check of results and its ways to start. No speed is asserted."""

import json
import re
import signal
import statistics
import sys

import pytest
from collectives.threads import run_ranks

from harness import Hosts, Process, free_port
from ibsync import Schedule
from ibsync.bench import bandwidth, collective
from ibsync.cli.main import main

BENCH = [sys.executable, "-c", "from ibsync.cli.main import main; exit(main())", "bench"]
QUICK = ["-n", 2, "-w", 1]


def bench(*words):
    return Process([*BENCH, *words])


def rows_of(output):
    return [line.split() for line in output.splitlines() if re.match(r" +\d+ +\d+ ", line)]


def json_of(output):
    return json.loads(output[output.index("{") :])


def test_the_table_of_nccl_tests():
    output = bench("allreduce", "--local", 3, "-b", 8, "-e", "2M", "-f", 8, *QUICK).finish()
    rows = rows_of(output)
    assert all(line[0] == "#" for line in output.splitlines() if line.split() not in rows)
    sizes = [8**power for power in range(1, 8)]
    assert [row[:5] for row in rows] == [[f"{n}", f"{n // 4}", "float", "sum", "-1"] for n in sizes]
    sides = [(int(row[0]), *map(float, row[at : at + 4])) for row in rows for at in (5, 9)]
    for size, time_us, algbw, busbw, wrong in sides:
        assert algbw == pytest.approx(size / time_us / 1e3, rel=0.01, abs=0.006)
        assert busbw == pytest.approx(algbw * 4 / 3, abs=0.02)
        assert wrong == 0
    assert "# Out of bounds values : 0 OK" in output
    mean = float(re.search(r"# Avg bus bandwidth : (\S+)", output)[1])
    assert mean == pytest.approx(statistics.mean(side[3] for side in sides), abs=0.006)


def test_a_server_and_a_client_with_two_ranks_each_run_a_schedule(tmp_path):
    (path := tmp_path / "tree.xml").write_text(Schedule.builtin("tree", 4).to_xml())
    options = [free_port(), "-g", 2, "-b", "1K", "-e", "3K", "-i", "1K", "--schedule", path, *QUICK]
    for each in [bench("allreduce", first, *options, "--json") for first in (1, "127.0.0.1")]:
        found = json_of(each.finish())
        assert (found["ranks"], found["out_of_bounds"], found["schedule"]) == (4, 0, str(path))
        assert [row["size"] for row in found["rows"]] == [1024, 2048, 3072]


@pytest.mark.launchers
def test_under_mpirun_only_rank_0_prints():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    output = Process([*mpirun, *BENCH, "allreduce", "-g", 2, "-e", "1K", *QUICK]).finish()
    assert "all_reduce on 4 ranks" in output
    assert len(rows_of(output)) == 1


def sweep(kind="all_reduce", types=("float",), operations=("sum",), root=-1):
    return collective.Sweep(kind, (0, 40_000), types, operations, root, 1, 0, 1, 1)


def measure(group, sweep):
    return list(collective.measure(group, sweep, collective.Memory("host memory"), None))


@pytest.mark.parametrize(
    "sweep",
    [
        sweep(types=("int8", "half", "bfloat16"), operations=("sum", "prod", "min", "max", "avg")),
        sweep("reduce_scatter", ("uint64", "double"), ("sum", "avg")),
        sweep("all_gather", operations=("none",)),
        sweep("broadcast", operations=("none",), root=2),
    ],
    ids=lambda sweep: sweep.kind,
)
def test_right_results_count_as_right(sweep):
    assert not any(row.wrong for row in run_ranks(7, lambda group: measure(group, sweep))[0])


def test_wrong_results_are_counted(capsys):
    def work(group):
        def faulty(data, op="sum", right=group.all_reduce, **keywords):
            result = right(data, op, **keywords)
            if group.rank and result.size > 1:
                result[-3:] += 1
            return result

        group.all_reduce = faulty
        return measure(group, sweep())

    header = collective.TableHeader(sweep(), 3, "", "", None)
    collective.print_table(header, run_ranks(3, work)[0])
    assert "# Out of bounds values : 12 FAILED" in capsys.readouterr().out


def test_the_sweep_of_ib_write_bw():
    output = bench("bw", "--local", 2, "-n", 5, "--report_gbits", "--transport", "udp").finish()
    assert (
        "#bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]    MsgRate[Mpps]" in output
    )
    rows = [list(map(float, row)) for row in rows_of(output)]
    assert [row[:2] for row in rows] == [[2**power, 5] for power in range(1, 24)]
    for size, _, peak, average, million_a_second in rows:
        assert peak >= average == pytest.approx(size * million_a_second * 8e-3, abs=0.05)


def test_the_peak_is_of_the_best_run_of_messages():
    second = 10**9
    posted, completed = [0, second, 2 * second], [4 * second, 4 * second, 4 * second]
    assert bandwidth._rates(100, posted, completed, 1.0) == [75, 75, 0.75, 0]
    assert bandwidth._rates(100, [0, second], [second, 4 * second], 0.5) == [50, 25, 0.25, 0.5]


@pytest.mark.hosts
def test_bandwidth_tells_of_loss_and_of_a_blocked_link():
    def start(hosts, *options):
        words = [7000, "-s", "64K", "-n", 300, "--json", *options]
        firsts = enumerate([1, hosts.address(0)])
        return [hosts.start(host, [*BENCH, "bw", first, *words]) for host, first in firsts]

    with Hosts(2) as hosts:
        hosts.drop(1, "meta l4proto udp numgen inc mod 5 == 0")
        server, client = (json_of(each.finish()) for each in start(hosts))
        assert server == client
        assert 0.05 < server["tables"][0]["rows"][0]["lost"] < 0.5
        hosts.drop(1, "meta l4proto udp")
        for each in start(hosts, "--peer-timeout", 3):
            assert "cannot send to rank 1 on 10.78.0.2: its datagrams get no" in each.finish(1)


def test_ctrl_c_ends_all_ranks():
    run = bench("allreduce", "--local", 2, "-e", "1K", "-n", 10**9)
    run.wait_for("#wrong")
    run.signal(signal.SIGINT, whole_family=True)
    run.finish(130)


REFUSALS = {
    "allreduce -b 2M -e 1M": "larger than the last",
    "allreduce -b lots": "not a size such as",
    "allreduce -b 1 -e 1G -i 0": "over 100000 sizes",
    "allreduce -b 1000G": "Lower -e",
    "allreduce 7000": "Give <nclients",
    "allreduce 1 7000 --local 2": "Leave the address out",
    "allreduce 1 7000 --schedule missing.xml": "missing.xml cannot be read",
    "allreduce --schedule ring:4": "on 4 ranks, and this is all_reduce on 1",
    "allgather --schedule ring:4": "for all_reduce, not for all_gather",
    "broadcast -r 1": "the last rank is 0",
    "bw": "or --local 2",
    "bw -s 0": "from 1 to 1G",
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals(words, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["bench", *words.split()]))
    assert REFUSALS[words] in capsys.readouterr().err
