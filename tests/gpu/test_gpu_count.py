"""Counting the GPUs before the solvers are forked."""

import os
import signal

import pytest
import torch

from ibsync import InputError
from ibsync.train.gpu_count import count_gpus

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)


def test_the_driver_is_asked_in_another_process(monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0 if os.getpid() == parent else 8)
    assert count_gpus() == 8


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGALRM)])
def test_a_driver_that_fails_or_hangs_is_named(monkeypatch, fault):
    monkeypatch.setattr(torch.cuda, "device_count", fault)
    with pytest.raises(InputError, match="nvidia-smi"):
        count_gpus()
