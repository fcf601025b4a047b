"""`ibsync check`, `ibsync test` and `ibsync time`."""

import re
import shutil
from pathlib import Path

import pytest

from ibsync.cli.main import main

ACCURACY = """layer { name: "accuracy" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy"
                      include { phase: TEST } }"""


@pytest.fixture
def ibsync(project, capsys):
    """Runs a command, checks its status, and returns what it printed with single spaces."""
    project.edit('layer { name: "loss"', f'{ACCURACY}\nlayer {{ name: "loss"')

    def run(line, status=0):
        try:
            found = main(line.split())
        except SystemExit as stop:
            found = stop.code
        text = "".join(capsys.readouterr())
        assert found == status, text
        return re.sub(r"(?m)^I\d{4} .*?\] ", "", re.sub(r"[ \t]+", " ", text))

    return run


def add_convolution(project, name, outputs, more=""):
    settings = f"num_output: {outputs} kernel_size: 3 {more}"
    project.insert("Convolution", f"convolution_param {{ {settings} }}", name)


def test_check_lists_shapes_parameters_and_memory(project, ibsync):
    text = ibsync("check solver.prototxt")
    assert " data Data data: 3 x 3 x 6 x 6, label: 3\n fc InnerProduct 872 fc: 3 x 8\n" in text
    values = 3 * 872 + 3 * 108 + 3 + 3 * 8 + 1  # Weights, gradients and history; the tops.
    assert f"3 layers, 872 parameters, about {4 * values / 1024:.4g} KiB of memory" in text
    assert "accuracy" in ibsync("check net.prototxt").split("Phase TEST")[1]


def test_check_without_data_tells_what_does_not_depend_on_it(project, ibsync):
    add_convolution(project, "first", 4)
    add_convolution(project, "second", 5)
    shutil.rmtree("train_lmdb")
    text = ibsync("check solver.prototxt")
    assert " first Convolution ? first: 3 x 4 x ? x ?\n second Convolution 185 second" in text
    assert " fc InnerProduct ? fc: 3 x 8\n" in text
    assert "at least 185 parameters, memory unknown" in text
    assert 'Not checked: net.prototxt:2: layer "data" has source "train_lmdb"' in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"SoftmaxWithLoss"', '"SoftmaxWithloss"', 'Did you mean "SoftmaxWithLoss"'),
        ('bottom: "label" top: "accuracy"', 'bottom: "lable" top: "accuracy"', 'bottom "lable"'),
        ("include { phase: TEST }", "accuracy_param { top_k: 9 }", "top_k 9, but only 8 classes"),
        ('top: "fc"', 'top: "fc" param {} param {} param {}', "3 param blocks, but 2 blobs"),
        ("num_output: 8", "num_output: 0", "num_output"),
    ],
)
@pytest.mark.parametrize("has_data", [True, False])
def test_check_refuses_a_net_that_cannot_run(project, ibsync, has_data, old, new, message):
    project.edit(old, new)
    if not has_data:
        shutil.rmtree("train_lmdb")
    assert message in ibsync("check net.prototxt", 2)


def test_check_refuses_a_solver_whose_snapshots_would_fail(project, ibsync, monkeypatch):
    monkeypatch.setattr("ibsync.caffe.ops.memory.capacity_bytes", lambda _: 64 << 30)
    project.edit("num_output: 8", "num_output: 5000000")
    assert "Set snapshot_format: HDF5" in ibsync("check solver.prototxt", 2)
    project.edit("snapshot: 3", "snapshot: 3 snapshot_format: HDF5", "solver.prototxt")
    ibsync("check solver.prototxt")


def test_check_says_that_memory_data_needs_a_program(ibsync):
    settings = "memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 }"
    Path("net.prototxt").write_text(f'layer {{ type: "MemoryData" top: "x" top: "y" {settings} }}')
    assert "not in ib-train" in ibsync("check solver.prototxt")


def test_check_does_not_blame_the_net_for_the_stand_in_images(project, ibsync):
    add_convolution(project, "grouped", 5, "group: 5")
    shutil.rmtree("train_lmdb")
    ibsync("check net.prototxt")


def test_check_finds_stages_unless_they_are_given(project, ibsync):
    project.edit('top: "label"', 'top: "label" include { stage: "a" stage: "b" }')
    assert "which needs stages such as a,b" in ibsync("check net.prototxt")
    ibsync("check net.prototxt --stage a -stage b")
    assert "stages [a]" in ibsync("check net.prototxt --stage a", 2)
    assert "stages []" in ibsync("check solver.prototxt", 2)


def test_check_reads_a_misplaced_net_beside_the_solver_but_training_does_not(project, ibsync):
    project.edit("net.prototxt", "models/small/net.prototxt", "solver.prototxt")
    assert "so net.prototxt is taken for it" in ibsync("check solver.prototxt")
    with pytest.raises(ValueError, match=r"does not exist.*--set net=net.prototxt"):
        project.solver()
    Path("net.prototxt").unlink()
    assert "solver.prototxt:1: " in ibsync("check solver.prototxt", 2)


def test_check_refuses_a_net_too_large_for_memory(project, ibsync):
    project.edit("num_output: 8", "num_output: 4000000000")
    assert 'largest part is blob 0 of layer "fc"' in ibsync("check solver.prototxt", 2)


@pytest.mark.parametrize("file", ["nothing", "train_lmdb", "train_lmdb/data.mdb", "/dev/null"])
def test_check_names_a_file_that_is_no_prototxt(ibsync, file):
    assert ibsync(f"check {file}", 2).startswith(f"ibsync check: {file} ")


@pytest.fixture
def weights(project, ibsync):
    solver = project.solver("test_iter=4", "test_interval=1")
    project.train(solver, 0, 2)
    return solver.snapshot(2).model, solver.test()[0]


def test_test_gives_the_solvers_own_scores(ibsync, weights):
    path, ((accuracy, loss), _) = weights
    text = ibsync(f"test -model=net.prototxt -weights {path} --iterations 4")
    assert len(re.findall(r"Batch \d, accuracy = ", text)) == 4
    assert text.endswith(
        f"Loss: {loss.value:g}\naccuracy = {accuracy.value:g}\n"
        f"loss = {loss.value:g} (* 1 = {loss.value:g} loss)\n"
    )


def lines_from(start, text):
    text = re.sub(r"(?m)^I\d{4} .*?\] ", "", re.sub(r"[ \t]+", " ", text))
    lines = text[text.index(start) :].splitlines()
    return "\n".join(line for line in lines if "Restarting" not in line and "Waiting" not in line)


NUMBER = r"\d[\d.]*(?:e[+-]\d+)?"


@pytest.mark.real_caffe
def test_test_and_time_log_what_caffe_logs(ibsync, weights, real_caffe):
    line = f"test -model net.prototxt -weights {weights[0]} -iterations 5"
    ours, theirs = (
        lines_from("Running", x) for x in (ibsync(line), real_caffe("caffe", *line.split()))
    )
    assert re.sub(NUMBER, "", ours) == re.sub(NUMBER, "", theirs)
    numbers = [[float(each) for each in re.findall(NUMBER, text)] for text in (ours, theirs)]
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-4)

    line = "time -model net.prototxt -iterations 2"
    logs = (
        lines_from("Performing F", x) for x in (ibsync(line), real_caffe("caffe", *line.split()))
    )
    assert len({re.sub(NUMBER, "", text) for text in logs}) == 1


def test_time_charges_each_layer_for_its_own_passes(project, ibsync, user_modules):
    Path("mine.py").write_text(
        "import caffe, time\n"
        "class Slow(caffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)\n"
        "    def forward(self, bottom, top): time.sleep(0.02)\n"
        "    def backward(self, top, down, bottom): time.sleep(0.05)\n"
    )
    project.insert("BatchNorm")
    project.insert("Scale")
    project.insert("Python", 'python_param { module: "mine" layer: "Slow" }')
    text = ibsync("time --model net.prototxt --iterations 2 --phase test")
    times = {what: float(ms) for what, ms in re.findall(rf"(?m)^ ?(.*): ({NUMBER}) ms", text)}
    assert times["python forward"] >= 20 and times["python backward"] >= 50
    assert times["fc backward"] > 0 == times["accuracy backward"] == times["data backward"]
    assert "scale in batchnorm" in text and times["batchnorm backward"] > times["scale backward"]
    parts = sum(ms for what, ms in times.items() if what.endswith((" forward", " backward")))
    assert parts <= times["Average Forward-Backward"]


def test_time_runs_the_backward_pass_of_a_net_without_a_loss(ibsync):
    Path("deploy.prototxt").write_text("""
        input: "x" input_shape { dim: [2, 3] }
        layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
                inner_product_param { num_output: 2 } }
    """)
    text = ibsync("time --model deploy.prototxt --iterations 1")
    assert float(re.search(f"fc backward: ({NUMBER})", text)[1]) > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("test --model net.prototxt", "--weights"),
        ("test --model net.prototxt --weights none", '"none", which does not exist'),
        ("test --model net.prototxt --weights net.prototxt", "not a .caffemodel"),
        ("time --model solver.prototxt", "Give the net file"),
        ("time --model net.prototxt --iterations 0", "number from 1 to"),
        ("time --model net.prototxt --level 99999999999", "is not a number from"),
        ("time --model net.prototxt --gpu 99", "There is no GPU 99"),
    ],
)
def test_bad_arguments(ibsync, line, message):
    assert message in ibsync(line, 2)
