"""Installed outside the checkout, ib-train trains."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness import Process, jobs

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
BUILD = [sys.executable, "-m", "build", "--no-isolation"]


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


def install(folder, what, env=None):
    """Into a new environment that borrows this one's packages, but not its ibsync."""
    venv.create(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    run(*pip, "--ignore-installed", "--no-deps", what, cwd=folder, env=env)
    where = "import ibsync; print(ibsync.__file__)"
    assert run(folder / "bin/python", "-c", where, cwd=folder).startswith(str(packages))
    return packages / "ibsync"


def train(tmp_path, *options):
    command = [tmp_path / "env/bin/ib-train", jobs.write_job(tmp_path / "job"), "--local=2"]
    return Process([*command, *options], cwd=tmp_path / "job")


def check_training(tmp_path):
    output = train(tmp_path).finish()
    first, second = jobs.digests(output)
    assert first == second and jobs.accuracy(output) > 0.9


def test_from_a_wheel(source, tmp_path, monkeypatch):
    compile_quickly(tmp_path, monkeypatch)
    run(*BUILD, "--wheel", "--outdir", tmp_path, source)
    package = install(tmp_path / "env", next(tmp_path.glob("*.whl")))
    assert (package / "py.typed").exists() and (package / "bench/solvers/vgg16").exists()
    check_training(tmp_path)


def test_from_a_git_url_without_the_verbs_headers(source, tmp_path, monkeypatch):
    compile_quickly(tmp_path, monkeypatch)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--message=All"]):
        subprocess.run([*git, *words], cwd=source, check=True, capture_output=True)
    header = tmp_path / "include/infiniband/verbs.h"
    header.parent.mkdir(parents=True)
    header.write_text("#error This machine has no verbs headers.\n")
    env = {"CPPFLAGS": f"-I{tmp_path}/include", "IBSYNC_VERBS": ""}
    package = install(tmp_path / "env", f"git+file://{source}", env)
    assert not list(package.glob("engine/*verbs*.so"))
    check_training(tmp_path)
    assert "libibverbs-dev" in train(tmp_path, "--transport=verbs").finish(1)
