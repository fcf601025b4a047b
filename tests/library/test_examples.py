"""The examples run as they are, and four ranks learn as much from the same samples as one."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from harness import Process, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def result_of(example, ranks):
    launcher = [sys.executable, Path(__file__).with_name("forked.py"), ranks, free_port()]
    run = Process([*launcher, EXAMPLES / example], env={"OMP_NUM_THREADS": 1})
    run.popen.wait()
    [result] = re.findall(r"Test \w+: (\S+)", run.finish())
    return float(result)


@pytest.mark.timeout(900)
def test_the_convnet():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        give_up = pytest.fail if os.environ.get("IBSYNC_TEST_ALL") else pytest.skip
        give_up("needs Debian's dataset-fashion-mnist")
    alone, together = (result_of("convnet.py", ranks) for ranks in (1, 4))
    assert alone > 88 and together > alone - 1


@pytest.mark.timeout(900)
def test_the_transformer():
    alone, together = (result_of("transformer.py", ranks) for ranks in (1, 4))
    assert alone < 1.6 and together < 1.03 * alone


@pytest.mark.launchers
def test_the_regression():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]
    output = Process([*mpirun, sys.executable, EXAMPLES / "regression.py"]).finish()
    ends = re.findall(r"after (\d+) steps in all, the largest error is (\d\.\d{6})", output)
    assert len(ends) == 3 and len(set(ends)) == 1
    # Each rank may end each of the five epochs with a part of a batch.
    assert 5000 <= int(ends[0][0]) < 5000 + 3 * 5 and float(ends[0][1]) < 0.05


def test_the_raw_channels():
    command = [sys.executable, EXAMPLES / "channels.py", "--group", free_port()]
    assert "The total is 300, by UDP on lo" in Process(command).finish()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("transformer.py --text absent.txt", "absent.txt: No such file"),
        ("transformer.py --text /dev/null", "bytes of text"),
        ("convnet.py --epochs 0", "at least one epoch"),
        ("channels.py no-such", "no interface 'no-such'"),
    ],
)
def test_bad_arguments(monkeypatch, capsys, command, message):
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert message in capsys.readouterr().err
