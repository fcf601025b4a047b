"""Bad input gets one message and a status, and leaves no process behind."""

import re
import socket
import subprocess
import sys

import pytest

from harness import free_port, jobs
from ibsync.cli.train import main


def message(output):
    """The one line that is not the log's."""
    [line] = [line for line in output.splitlines() if not re.match(r"[IWE]\d{4} ", line)]
    assert line.startswith("ib-train: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Give <nclients | server host>"),
        ("1 7000", "Give <nclients | server host>"),
        ("node0 7000", "Give <nclients | server host>"),
        ("1 7000 {solver} 1 extra", "Give <nclients | server host>"),
        ("1 http {solver}", "The port is 'http'"),
        ("1 70000 {solver}", "from 1 to 65535"),
        ("-1 7000 {solver}", "0 or more"),
        ("99999 7000 {solver}", "must be 0 to 4095"),
        ("node0:7000 7000 {solver}", "not a host name"),
        ("node0,node1 7000", "Give <nclients | server host>"),
        ("node0,,node1 7000 {solver}", "has the entry ''"),
        ("node0,node0 7000 {solver}", "lists node0 twice"),
        ("node0,node1 7000 {solver} --min-ranks 3", "the job starts with 2"),
        ("{solver} --rejoin-timeout -1", "number of seconds"),
        ("{solver} 0", "Write 0:0 for GPU 0"),
        ("{solver} 0,1", "with colons between"),
        ("{solver} 1:", "with colons between"),
        ("{solver} 9999", "more than 256 solvers"),
        ("{solver} 1 --gpu 0", "Keep one"),
        ("{solver} --gpu first", "all, or numbers such as 0,1"),
        ("{solver} --local 0", "not a number from 1 to 256"),
        ("1 7000 {solver} --local 2", "Leave the address out"),
        ("{solver} --merge median", "adaptive, mean or sum"),
        ("{solver} --peer-timeout nan", "number of seconds"),
        ("{solver} --weigths w", "unrecognized arguments: --weigths"),
        ("{solver} --weights w --snapshot s", "not both"),
        ("{solver} --min-ranks 2", "the job starts with 1"),
        ("{solver} --set base_lr", "FIELD=VALUE"),
        ("missing.prototxt", "missing.prototxt"),
        ("{folder}/net.prototxt", "net.prototxt"),
        ("{folder}/records/data.mdb", "data.mdb"),
    ],
)
def test_bad_arguments(arguments, words, solver, capsys, monkeypatch):
    monkeypatch.setattr("ibsync.cli.train.log_as_caffe", lambda *_: None)
    try:
        status = main(arguments.format(solver=solver, folder=solver.parent).split())
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and words in message(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("99:0", 2, "GPU 99 is not there"),
        ("--local 3 --weights missing.caffemodel", 2, "missing.caffemodel"),
        ("3 --snapshot net.prototxt", 2, "net.prototxt"),
        ("--set snapshot_prefix=net.prototxt/x", 2, "cannot be written in net.prototxt"),
        ("--metrics net.prototxt", 2, "is not a metrics file"),
        ("--interface nothing0", 2, "There is no interface 'nothing0'"),
    ],
)
def test_faults_that_show_once_solvers_start(train, solver, arguments, status, words):
    assert words in message(train(solver, *arguments.split()).finish(status))
    assert not list(solver.parent.glob("out/*"))


def test_a_rate_that_diverges_leaves_nothing_that_latest_takes(train, solver):
    assert "diverged" in message(train(solver, "--local", 2, base_lr=1e38).finish(1))
    assert all("_diverged_rank" in path.name for path in solver.parent.glob("out/*"))


def test_a_fault_that_every_rank_finds_is_told_once(train, tmp_path):
    solver = jobs.write_job(tmp_path, outputs=2)
    assert "label" in message(train(solver, 2, "--local", 2).finish(2))


def test_a_taken_port(train, solver):
    with socket.create_server(("", free_port())) as squatter:
        port = squatter.getsockname()[1]
        assert f"Cannot listen on port {port}" in message(train(1, port, solver).finish(1))


def test_a_wrong_key_is_refused_and_a_missing_client_is_given_up(train, solver):
    port = free_port()
    client = train("127.0.0.1", port, solver, env={"IBSYNC_KEY": "another"})
    client.wait_for("Trying again")
    server = train(1, port, solver, "--join-timeout", 3)
    assert "different key" in message(client.finish(1))
    assert "Only 0 of 1 clients joined within 3 s" in message(server.finish(1))


def test_ranks_with_different_nets_do_not_start(train, solver, tmp_path):
    other, port = jobs.write_job(tmp_path / "other", width=65), free_port()
    for run in [train(1, port, solver), train("127.0.0.1", port, other)]:
        assert re.search('different net.*"hidden".*num_output: 65', message(run.finish(2)))


@pytest.mark.parametrize("command", ["train", "main"])
def test_help_loads_nothing_slow(command):
    script = (
        f"import sys, ibsync.cli.{command} as cli\n"
        "try: cli.main(['--help'])\n"
        "finally: assert not {'torch', 'numpy', 'h5py', 'cv2'} & sys.modules.keys()"
    )
    assert b"usage:" in subprocess.check_output([sys.executable, "-c", script])
