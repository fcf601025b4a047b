import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from ibsync.engine.cuda import launcher


@pytest.fixture(scope="session")
def emulated_launch(tmp_path_factory):
    """Runs the kernels' own source on the CPU."""
    entries = "".join(
        f'extern "C" void run_{name}(int b, int t, void** p) {{ launch({name}, b, t, p); }}'
        for name in launcher.KERNELS.values()
    )
    source = (Path(__file__).parent / "emulation.h").read_text() + launcher.read_source() + entries
    built = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = "-std=c++17 -O1 -ffp-contract=off -Wall -Werror -shared -fPIC -x c++ -"
    subprocess.run(["g++", *flags.split(), "-o", built], input=source, text=True, check=True)
    library = ctypes.PyDLL(str(built))  # Holding the GIL guards the threads' indices.

    def launch(name, blocks, arguments):
        values = [np.array(each) for each in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(each.ctypes.data for each in values))
        getattr(library, f"run_{name}")(blocks, launcher.THREADS, pointers)

    return launch


@pytest.fixture(
    params=[
        "cpu-torch",
        "cpu-kernels",
        pytest.param("cuda-torch", marks=pytest.mark.gpu),
        pytest.param("cuda-kernels", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch, emulated_launch):
    """A device, on which the work is done by torch's operations or by the kernels."""
    kind, way = request.param.split("-")
    if request.param == "cuda-kernels":
        pytest.importorskip("cupy")
        assert launcher.find(torch.device("cuda:0")), "CuPy is there, but has failed"
    else:
        launch = emulated_launch if way == "kernels" else None
        monkeypatch.setattr(launcher, "find", lambda _: launch)
    return torch.device("cuda:0" if kind == "cuda" else "cpu")
