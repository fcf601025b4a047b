"""`ibsync report`, from metrics files to the page."""

import gzip
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from monitor import made_up

from ibsync import IBSync
from ibsync.cli.main import main
from ibsync.monitor.events import make_event
from ibsync.monitor.report.runs import read_runs

HOSTILE = '</td></svg></title><script>alert("$x^$")</script>{{ 1 / 0 }}'


def text_of(*events):
    """One second apart, unless an event says when it is."""
    stamped = [{**event, "time": event.get("at", index)} for index, event in enumerate(events)]
    return "".join(json.dumps(event) + "\n" for event in stamped)


@pytest.fixture
def read(tmp_path):
    def run(content):
        path = tmp_path / "run.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_runs(path, "run")

    return run


def curve(series):
    return [(point.iteration, point.time_s, point.value) for point in series.points]


SHORT = text_of(made_up.start(), made_up.train(0, 2.0), made_up.train(100, 1.0))


@pytest.mark.parametrize(
    "content",
    [
        SHORT.replace("\n", "\r\n\r\n"),
        SHORT.encode("utf-8-sig"),
        SHORT.encode("utf-16"),
        gzip.compress(SHORT.encode()),
        SHORT + text_of(make_event("of a later version")),
    ],
)
def test_files_are_read_however_they_were_saved(read, caplog, content):
    (run,) = read(content)
    assert curve(run.loss) == [(0, 1, 2.0), (100, 2, 1.0)] and not caplog.messages


@pytest.mark.parametrize(
    "line", ['{"event": "train", "ti', "[]", text_of(made_up.train(200, "x")), '{"event": "rank"}']
)
def test_a_broken_line_is_named_and_left_out(read, caplog, line):
    (run,) = read(SHORT + line)
    assert run.loss.last == 1.0 and "run.jsonl:4 is not a whole event" in caplog.text


def test_a_resumed_run_goes_on_without_the_pause_or_the_lost_work(read):
    resumed = text_of(made_up.start(50, at=9000), made_up.train(100, 0.5, at=9003))
    (run,) = read(SHORT + resumed)
    assert curve(run.loss) == [(0, 1, 2.0), (100, 5, 0.5)]
    assert [change.kind for change in run.changes] == ["resume"]


def test_a_job_that_starts_afresh_is_another_run(read):
    assert [run.label for run in read(SHORT + SHORT)] == ["run #1", "run #2"]


def test_a_long_run_is_thinned_and_keeps_its_mean(read):
    (run,) = read(text_of(*(made_up.train(n, float(n)) for n in range(5001))))
    assert 256 <= len(run.loss.points) <= 512
    assert (run.loss.mean, run.loss.last) == (pytest.approx(2500), 5000)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(" ".join(data.split()))


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    paths = [tmp_path / "a" / "<b>.jsonl", tmp_path / "b" / "<b>.jsonl"]
    for path, accuracy in zip(paths, (0.875, None), strict=True):
        events = [
            made_up.start(name=HOSTILE),
            made_up.tested(100, **{HOSTILE: accuracy}),
            made_up.rank(1, host=HOSTILE, staleness=0),
            make_event("join", rank=2, host=HOSTILE),
            make_event("leave", rank=1, host="h", reason=HOSTILE),
        ]
        path.parent.mkdir()
        path.write_text(text_of(*events))
    assert main(["report", *map(str, paths), "-o", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 2 + 2 * 5  # The test's two, and five for each run's ranks.
    assert {"a/<b>", "b/<b>", HOSTILE, f"Test {HOSTILE} by time", "0.875"} <= set(page.texts)
    assert f"0:00:04, iteration 100: rank 1 on h went: {HOSTILE}" in page.texts


@pytest.mark.parametrize(
    ("content", "output", "words"),
    [
        (None, "page.html", "cannot be read: No such file"),
        ("", "page.html", "holds no event"),
        ("I1225 09:00:00 solver.cpp] Iteration 0\n", "page.html", "ib-train --metrics"),
        (text_of(made_up.start(version=2)), "page.html", "is in format 2"),
        (SHORT, "run.jsonl", "is one of the metrics files"),
        (text_of(made_up.start()), "none/page.html", "cannot be written: No such file"),
    ],
)
def test_refusals(tmp_path, capsys, content, output, words):
    if content is not None:
        (tmp_path / "run.jsonl").write_text(content)
    assert main(["report", str(tmp_path / "run.jsonl"), "-o", str(tmp_path / output)]) == 2
    assert words in capsys.readouterr().err


def page_of(path, folder):
    assert main(["report", str(path), "-o", str(folder / "page.html")]) == 0
    return Page((folder / "page.html").read_text())


def test_the_file_that_the_library_writes(tmp_path):
    for steps in (7, 3):
        with IBSync(np.zeros(4, "f"), metrics=tmp_path / "run.jsonl") as sync:
            for _ in range(steps):
                sync.step()
    runs = read_runs(tmp_path / "run.jsonl", "run")
    assert [run.last["job_steps"] for run in runs] == [7, 3]
    assert {"run #1", "run #2", "7"} <= set(page_of(tmp_path / "run.jsonl", tmp_path).texts)


def test_the_file_that_the_library_of_release_0_1_wrote(tmp_path):
    """Two ranks took 250 steps each in async mode, and then 10 in sync mode."""
    path = Path(__file__).parent / "data/library-0.1.jsonl"
    first, second = read_runs(path, "run")
    assert (first.mode, second.mode, second.last["job_steps"]) == ("async", "sync", 10)
    assert [point.value for point in first.series["job_steps"].points] == [189, 386, 500]
    assert first.series["steps_per_s"].points[0].value == pytest.approx((386 - 189) / 2.001, 1e-3)
    assert {"500", "250", "Steps/s of all ranks", "MB/s sent"} <= set(page_of(path, tmp_path).texts)


def test_the_file_that_ib_train_of_release_0_1_wrote(tmp_path):
    """Two solvers ran 300 iterations. Its rank events have no merge rate."""
    path = Path(__file__).parent / "data/train-0.1.jsonl"
    (run,) = read_runs(path, "run")
    assert run.iteration == 300 and run.tests["accuracy"].points[-1].value == 0.7699999809265137
    assert len(run.ranks[0]["images_per_s"].points) == path.read_text().count('"event": "rank"')
    assert {"LeNet", "Images/s", "-"} <= set(page_of(path, tmp_path).texts)


def test_a_new_leader_goes_on_with_the_librarys_run(read):
    def stats(rank, job_steps, steps):
        counts = {"ranks": 2, "staleness": 0, "waited_s": 0, "cycles": 1}
        return make_event("stats", version=1, rank=rank, job_steps=job_steps, steps=steps, **counts)

    (run,) = read(text_of(stats(0, 10, 8), stats(1, 20, 5), stats(1, 50, 35)))
    assert curve(run.series["steps_per_s"]) == [(50, 2, 30)]


def test_a_terminals_escape_does_not_reach_the_page(tmp_path):
    (tmp_path / "run.jsonl").write_text(text_of(made_up.start(name="a\x1b[2J")))
    assert r"a\x1b[2J" in page_of(tmp_path / "run.jsonl", tmp_path).texts
