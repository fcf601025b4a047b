"""The collectives of `IBSyncAccelerator`. None of torch's spans hosts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor

from ibsync.integrations.huggingface.job import Job
from ibsync.integrations.huggingface.loader import Loops


class JobCollectives(Accelerator):  # type: ignore[misc]
    """An `Accelerator` that gathers, reduces and waits over a host's processes or over the job."""

    job: Job
    loops: Loops
    _is_saving = False  # Only the leader saves, so it must wait for nobody.

    def wait_for_everyone(self) -> None:
        """Inside a training loop in async mode, it waits only for this host's processes."""
        if self._is_saving:
            return
        if self.job.is_open and (self.job.in_lockstep or not self.loops.in_training_pass):
            self.job.wait_for_all("wait_for_everyone")
        self.job.host.barrier()

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Each host's first process goes before its others."""
        host = self.job.host
        if host.rank:
            host.barrier()
        yield
        if not host.rank:
            host.barrier()

    local_main_process_first = main_process_first

    def gather(self, tensor: Any) -> Any:
        """Gather over this host. In training its values stand in for each other host's too."""
        copies = self.job.hosts if self._is_sharing else 1

        def gather_one(own: Tensor) -> Tensor:
            gathered = self.job.host.gather(own)
            return torch.cat([torch.atleast_1d(gathered)] * copies) if copies > 1 else gathered

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather over this host, which validates on the whole set, without repeated samples."""
        host, gradients = self.job.host, self.gradient_state
        is_padded = gradients.end_of_dataloader and gradients.remainder > 0
        try:
            recursively_apply(lambda each: each, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True

        def trim(gathered: Any) -> Any:
            can_trim = isinstance(gathered, list | tuple) or getattr(gathered, "ndim", 0) > 0
            return gathered[: gradients.remainder] if is_padded and can_trim else gathered

        is_repeat = self.loops.is_repeat
        if use_gather_object:
            return trim(host.gather_lists([] if is_repeat else input_data))
        gather = functools.partial(host.gather_rows, is_left_out=is_repeat)
        return recursively_apply(lambda each: trim(gather(each)), input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Reduce over the job, or over this host if it has seen the whole set or must not wait."""
        job, is_sharing = self.job, self._is_sharing
        waits = is_sharing and (job.in_lockstep or not self.loops.in_training_pass)

        def reduce_one(own: Tensor) -> Tensor:
            if not waits:
                total = job.host.sum(own)
                if reduction == "mean":
                    return total / job.host.size if job.host.size > 1 else total
                return total * job.hosts if is_sharing else total
            mean = job.running.mean(own.detach().cpu().double(), key=("reduce", *own.shape))
            if reduction == "mean":
                return mean.to(own.device, torch.result_type(own, 1.0))
            total = mean * job.running.size * job.host.size
            return (total if own.is_floating_point() else total.round()).to(own)

        return recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        pad = functools.partial(self.job.host.pad, dim=dim, value=pad_index, at_start=pad_first)
        return recursively_apply(pad, tensor) if self.job.host.group else tensor

    @property
    def _is_sharing(self) -> bool:
        """Whether the loop's values are of a share of the job's samples."""
        return self.job.is_open and self.job.hosts > 1 and not self.loops.is_validating
