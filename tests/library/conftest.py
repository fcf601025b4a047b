import pytest
import torch

from ibsync.sync.tensors import contexts


@pytest.fixture(params=["host", "staged", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """`staged` is the CPU, with a GPU's context."""
    if request.param == "staged":
        monkeypatch.setattr(contexts, "is_in_host_memory", lambda _: False)
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")
