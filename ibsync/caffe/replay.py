"""Runs a net's forward and backward pass on a GPU as one CUDA graph.

Launching a kernel from Python takes longer than most of a net's kernels run. So after a few passes
the next is recorded, and from then on replayed. Only the data layers still run from Python. A
batch that the recording does not fit, by its shapes or its labels, runs layer by layer.
"""

import contextlib
import gc
import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from ibsync.caffe.layers.base import Layer, Premise
from ibsync.caffe.net import Net, Pass

log = logging.getLogger("ibsync")

_PLAIN_PASSES = 2  # In which cuDNN chooses its kernels, and the layers show what they need.


def enter_gpu(device: torch.device) -> None:
    """Call before building a net. CUDA cannot record the default stream."""
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream(device))


class Replayer:
    def __init__(self, net: Net) -> None:
        self.replays = 0
        self._net = net
        self._passes = 0
        self._is_prepared = False
        self._inputs: dict[str, Tensor] = {}  # Where the recordings read the batch.
        self._premises: list[tuple[str, Premise]] = []  # For the input of each name.
        # By whether it adds to the gradients: a graph, and the tensors that it overwrites.
        self._recordings: dict[bool, tuple[torch.cuda.CUDAGraph, Pass]] = {}
        self._drawing: list[Layer] = []

    def run(self, batch: int, *, accumulate: bool) -> Pass:
        """As the net's `forward` and `backward`. The tops are good until the next call."""
        inputs = self._net.read(batch)
        if not self._fits(inputs):
            result = self._compute(batch, inputs, accumulate)
            self._passes += 1
            if self._passes == _PLAIN_PASSES:
                self._prepare(inputs)
            return result
        for name, place in self._inputs.items():
            place.copy_(inputs[name])
        if accumulate not in self._recordings:
            self._recordings[accumulate] = self._record(batch, inputs, accumulate)
        graph, result = self._recordings[accumulate]
        for layer in self._drawing:
            layer.generator()
        graph.replay()
        self.replays += 1
        return result._replace(loss=result.loss.clone())

    def _compute(self, batch: int, inputs: Mapping[str, Tensor], accumulate: bool) -> Pass:
        result = self._net.forward(batch, inputs)
        self._net.backward(result.loss, accumulate=accumulate)
        return Pass(result.loss.detach(), {name: top.detach() for name, top in result.tops.items()})

    def _fits(self, inputs: Mapping[str, Tensor]) -> bool:
        known = self._net.context.host_copy
        return (
            self._is_prepared
            and all(inputs[name].shape == place.shape for name, place in self._inputs.items())
            and all(
                (values := known(inputs[name])) is not None and holds(values)
                for name, holds in self._premises
            )
        )

    def _prepare(self, inputs: Mapping[str, Tensor]) -> None:
        """Take the pass that has just run as the model for the recordings."""
        if obstacle := self._find_obstacle():
            log.info("The net runs layer by layer, and not as a CUDA graph: %s", obstacle)
            return
        log.info("The net runs as a CUDA graph")
        net = self._net
        names = {each.data_ptr(): name for name, each in inputs.items()}
        self._premises = [(names[address], holds) for address, holds in net.context.premises]
        self._inputs = {name: torch.empty_like(each) for name, each in inputs.items()}
        layers = (node.layer for node in net.nodes if node not in net.sources)
        self._drawing = [layer for layer in layers if layer.draws]
        self._is_prepared = True

    def _find_obstacle(self) -> str | None:
        net, device = self._net, self._net.context.device
        if torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
            return "it is on the default stream"
        if net.debug_info:
            return "debug_info is set"
        for node in net.nodes:
            if node.layer.needs_host and node not in net.sources:
                return f'layer "{node.layer.name}" needs the host'
        # A graph keeps its memory, so tests and other passes need as much again.
        room_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        if 2 * torch.cuda.max_memory_allocated(device) > room_bytes:
            return "it takes over half of the GPU's memory"
        return None

    def _record(
        self, batch: int, inputs: Mapping[str, Tensor], accumulate: bool
    ) -> tuple[torch.cuda.CUDAGraph, Pass]:
        context, graph = self._net.context, torch.cuda.CUDAGraph()
        for name, place in self._inputs.items():
            if (values := context.host_copy(inputs[name])) is not None:
                context.uploads[place.data_ptr()] = place, place._version, values
        for layer in self._drawing:
            graph.register_generator_state(layer.generator())
        pool = next((other.pool() for other, _ in self._recordings.values()), None)
        stream = torch.cuda.current_stream(context.device)
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # Freeing another graph would spoil the recording.
                gc.disable()
                stack.callback(gc.enable)
            # Other threads go on meanwhile, with merges and with the data.
            stack.enter_context(torch.cuda.graph(graph, pool, stream, "thread_local"))
            return graph, self._compute(batch, self._inputs, accumulate)
