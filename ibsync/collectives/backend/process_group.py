"""A `Group` as a process group of `torch.distributed`, which chooses these methods' names."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ibsync.collectives.backend import lists
from ibsync.collectives.group import Group, Operation, communicator_of
from ibsync.collectives.operands import Operand, in_background
from ibsync.collectives.overlap import Overlap
from ibsync.errors import ClosedError, InputError

_OPERATIONS: dict[str, Operation] = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_Base: Any = dist.ProcessGroup  # Its stubs list overloads that only its C++ side has.
_Tensors = list[Tensor]


class Work(dist.Work):
    """A call that may still be under way, as `torch.distributed` knows it."""

    def __init__(self, call: Future[Any], results: list[torch.Tensor], overlap: Overlap) -> None:
        super().__init__()
        self._call, self._results, self._overlap = call, results, overlap

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._call.done():
            self._overlap.start_spinning()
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

    def _source_rank(self) -> int:
        """The sender of a message that has been received."""
        return int(self._call.result())

    def get_future(self) -> torch.futures.Future[Any]:
        # Only an exception in a callback becomes an error that torch's C++ side sees.
        # With the devices named, torch orders the callbacks' kernels before those of a waiter.
        devices = {each.device for each in self._results if each.is_cuda}
        ended: torch.futures.Future[None] = torch.futures.Future(devices=[*devices])
        future = ended.then(lambda _: self.result())
        self._call.add_done_callback(lambda _: ended.set_result(None))
        return future


class ProcessGroup(_Base):  # type: ignore[misc]
    """Runs `torch.distributed`'s calls on a `Group`, in order, on a background thread."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self._group, self._overlap = group, Overlap(group)
        self._mailbox = communicator_of(group).open_mailbox()
        self._name = self._purpose = ""

    def getBackendName(self) -> str:
        return "ibsync"

    def _get_backend(self, device: torch.device) -> SimpleNamespace:
        """torch asks a device's backend what it can do, as when it is given a `device_id`."""
        return SimpleNamespace(
            supports_splitting=False, supports_coalescing=False, supports_time_estimate=False
        )

    # The base class would keep these two in backends, of which this group has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._purpose

    def setGroupDesc(self, purpose: str) -> None:
        self._purpose = purpose

    def allreduce(self, tensors: _Tensors | Tensor, opts: Any = None) -> Work:
        every = [tensors] if isinstance(tensors, Tensor) else tensors
        op = _operation(opts)
        return self._start(
            lambda: [self._group.all_reduce(each, op) for each in every], every, opts
        )

    allreduce_coalesced = allreduce

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        (tensor,), op, root = tensors, _operation(opts), opts.rootRank
        return self._start(lambda: lists.reduce(self._group, tensor, op, root), tensors, opts)

    def broadcast(self, tensors: _Tensors, opts: Any = None) -> Work:
        (tensor,), root = tensors, opts.rootRank if opts else 0
        return self._start(lambda: self._group.broadcast(tensor, root), tensors, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._start(self._group.barrier, [], opts)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        (output,), (given,) = outputs, inputs
        return self._start(lambda: lists.all_gather(self._group, output, given), output, opts)

    def all_gather_single(self, output: Tensor, given: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [given], opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        pairs, call = list(zip(inputs, outputs, strict=True)), self._group.all_gather
        return self._start(lambda: [call(given, out=out) for given, out in pairs], outputs, opts)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        (output,), (given,), op = outputs, inputs, _operation(opts)
        return self._start(
            lambda: lists.reduce_scatter(self._group, output, given, op), outputs, opts
        )

    def reduce_scatter_single(self, output: Tensor, given: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [given], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        pairs, call = list(zip(inputs, outputs, strict=True)), self._group.reduce_scatter
        op = _operation(opts)
        return self._start(
            lambda: [call(given, op, out=out) for given, out in pairs], outputs, opts
        )

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        return self._start(lambda: lists.all_to_all(self._group, outputs, inputs), outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        outputs, inputs = self._split(output, output_sizes), self._split(given, input_sizes)
        return self._start(lambda: lists.all_to_all(self._group, outputs, inputs), [output], opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        output, root = outputs[0] if outputs else None, opts.rootRank
        return self._start(lambda: lists.gather(self._group, output, inputs[0], root), inputs, opts)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        given, root = inputs[0] if inputs else None, opts.rootRank
        return self._start(
            lambda: lists.scatter(self._group, outputs[0], given, root), outputs, opts
        )

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: _Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer(self._mailbox.send, tensors, peer, tag, written=False)

    def recv(self, tensors: _Tensors, peer: int | None, tag: int = 0) -> Work:
        return self._transfer(self._mailbox.receive, tensors, peer, tag, written=True)

    def recv_anysource(self, tensors: _Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        self._overlap.drain()
        self._overlap.close()
        self._mailbox.close()
        self._group.close()

    def abort(self) -> None:
        communicator_of(self._group).abort("has aborted the process group")
        self.shutdown()

    def _split(self, tensor: Tensor, sizes: Sequence[int]) -> _Tensors:
        if not sizes and len(tensor) % self._group.size:
            raise InputError(
                f"{len(tensor)} rows cannot be cut into equal parts for {self._group.size} ranks. "
                "Give the split sizes."
            )
        equal = [len(tensor) // self._group.size] * self._group.size
        return list(tensor.detach().split(list(sizes or equal)))

    def _transfer(
        self,
        start: Callable[..., Future[int]],
        tensors: _Tensors,
        peer: int | None,
        tag: int,
        *,
        written: bool,
    ) -> Work:
        """Start a send or a receive. Neither waits for the collectives that are queued."""
        (tensor,) = tensors
        if tensor.is_cuda:  # The result is stored on another thread, and so another stream.
            torch.cuda.current_stream(tensor.device).synchronize()
        token = in_background.set(True)
        try:
            operand = Operand(tensor, read=not written, written=written)
        finally:
            in_background.reset(token)
        call: Future[Any] = Future()

        @torch.inference_mode()
        def finish(transfer: Future[int]) -> None:
            try:
                if transfer.cancelled():
                    raise ClosedError("The group was closed before this message came.")
                other = transfer.result()
                if written:
                    operand.store()
            except Exception as error:
                call.set_exception(error)
            else:
                call.set_result(other)

        start(operand.flat.view("uint8"), peer, tag).add_done_callback(finish)
        return Work(call, tensors, self._overlap)

    def _start(self, call: Callable[[], object], results: _Tensors, opts: Any) -> Work:
        @torch.inference_mode()  # It may write to any tensor, also to a parameter.
        def run() -> None:
            call()

        if getattr(opts, "asyncOp", True):
            return Work(self._overlap.start(run, results), results, self._overlap)
        self._overlap.drain()
        run()
        done: Future[None] = Future()
        done.set_result(None)
        return Work(done, results, self._overlap)


def _operation(opts: Any) -> Operation:
    op = getattr(opts, "reduceOp", opts)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _OPERATIONS:
        raise InputError(f"The ibsync backend has no {name}. It has {', '.join(_OPERATIONS)}.")
    return _OPERATIONS[name]
