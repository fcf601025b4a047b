"""Builds the native extensions. The package's metadata is in pyproject.toml.

IBSYNC_VERBS=0 leaves the verbs channel out, and IBSYNC_VERBS=1 insists on it; by default it is
built where its headers and libraries are found. IBSYNC_WERROR=1 makes warnings errors.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup

if importlib.util.find_spec("pybind11"):
    import pybind11
    from pybind11.setup_helpers import ParallelCompile

    ParallelCompile("IBSYNC_BUILD_JOBS").install()
    PYBIND11_HEADERS = pybind11.get_include()
elif torch := importlib.util.find_spec("torch"):  # For a build with no network. It has them too.
    PYBIND11_HEADERS = str(Path(torch.origin).with_name("include"))
else:
    sys.exit("ibsync needs pybind11 to be built. Install it, or build with pip.")

ENGINE = Path("ibsync/engine")
VERBS_LIBRARIES = ["ibverbs", "rdmacm"]
VERBS_PROBE = """
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
int main() { return ibv_is_fork_initialized() + !rdma_create_event_channel(); }
"""

# Without contraction every instruction set rounds alike, so mixed machines compute the same bits.
FLAGS = ["-fvisibility=hidden", "-g0", "-std=c++20"]
FLAGS += ["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
FLAGS += ["-Wshadow", "-isystem", PYBIND11_HEADERS]
if os.environ.get("IBSYNC_WERROR") == "1":
    FLAGS.append("-Werror")


def verbs_can_be_built() -> bool:
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    flags = " ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CXXFLAGS", "LDFLAGS"))
    with tempfile.TemporaryDirectory() as scratch:
        command = shlex.split(f"{compiler} {flags} -x c++ -")
        command += ["-o", f"{scratch}/probe", *(f"-l{name}" for name in VERBS_LIBRARIES)]
        try:
            probe = subprocess.run(command, input=VERBS_PROBE, text=True, capture_output=True)
        except FileNotFoundError:
            sys.exit(f"ibsync needs a C++ compiler, and {compiler} is missing. Install g++.")
    return probe.returncode == 0


def extension(name: str, folder: str, libraries: list[str]) -> Extension:
    return Extension(
        f"ibsync.engine.{name}",
        sorted(map(str, ENGINE.glob(f"{folder}/*.cpp"))),
        depends=sorted(map(str, ENGINE.rglob("*.h"))),
        include_dirs=[str(ENGINE), PYBIND11_HEADERS],
        libraries=libraries,
        extra_compile_args=FLAGS,
        language="c++",
    )


extensions = [extension("_native", "async/*", []), extension("_compute", "compute", [])]
extensions.append(extension("_collective", "collective", []))
extensions.append(extension("_probe", "probe", []))

# Verbs is in modules of its own, so that a wheel built with it still imports without libibverbs.
verbs = os.environ.get("IBSYNC_VERBS")
if verbs != "0" and verbs_can_be_built():
    extensions.append(extension("_verbs", "verbs", VERBS_LIBRARIES))
    extensions.append(extension("_collective_verbs", "collective/verbs", ["ibverbs"]))
elif verbs == "1":
    sys.exit("IBSYNC_VERBS=1, but verbs cannot be built. Install libibverbs-dev and librdmacm-dev.")

# Each module waits for its slowest file, so the modules are built side by side too.
options = {"build_ext": {"parallel": 1 if "IBSYNC_BUILD_JOBS" in os.environ else 2}}
setup(ext_modules=[each for each in extensions if each.sources], options=options)
