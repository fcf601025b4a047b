"""Write one case folder and record what real Caffe does with it."""

import json
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .weights import arrays_of, as_v1, random_model, read_model

INIT = "init.caffemodel"
FROM_INIT = ("--weights", INIT)
LOSS_LINE = re.compile(r"Iteration \d+.*, loss = (\S+)")
TEST_LINE = re.compile(r"Test net output #\d+: (\S+) = (\S+)")


def write_case(tools, case, set_folder):
    folder = set_folder / case.name
    folder.mkdir()
    write_prototxts(case, folder)
    start_model = write_initial_weights(tools, case, folder)
    expected = {"iter": case.iterations}
    start = FROM_INIT
    if case.resume_at:
        start_model = model_at_resume(tools, case, folder)
        expected["resume"] = write_resume_files(tools, case, folder)
        (folder / INIT).unlink()
        start = ("--snapshot", expected["resume"])
    with training(tools, folder, solver_text(case), *start) as (results, log):
        final_model = read_model(results / f"out_iter_{case.iterations}.caffemodel")
    expected["weights"] = describe_weights(arrays_of(start_model), arrays_of(final_model))
    expected["loss"] = [float(value) for value in LOSS_LINE.findall(log)]
    expected["test"] = last_test_outputs(log, case.iterations)
    text = json.dumps(expected, separators=(",", ":"), allow_nan=False)
    (folder / "expected.json").write_text(text + "\n")


def solver_text(case, prefix="out", iterations=None):
    lines = ['net: "net.prototxt"'] if case.net else []
    lines += [
        case.solver if "\n" in case.solver else one_field_per_line(case.solver),
        f"max_iter: {case.iterations if iterations is None else iterations}",
        "display: 1",
        f'snapshot_prefix: "{prefix}"',
        "solver_mode: CPU",
    ]
    return "\n".join(lines) + "\n"


def one_field_per_line(text):
    return "\n".join(re.findall(r"\w+ \{.*?\}|\w+: \S+", text))


def write_prototxts(case, folder):
    files = {"solver.prototxt": solver_text(case), "net.prototxt": case.net, **case.files}
    for name, text in files.items():
        if text:
            (folder / name).write_text(text)


@contextmanager
def training(tools, folder, solver, *start):
    """Train in a throwaway copy of the case; yield that copy and Caffe's log."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / folder.name
        shutil.copytree(folder, copy)
        shutil.copytree(folder.parent / "_data", copy.parent / "_data")
        (copy / "solver.prototxt").write_text(solver)
        yield copy, tools.run(copy, "caffe", "train", "--solver", "solver.prototxt", *start)


def write_initial_weights(tools, case, folder):
    """Learn the blob shapes from a run of no iterations, then fill them."""
    with training(tools, folder, solver_text(case, iterations=0)) as (results, _):
        model = random_model(read_model(results / "out_iter_0.caffemodel"), case)
    (folder / INIT).write_bytes((as_v1(model) if case.v1_weights else model).SerializeToString())
    return model


def snapshotting_solver(case, snapshot_format):
    return (
        solver_text(case, prefix="mid")
        + f"snapshot: {case.resume_at}\nsnapshot_format: {snapshot_format}\n"
    )


def model_at_resume(tools, case, folder):
    solver = snapshotting_solver(case, "BINARYPROTO")
    with training(tools, folder, solver, *FROM_INIT) as (results, _):
        return read_model(results / f"mid_iter_{case.resume_at}.caffemodel")


def write_resume_files(tools, case, folder):
    """Keep the mid-run snapshot of a real run; return the solver state's name."""
    solver = snapshotting_solver(case, case.resume_format)
    with training(tools, folder, solver, *FROM_INIT) as (results, _):
        for path in results.glob(f"mid_iter_{case.resume_at}.*"):
            shutil.copy(path, folder)
    return next(folder.glob("*.solverstate*")).name


def describe_weights(start, final):
    return {
        name: [describe_blob(*pair) for pair in zip(start[name], final[name])] for name in final
    }


def describe_blob(start, final):
    return {
        "shape": list(final.shape),
        "change": shortest(np.abs(final - start).max()),
        "data": [shortest(value) for value in final.ravel()],
    }


def shortest(value):
    """The float with the fewest digits that still rounds to this float32."""
    return float(str(np.float32(value)))


def last_test_outputs(log, iteration):
    """{output: mean} of the tests at `iteration`; a list where an output has several values."""
    _, _, last_tests = log.partition(f"Iteration {iteration}, Testing net")
    if "Testing net" in log and not last_tests:
        raise ValueError("test_interval must divide the number of iterations")
    outputs = {}
    for name, value in TEST_LINE.findall(last_tests):
        outputs.setdefault(name, []).append(float(value))
    return {name: values if len(values) > 1 else values[0] for name, values in outputs.items()}
