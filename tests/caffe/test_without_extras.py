"""What needs a missing extra names it before any work is done. All else runs."""

import sys
from pathlib import Path

import cv2
import pytest

from harness import Process, free_port
from ibsync.caffe.net.module import load_caffe
from ibsync.cli.main import main
from ibsync.errors import InputError

COMMAND = 'pip install "ibsync[images]"'
SOURCES = {
    "Data": 'data_param { source: "encoded_lmdb" backend: LMDB batch_size: 3 }',
    "ImageData": 'image_data_param { source: "list" batch_size: 3 }',
    "WindowData": 'window_data_param { source: "windows" batch_size: 3 fg_fraction: 1 } '
    "transform_param { crop_size: 6 }",
}


@pytest.fixture(autouse=True)
def without_opencv(project, monkeypatch):
    jpeg = cv2.imencode(".jpg", project.images[0].transpose(1, 2, 0))[1].tobytes()
    project.write_lmdb("encoded_lmdb", [jpeg])
    Path("a.jpg").write_bytes(jpeg)
    Path("list").write_text("a.jpg 0\n")
    Path("windows").write_text("# 0\na.jpg\n3\n6\n6\n1\n1 1.0 0 0 5 5\n")
    monkeypatch.setitem(sys.modules, "cv2", None)


def use_for_tests(project, kind):
    project.edit("transform_param {", "include { phase: TRAIN } transform_param {")
    project.edit(
        'layer { name: "fc"',
        f'layer {{ name: "pictures" type: "{kind}" top: "data" top: "label" {SOURCES[kind]}\n'
        'include { phase: TEST } }\nlayer { name: "fc"',
    )
    project.edit("max_iter", "test_iter: 1 test_interval: 3 max_iter", "solver.prototxt")


def test_raw_records_need_no_extra(project):
    assert len(project.train(project.solver())) == 6
    assert main(["data", "mean", "train_lmdb", "mean"]) == 0


def test_a_solver_is_checked_without_its_data(project):
    project.edit("train_lmdb", "absent_lmdb")
    assert main(["check", "solver.prototxt"]) == 0


@pytest.mark.parametrize("kind", SOURCES)
def test_a_solver_is_refused_even_if_only_its_test_net_decodes(project, kind):
    use_for_tests(project, kind)
    with pytest.raises(InputError, match=r'net.prototxt:5: layer "pictures"') as caught:
        project.solver()
    assert str(caught.value).endswith(COMMAND)


def test_a_rank_stops_before_it_looks_for_its_server(project):
    use_for_tests(project, "Data")
    script = "import sys; sys.modules['cv2'] = None; from ibsync.cli.train import main; "
    script += "sys.exit(main())"
    client = [sys.executable, "-c", script, "127.0.0.1", free_port(), "solver.prototxt"]
    (line,) = Process(client).finish(2).splitlines()
    assert line.endswith(COMMAND)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_net_without_a_solver_is_refused(project, capsys, kind):
    use_for_tests(project, kind)
    assert main(["time", "--model", "net.prototxt", "--phase", "TEST"]) == 2
    assert capsys.readouterr().err.strip().endswith(COMMAND)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_net_loads_as_a_module_as_its_data_layers_do_not_run(project, kind):
    use_for_tests(project, kind)
    module = load_caffe("net.prototxt", shapes={"data": (1, 3, 6, 6)})
    assert sum(each.numel() for each in module.parameters()) == 8 * (3 * 6 * 6 + 1)


@pytest.mark.parametrize("line", ["images list out", "mean encoded_lmdb out"])
def test_data_commands_write_nothing(capsys, line):
    before = set(Path().iterdir())
    assert main(["data", *line.split()]) == 2
    assert capsys.readouterr().err.strip().endswith(COMMAND)
    assert set(Path().iterdir()) == before


def test_a_broken_opencv_is_told_from_a_missing_one(capsys, monkeypatch):
    Path("cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "cv2")
    assert main(["data", "images", "list", "out"]) == 2
    assert "fails to load (libGL.so.1" in capsys.readouterr().err
