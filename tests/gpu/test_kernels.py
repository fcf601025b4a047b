"""The CUDA kernels compile, and compute what the CPU computes."""

import contextlib
import ctypes
import logging
import re
import sys
from importlib import metadata, resources
from types import SimpleNamespace

import pytest
import torch

from ibsync.caffe.solver.update import Segment, Step, history_rows, update_natively
from ibsync.engine.cuda import launcher
from ibsync.engine.cuda.kernels import FusedUpdate
from ibsync.sync.tensors.device_copy import DeviceCopy, Part

WITH_KERNELS = ["cpu-kernels", pytest.param("cuda-kernels", marks=pytest.mark.gpu)]


def compile_with_nvrtc(source, architecture):
    """Return the GPU's machine code, or None, and the compiler's log."""
    files = {each.name: each for each in metadata.files("nvidia-cuda-nvrtc-cu12")}
    ctypes.CDLL(str(next(f for n, f in files.items() if "builtins.so" in n).locate()))
    nvrtc = ctypes.CDLL(str(files["libnvrtc.so.12"].locate()))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()

    def fetch(what):
        assert not getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        found = ctypes.create_string_buffer(size.value)
        assert not getattr(nvrtc, f"nvrtcGet{what}")(program, found)
        return found.raw

    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    added_by_cupy = "-ftz=true", f"--gpu-architecture={architecture}"
    options = [each.encode() for each in (*launcher.OPTIONS, *added_by_cupy)]
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 9)(*options))
    result = None if failed else fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0").decode()
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return result


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_nvrtc_compiles_every_kernel(architecture):
    code, log = compile_with_nvrtc(launcher.read_source(), architecture)
    assert code and not log, log
    shipped = [each for each in resources.files("ibsync.engine.cuda").iterdir() if each.is_file()]
    names = [
        name
        for each in shipped
        if each.name.endswith(".cu")
        for name in re.findall(r"__global__ void (\w+)", each.read_text())
    ]
    assert sorted(names) == sorted(launcher.KERNELS.values())
    assert all(name.encode() in code for name in names)


def test_nvrtc_refuses_a_faulty_kernel():
    code, log = compile_with_nvrtc(launcher.read_source().replace("sqrtf", "root"), "sm_90")
    assert not code and '"root" is undefined' in log


@pytest.mark.parametrize("keep_change", [True, False])
@pytest.mark.parametrize("has_arrived", [True, False])
def test_the_exchange(device, has_arrived, keep_change):
    torch.manual_seed(0)
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 2
    sizes = [20_001, 8193, 16_384, 1, 7, 300]
    starts = [0, 20_016, 30_000, 50_000, 50_001, 50_100]
    sent = torch.randn(50_400)
    arrived = sent + torch.randn_like(sent) * (torch.rand_like(sent) < 0.5)
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    weights = [
        (sent[span] + torch.randn(size) * (torch.rand(size) < 0.5)).to(dtype)
        for span, size, dtype in zip(spans, sizes, dtypes, strict=True)
    ]
    parts = [Part(at, each.to(device, copy=True)) for at, each in zip(starts, weights, strict=True)]
    copy = DeviceCopy(parts)
    copy.sent.copy_(sent)
    copy.arrived.copy_(arrived)
    copy.trade(has_arrived=has_arrived, keep_change=keep_change)

    expected = sent.clone()
    for span, before, part in zip(spans, weights, parts, strict=True):
        news = (arrived if has_arrived else sent)[span]
        expected[span] = news + keep_change * (before.float() - sent[span].to(before.dtype).float())
        if keep_change and before.dtype == torch.float32:
            expected[span] = torch.where(news == sent[span], before, expected[span])
        assert torch.equal(part.values.cpu(), expected[span].to(before.dtype))
    assert torch.equal(copy.sent.cpu(), expected)


@pytest.mark.parametrize("device", WITH_KERNELS, indirect=True)
@pytest.mark.parametrize("rule", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_the_update_gives_the_cpus_bits(device, rule):
    torch.manual_seed(0)
    segments = [Segment(0, 9001, 1, 1), Segment(9008, 9100, 0, 1), Segment(9104, 20_000, 2, 0.5)]
    step = Step(0.01, 0.5, 0.002, 0.003, momentum=0.9, square_decay=0.99, delta=1e-6)
    weights, history = torch.randn(20_000), torch.zeros(history_rows(rule), 20_000)
    weights[::7] = 0
    their_weights, their_history = weights.to(device, copy=True), history.to(device, copy=True)
    fused = FusedUpdate(launcher.find(device), segments, device)
    for _ in range(3):
        gradients = torch.randn(20_000)
        assert update_natively(rule, step, segments, weights, gradients, history)
        assert fused.run(rule, step, their_weights, gradients.to(device), their_history)
        assert torch.equal(their_weights.cpu(), weights)
        assert torch.equal(their_history.cpu(), history)
    gradients[-1] = torch.nan
    assert not fused.run(rule, step, their_weights, gradients.to(device), their_history)


@pytest.mark.parametrize(
    ("cupy", "level", "message"),
    [(None, logging.INFO, "With CuPy they would"), (SimpleNamespace(), logging.WARNING, "failed")],
)
def test_the_log_says_when_torch_stands_in_for_cupy(monkeypatch, caplog, cupy, level, message):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with caplog.at_level(logging.INFO, "ibsync"):
        assert launcher.find.__wrapped__(torch.device("cuda:0")) is None
    assert caplog.records[-1].levelno == level and message in caplog.text


def test_a_launch_neither_destroys_torchs_stream_nor_changes_cupys(monkeypatch):
    launched_on, destroyed, current = [], [], []

    class Stream:
        def __init__(self, ptr):
            self.ptr = ptr

        @classmethod
        def from_external(cls, foreign):
            return cls(foreign.__cuda_stream__()[1])

        def use(self):
            current[:] = [self]

        def __del__(self):
            destroyed.append(self.ptr)

    Stream.null = Stream(0)
    Stream(5).use()
    module = SimpleNamespace(get_function=lambda _: lambda *_: launched_on.append(current[0].ptr))
    # It has no `Device`, whose guard would leave a context on GPU 0.
    cuda = SimpleNamespace(Stream=Stream, get_current_stream=lambda: current[0])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    cupy = SimpleNamespace(cuda=cuda, RawModule=lambda **_: module, __version__="14")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    launch = launcher.find.__wrapped__(torch.device("cuda:0"))
    for handle in (7, 0, 7):
        stream = SimpleNamespace(cuda_stream=handle)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _, stream=stream: stream)
        launch("ibsync_exchange", 1, [])
    assert (launched_on, destroyed, current[0].ptr) == ([7, 0, 7], [], 5)
