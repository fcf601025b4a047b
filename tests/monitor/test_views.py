"""Which rank is marked, and how the live view, TensorBoard and Prometheus show a job."""

import http.client
import io
import os
import socket
import struct
from pathlib import Path

import google_crc32c
import pytest
from monitor import made_up
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from tensorboardX.proto.event_pb2 import Event as Record

from harness import free_port
from ibsync import InputError
from ibsync.monitor.events import describe_rank, make_event
from ibsync.monitor.live import render
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.monitor.sinks import Sinks, SinkSettings
from ibsync.monitor.state import JobState

WAITING = {"waiting": 0.6, "images_per_s": 400.0}


def job(*ranks, name="Tiny"):
    """After three intervals in each of which every rank has reported these fields."""
    state = JobState(name, 1000)
    for interval in range(3):
        for number, fields in enumerate(ranks):
            state.update(made_up.rank(number, **fields), 2.0 * interval)
        state.update(made_up.progress(100 * interval), 2.0 * interval)
    return state


def screen(state, width=110, height=40):
    return render(state, Console(file=io.StringIO(), width=width, height=height))


@pytest.mark.parametrize(
    ("ranks", "marks"),
    [
        ([{}, {"images_per_s": 850.0}], {}),
        ([{}, {"images_per_s": 330.0}], {1: "slow"}),
        ([{"solvers": 4, "images_per_s": 4000.0}, {}], {}),
        ([WAITING, {"images_per_s": 400.0}, WAITING], {1: "slow"}),  # As in sync mode.
        ([{}, {}, {"packet_loss": 0.05}], {2: "lossy link"}),
        ([WAITING, WAITING], {0: "slow link", 1: "slow link"}),
        ([WAITING | {"slowest_peer": peer} for peer in (1, 2, 1)], {1: "slow link"}),
    ],
)
def test_marks(ranks, marks):
    assert job(*ranks).marks == marks


@pytest.mark.parametrize("bad", [{"images_per_s": 0.0}, {"packet_loss": 0.5}])
@pytest.mark.parametrize("moment", range(4))
def test_one_bad_moment_marks_nobody(bad, moment):
    state = JobState("Tiny", 1000)
    for interval in range(4):
        rank = made_up.rank(1, **(bad if interval == moment else {}))
        for event in (made_up.rank(0), rank, made_up.progress(interval)):
            state.update(event, 2.0 * interval)
        assert not state.marks


def test_a_rank_that_stops_reporting_is_silent_until_it_has_gone():
    state = job({}, {})
    state.update(made_up.rank(0), 20)
    state.update(made_up.progress(400), 20)
    assert state.marks == {1: "silent"}
    state.update(make_event("leave", rank=1, host="", reason=""), 21)
    assert (state.marks, list(state.ranks)) == ({}, [0])


@pytest.mark.parametrize(
    ("round_trip_s", "named"), [({1: 1, 2: 9}, 2), ({1: 1, 2: 2, 3: 1}, None), ({1: 9}, None)]
)
def test_a_rank_names_a_peer_only_if_it_stands_out(round_trip_s, named):
    samples = [Sample(time_s, [], SolverTotals(1), {}, round_trip_s) for time_s in (0, 2)]
    assert describe_rank(0, "", 64, *samples)["slowest_peer"] == named


def test_the_log_names_a_slow_rank_once(caplog):
    sinks = Sinks(SinkSettings())
    for iteration in range(5):
        for event in (
            made_up.rank(0),
            made_up.rank(1, images_per_s=9),
            made_up.progress(iteration),
        ):
            sinks.emit(event, leading=True)
    assert caplog.messages == ["Rank 1 on 10.0.0.1 is slow, at 9 images/s, or is running a test"]


def test_the_live_view():
    state = job({}, {"images_per_s": 330.0, "packet_loss": 0.004})
    state.update(made_up.train(200, 0.5), 4)
    state.update(made_up.tested(200, accuracy=0.875), 4)
    _, progress, results, _, *ranks = (" ".join(line.split()) for line in screen(state))
    assert progress.endswith("20% 200 of 1,000 0:00:16 left")
    rate = "merge rate 50%, worth 1.0 of 2 solvers"
    assert results == f"1,330 images/s loss 0.5 test: accuracy 0.875 {rate}"
    assert ranks == [
        "0 10.0.0.0 1,000 1.5 0% 25.0 12.0 0.0%",
        "1 10.0.0.1 330 1.5 0% 25.0 12.0 0.4% < slow",
    ]


def test_a_large_job_fits_a_small_terminal_and_its_slow_rank_shows():
    lines = screen(job(*[{}] * 99, {"images_per_s": 10.0}), 80, 24)
    assert len(lines) <= 12 and max(map(len, lines)) <= 80
    assert lines[-2].split()[0] == "99" and "< slow" in lines[-2] and "93 more" in lines[-1]


def test_names_are_neither_markup_nor_commands_to_the_terminal():
    assert r"[/red]\x1b[2J\nx" in screen(job({}, name="[/red]\x1b[2J\nx"))[1]


def feed(sinks, leading=True):
    tested = made_up.tested(100, accuracy=0.875)
    tested["outputs"] += made_up.outputs(**{'per "class"': 0.25}) * 2
    events = [made_up.start(), made_up.train(0, 2.5), made_up.rank(3), made_up.progress(100)]
    for event in (*events, tested):
        sinks.emit(event, leading)


def test_tensorboard_gets_whole_records_from_the_leader_only(tmp_path):
    for leading in (False, True):
        feed(Sinks(SinkSettings(tensorboard=tmp_path / "board")), leading)
    (path,) = (tmp_path / "board").glob("events.out.tfevents.*")
    file = io.BytesIO(path.read_bytes())

    def read(size):
        part, (masked,) = file.read(size), struct.unpack("<I", file.read(4))
        crc = google_crc32c.value(part)
        assert masked == ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
        return part

    records = []
    while file.tell() < path.stat().st_size:
        records.append(Record.FromString(read(int.from_bytes(read(8), "little"))))
    assert records[0].file_version == "brain.Event:2"
    values = {v.tag: (r.step, v.simple_value) for r in records for v in r.summary.value}
    assert values["train/loss"] == (0, 2.5) and values["test/accuracy"] == (100, 0.875)
    assert values["images_per_s/rank_3"] == (0, 1000) and 'test/per "class"[1]' in values


def test_tensorboard_refuses_a_bad_folder_at_the_start_but_not_later(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--tensorboard .*file cannot be written"):
        Sinks(SinkSettings(tensorboard=tmp_path / "file"))
    sinks = Sinks(SinkSettings(tensorboard=tmp_path / "board"))
    (tmp_path / "board").rmdir()
    feed(sinks)
    assert len(caplog.messages) == 1 and "Training goes on" in caplog.text


def test_metrics_are_refused_a_pipe_but_not_the_null_device(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=r"pipe is a pipe or a terminal.*tail -f"):
        Sinks(SinkSettings(metrics=tmp_path / "pipe"))
    feed(Sinks(SinkSettings(metrics=Path(os.devnull))))


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_prometheus_has_the_job_on_the_leader_only():
    port = free_port()
    sinks = Sinks(SinkSettings(prometheus=("127.0.0.1", port), max_iter=1000))
    feed(sinks, leading=False)
    assert scrape(port) == {("ibsync_leader",): 0}
    feed(sinks)
    found = scrape(port)
    sinks.close()
    assert found["ibsync_leader",] == 1 and found["ibsync_iteration",] == 100
    assert found["ibsync_rank_images_per_second", "10.0.0.3", "3"] == 1000
    assert found["ibsync_test_output", 'per "class"[0]', "0"] == 0.25


def test_a_taken_port_is_an_error_but_a_second_rank_waits_until_it_leads():
    with socket.create_server(("127.0.0.1", free_port())) as holder:
        address = holder.getsockname()
        with pytest.raises(InputError, match=f"cannot listen on port {address[1]} of 127.0.0.1"):
            Sinks(SinkSettings(prometheus=address))
        sinks = Sinks(SinkSettings(prometheus=address, first_here=False))
        feed(sinks)
    feed(sinks)
    assert scrape(address[1])["ibsync_leader",] == 1
    sinks.close()
