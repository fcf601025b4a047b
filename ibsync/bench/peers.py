"""Start-up and exit for the plain torch processes that benchmarks compare ibsync with."""

import os
import sys
from typing import NoReturn

import torch

from ibsync.engine import _compute


def tune() -> None:
    """Give torch what ib-train gives itself: memory that is reused, huge pages, no denormals."""
    _compute.keep_freed_memory()
    _compute.prefer_huge_pages(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 4)
    torch.set_flush_denormal(True)


def leave() -> NoReturn:
    """Exit at once: Gloo's threads may abort an interpreter that is shutting down."""
    sys.stdout.flush()
    os._exit(0)
