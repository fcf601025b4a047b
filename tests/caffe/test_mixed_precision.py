"""`--precision bf16`: products in bfloat16, and all that is kept in float32."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

XAVIER = 'weight_filler { type: "xavier" }'
LAYERS = [
    ("Convolution", f"convolution_param {{ num_output: 4 kernel_size: 3 pad: 1 {XAVIER} }}"),
    ("BatchNorm", ""),
    ("Scale", "scale_param { bias_term: true }"),
    ("ReLU", ""),
    ("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 2 }"),
    ("LRN", ""),
    ("Dropout", ""),
]


class Products(TorchDispatchMode):
    """Collects the types in which matrix products and convolutions are computed."""

    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.startswith(("mm", "addmm", "convolution")):
            self.types.add(args[1].dtype)
        return function(*args, **(kwargs or {}))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def test_products_are_narrow_and_gradients_near_those_of_float32(project, where):
    for kind, settings in LAYERS:
        project.insert(kind, settings)
    gradients = []
    for mixed, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        solver = project.solver(mixed_precision=mixed, device=where)
        with Products() as products:
            solver.compute_gradients(0)
        assert products.types == {dtype}
        assert solver.weights.dtype == solver.gradients.dtype == torch.float32
        gradients.append(solver.gradients)
    assert 0 < torch.dist(*gradients) < 0.1 * gradients[0].norm()


@pytest.mark.parametrize("seed", range(8))
def test_any_layer_can_follow_a_narrow_one(project, where, seed):
    drawing = runpy.run_path(str(Path(__file__).with_name("random_nets.py")))["Drawing"]
    path = drawing(str(seed), seed).folder / "solver.prototxt"
    wide, narrow = (
        project.train(project.solver(path=path, mixed_precision=mixed, device=where), 0, 2)
        for mixed in (False, True)
    )
    assert narrow == pytest.approx(wide, rel=0.05)
