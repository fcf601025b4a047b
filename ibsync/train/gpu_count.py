"""Counts the visible GPUs, and leaves this process able to fork children that use them."""

import os
import signal

import torch

from ibsync.errors import InputError

_TIMEOUT_S = 60
_FAILED = 255


def count_gpus() -> int:
    """A child asks, since under MIG or without NVML `device_count` initialises CUDA."""
    if not torch.backends.cuda.is_built():
        return 0
    if not (child := os.fork()):
        count = _FAILED
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TIMEOUT_S)
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    count = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if count not in range(_FAILED):
        raise InputError(
            f"The GPUs could not be counted: the driver failed, or did not answer in {_TIMEOUT_S} "
            "s. Check it with nvidia-smi, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    return count
