"""A call that may still be under way, as `torch.distributed` knows it."""

from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ibsync.collectives.overlap import Overlap


class Work(dist.Work):
    def __init__(self, call: Future[None], results: list[torch.Tensor], overlap: Overlap) -> None:
        super().__init__()
        self._call, self._results, self._overlap = call, results, overlap

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._call.done():
            self._overlap.hurry()
        self._call.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._call.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._call.exception() if self._call.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[Any]:
        # Only an exception in a callback becomes an error that torch's C++ side sees.
        # With the devices named, torch orders the callbacks' kernels before those of a waiter.
        devices = {each.device for each in self._results if each.is_cuda}
        ended: torch.futures.Future[None] = torch.futures.Future(devices=[*devices])
        future = ended.then(lambda _: self.result())
        self._call.add_done_callback(lambda _: ended.set_result(None))
        return future
