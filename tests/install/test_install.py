"""Installed outside the checkout and without the extras, ib-train trains."""

import re
import shlex
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement

from harness import Process, jobs

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
BUILD = [sys.executable, "-m", "build", "--no-isolation"]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run(*command, **options):
    process = Process(command, **options)
    assert process.popen.wait() == 0, process.output
    return process.output


def compile_quickly(tmp_path, monkeypatch):
    """ccache has this very build already. Without it, an unoptimised one is much quicker."""
    if Path(shutil.which("g++")).parent.name == "ccache":
        return
    compiler = tmp_path / "quick-g++"
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -O0 -w\n')
    compiler.chmod(0o755)
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, str(compiler))


@pytest.fixture
def source(tmp_path):
    """The source distribution, unpacked."""
    run(*BUILD, "--sdist", "--outdir", tmp_path, ROOT)
    (tmp_path / "source").mkdir()
    run("tar", "-xf", next(tmp_path.glob("*.tar.gz")), "-C", tmp_path / "source")
    return next((tmp_path / "source").iterdir())


def borrow(packages, requirements):
    """Link these distributions, and those that they require, from this environment into another."""
    wanted, seen = [Requirement(each) for each in requirements], set()
    while wanted:
        requirement = wanted.pop()
        extras = {"", *requirement.extras}
        if (key := (requirement.name, *sorted(extras))) in seen:
            continue
        seen.add(key)
        distribution = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(distribution.locate_file(name))
        for each in map(Requirement, distribution.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": name}) for name in extras):
                wanted.append(each)


def pip(folder, *words, env=None):
    run(folder / "bin/python", "-m", "pip", *words, "--no-index", cwd=folder, env=env)


def install(folder, what, env=None, build_tools=()):
    """Into a new environment that has the base dependencies and no others. Nothing is fetched."""
    venv.create(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    borrow(packages, ["pip", *build_tools, *PYPROJECT["project"]["dependencies"]])
    assert not (packages / "cv2").exists() and not (packages / "matplotlib").exists()
    pip(folder, "install", "--no-build-isolation", what, env=env)
    where = "import ibsync; print(ibsync.__file__)"
    assert run(folder / "bin/python", "-c", where, cwd=folder).startswith(str(packages))
    return packages / "ibsync"


def train(tmp_path, *options):
    command = [tmp_path / "env/bin/ib-train", jobs.write_job(tmp_path / "job"), "--local=2"]
    return Process([*command, *options], cwd=tmp_path / "job")


def check_training(tmp_path):
    watching = ["--metrics=run.jsonl", "--tensorboard=events"]
    output = train(tmp_path, *watching).finish()
    first, second = jobs.digests(output)
    assert first == second and jobs.accuracy(output) > 0.9


def test_from_a_wheel(source, tmp_path, monkeypatch):
    compile_quickly(tmp_path, monkeypatch)
    run(*BUILD, "--wheel", "--outdir", tmp_path, source)
    package = install(tmp_path / "env", next(tmp_path.glob("*.whl")))
    assert (package / "py.typed").exists() and (package / "bench/solvers/vgg16").exists()
    check_training(tmp_path)

    # The command in the error serves, though no index has ibsync.
    report = [tmp_path / "env/bin/ibsync", "report", "run.jsonl"]
    error = Process(report, cwd=tmp_path / "job").finish(2)
    borrow(package.parent, PYPROJECT["project"]["optional-dependencies"]["report"])
    pip(tmp_path / "env", *shlex.split(re.search(r"Run: pip (.*)", error)[1]))
    assert "Wrote report.html" in run(*report, cwd=tmp_path / "job")


def test_from_a_git_url_without_the_verbs_headers(source, tmp_path, monkeypatch):
    compile_quickly(tmp_path, monkeypatch)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--message=All"]):
        subprocess.run([*git, *words], cwd=source, check=True, capture_output=True)
    header = tmp_path / "include/infiniband/verbs.h"
    header.parent.mkdir(parents=True)
    header.write_text("#error This machine has no verbs headers.\n")
    env = {"CPPFLAGS": f"-I{tmp_path}/include", "IBSYNC_VERBS": ""}
    tools = PYPROJECT["build-system"]["requires"]
    package = install(tmp_path / "env", f"git+file://{source}", env, tools)
    assert not list(package.glob("engine/*verbs*.so"))
    check_training(tmp_path)
    assert "libibverbs-dev" in train(tmp_path, "--transport=verbs").finish(1)
