"""A name with a line end or a terminal's escape stays text, wherever it is shown."""

from pathlib import Path

import pytest

from harness import Process
from ibsync.caffe.net.module import load_caffe
from ibsync.cli.main import main
from ibsync.errors import InputError

NAME = r"a\nforged\r\x1b[2J\xe2\x80\xa8"
SHOWN = r"a\nforged\r\x1b[2J\u2028"


@pytest.fixture(autouse=True)
def renamed(project):
    project.edit('"small"', f'"{NAME}"')
    project.edit('name: "fc"', f'name: "{NAME}"')
    project.edit('top: "loss"', f'top: "{NAME}"')
    project.solver().snapshot(0)


def assert_is_text(output):
    assert SHOWN in output and output.count("forged") == output.count(SHOWN)
    assert output.replace("\n", "").replace("\t", "").isprintable()


def test_in_the_training_log():
    options = ["--set", "display=1", "--weights", "out_iter_0.caffemodel"]
    output = Process(["ib-train", "solver.prototxt", "1", *options]).finish()
    assert_is_text(output)
    assert f"Train net output #0: {SHOWN} = " in output


@pytest.mark.parametrize(
    "line",
    [
        "check solver.prototxt",
        "test --model net.prototxt --weights out_iter_0.caffemodel --iterations 1",
        "time --model net.prototxt --iterations 1",
    ],
)
def test_in_commands_and_their_errors(project, capsys, line):
    assert main(line.split()) == 0
    assert_is_text("".join(capsys.readouterr()))
    project.edit('bottom: "fc"', f'bottom: "{NAME}"')
    assert main(line.split()) == 2
    assert_is_text(capsys.readouterr().err)


def test_in_the_librarys_log_warnings_and_errors(project, logged):
    load_caffe("net.prototxt", "out_iter_0.caffemodel")
    assert_is_text("\n".join(logged.messages))
    project.edit(f'name: "{NAME}" type', f'name: "new {NAME}" type')
    with pytest.warns(UserWarning) as warned:
        load_caffe("net.prototxt", "out_iter_0.caffemodel")
    assert_is_text(str(warned[0].message))
    project.edit('bottom: "fc"', f'bottom: "{NAME}"')
    with pytest.raises(InputError) as caught:
        load_caffe("net.prototxt")
    assert_is_text(str(caught.value))


def test_in_the_name_of_a_file(capsys):
    path = Path("a\nforged\r\x1b[2J\u2028")
    assert main(["data", "mean", "train_lmdb", str(path)]) == 0
    assert_is_text(capsys.readouterr().out)
