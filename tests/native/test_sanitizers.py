"""The engine's native tests, built with each sanitizer."""

import os
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ENGINE = HERE.parents[1] / "ibsync" / "engine"
FLAGS = ["-std=c++20", "-O1", "-g1", "-fopenmp-simd", "-D_GLIBCXX_ASSERTIONS", f"-I{ENGINE}"]


def build(folder, sanitizers, parts, *programs):
    """Link each program with these folders of the engine, less their Python bindings."""
    compiler = ["g++", *FLAGS, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]

    def compile_one(source):
        target = folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*compiler, "-c", source, "-o", target], check=True)
        return target

    sources = [each for part in parts for each in ENGINE.glob(f"{part}/*.cpp")]
    engine = [compile_one(each) for each in sources if "pybind11" not in each.read_text()]
    for name in programs:
        objects = [compile_one(HERE / f"{name}.cpp"), *engine]
        subprocess.run([*compiler, *objects, "-o", folder / name], check=True)
    return folder


def run(*command):
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    done = subprocess.run(["setarch", "-R", *command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("address")
    programs = "compression", "delays", "fuzz", "threads", "collectives", "compute"
    return build(
        folder, "address,undefined", ["async/*", "collective", "compute", "probe"], *programs
    )


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thread")
    return build(folder, "thread", ["async/*", "collective", "probe"], "threads", "collectives")


def test_damaged_datagrams_stay_inside_memory(checked):
    output = run(checked / "fuzz", "0", os.environ.get("IBSYNC_FUZZ_SEEDS", "300"))
    rejected, applied = map(int, re.findall(r"\d+", output))
    assert rejected > 10_000 and applied > 10_000  # It got past the first checks, and trained.


def test_codes_of_every_size_are_read_back_exactly(checked):
    assert run(checked / "compression", "codes") == "sound\n"


def test_changes_get_coarser_for_a_slow_link_but_not_for_a_slow_core(checked):
    assert run(checked / "compression", "choice") == "sound\n"


def test_a_drifting_clock_hides_only_a_bounded_part_of_a_queue(checked):
    assert run(checked / "delays", "drift") == "sound\n"


def test_feedback_is_timed_when_it_is_delivered(checked):
    assert run(checked / "delays", "late") == "sound\n"


def test_engines_and_solvers_under_the_address_and_undefined_behaviour_sanitizers(checked):
    assert run(checked / "threads") == "exact\n"


def test_engines_and_solvers_under_the_thread_sanitizer(raced):
    assert run(raced / "threads") == "exact\n"


def test_collectives_under_the_address_and_undefined_behaviour_sanitizers(checked):
    assert run(checked / "collectives") == "exact\n"


def test_collectives_under_the_thread_sanitizer(raced):
    assert run(raced / "collectives") == "exact\n"


def test_compute_kernels_under_the_address_and_undefined_behaviour_sanitizers(checked):
    assert run(checked / "compute") == "sound\n"
