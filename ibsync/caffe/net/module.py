"""A Caffe net as a `torch.nn.Module`."""

import contextlib
import dataclasses
import inspect
import keyword
import os
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ibsync.caffe.caffe_pb2 import LayerParameter
from ibsync.caffe.formats import forks
from ibsync.caffe.formats.netspec import LayerSpec, NetSpec, load_net
from ibsync.caffe.net import tracing
from ibsync.caffe.net import weights as weight_files
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops.blob import Blob, Shape
from ibsync.errors import InputError
from ibsync.text import printable, printable_errors

_NOT_PREDICTIONS = ("Accuracy", "HDF5Output", "Silence")


@printable_errors()
def load_caffe(
    prototxt: str | os.PathLike[str],
    caffemodel: str | os.PathLike[str] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    stages: Sequence[str] = (),
    level: int = 0,
) -> "CaffeModule":
    """Return a net's TEST phase as a torch module, on the CPU and in evaluation mode.

    The tops of the net's data layers become the module's arguments; `transform_param` is not
    applied to them. Without a `caffemodel`, the weights come from the fillers.

    `outputs` names the tops to return: by default those that nothing reads once losses and
    Accuracy layers are left out. `shapes` gives the shapes of inputs, where the net does not state
    them and its data is absent. `stages` and `level` choose layers as in Caffe.
    """
    whole = Net(load_net(Path(prototxt), stages=stages, level=level))
    names = [outputs] if isinstance(outputs, str) else list(outputs or _predictions(whole))
    for name in names:
        if name not in whole.tops:
            raise InputError(
                f'{prototxt} has no top "{name}".{forks.suggest(name, list(whole.tops))}'
            )
    if not names:
        raise InputError(f"{prototxt} predicts nothing. Name the tops to return with outputs=.")
    net = Net(_cut(whole, names, shapes or {}), seed=_draw_seed(), native=False)
    net.build(weight_copies=1)
    if caffemodel is not None and (fresh := weight_files.load(net, [Path(caffemodel)])):
        message = f"{caffemodel} has no weights for {', '.join(fresh)}: they are the fillers'."
        warnings.warn(printable(message), stacklevel=2)
    return CaffeModule(net, names).eval()


class _Forward:
    """Gives each module a `forward` whose signature lists the inputs of its own net.

    torch's exporters match `dynamic_shapes` and `dynamic_axes` against that signature.
    """

    def __get__(self, module: "CaffeModule | None", _: type) -> Callable[..., Any]:
        if module is None:
            return CaffeModule._forward

        def forward(self: CaffeModule, /, *positional: Tensor, **named: Tensor) -> Any:
            return self._forward(*positional, **named)

        names = ["self", *module.inputs]
        if len(set(names)) < len(names) or not all(map(_is_argument_name, names)):
            names[1:] = (f"input_{index}" for index in range(len(module.inputs)))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        vars(forward)["__signature__"] = signature
        return types.MethodType(forward, module)


def _is_argument_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


class CaffeModule(nn.Module):
    """A Caffe net as a torch module.

    Takes `inputs` by position or by name. Returns a tensor, or a dict of several `outputs`.
    """

    forward = _Forward()

    def __init__(self, net: Net, outputs: Sequence[str]) -> None:
        super().__init__()
        self._net = net
        sources = (layer.param for layer in net.layers if layer.param.type == "Input")
        self.inputs = tuple(name for param in sources for name in param.top)
        self.outputs = tuple(outputs)
        self.params = nn.ModuleDict()
        """As in pycaffe, `params["conv1"][0]` is a layer's first blob."""
        self._places: list[tuple[Blob, _Blobs, int]] = []
        tensors = {blob: _own_tensor(blob) for blob in net.parameters.blobs}
        for layer in net.layers:
            if layer.blobs:
                key = layer.name.replace(".", "_") or "_"
                while hasattr(self.params, key):  # The name of an earlier layer, or of a method.
                    key += "_"
                held = _Blobs([tensors[net.parameters.owner[blob]] for blob in layer.blobs])
                self.params[key] = held
                self._places += [(blob, held, index) for index, blob in enumerate(layer.blobs)]
        net.weights = torch.empty(0)
        self._bind()

    def _forward(self, /, *positional: Tensor, **named: Tensor) -> Tensor | dict[str, Tensor]:
        recording = tracing.traced(self._net) if tracing.is_tracing() else contextlib.nullcontext()
        with printable_errors(), recording:
            return self._run(positional, named)

    def _run(
        self, positional: Sequence[Tensor], named: dict[str, Tensor]
    ) -> Tensor | dict[str, Tensor]:
        given = dict(zip(self.inputs, positional, strict=False)) | named
        if len(positional) + len(named) != len(self.inputs) or given.keys() != set(self.inputs):
            raise InputError(
                f"{self._net.spec.path} takes one tensor for each of: {', '.join(self.inputs)}."
            )
        self._bind()
        context = self._net.context
        inputs = {name: _as_tensor(value) for name, value in given.items()}
        like = self._places[0][0].data if self._places else [*inputs.values(), torch.empty(0)][0]
        # To Caffe's layers, labels and indices are floating-point numbers too.
        dtype = like.dtype if like.is_floating_point() else torch.float32
        inputs = {n: x if x.is_floating_point() else x.to(dtype) for n, x in inputs.items()}
        context.device = like.device
        if self.training and not context.tracing:
            context.seed = _draw_seed()
        for layer in self._net.layers:
            layer.training = self.training
        tops = self._net.forward(0, inputs, keep=self.outputs).tops
        if len(self.outputs) == 1:
            return tops[self.outputs[0]]
        return {name: tops[name] for name in self.outputs}

    def extra_repr(self) -> str:
        return f"{self._net.spec.name!r}, inputs={self.inputs}, outputs={self.outputs}"

    def _bind(self) -> None:
        """Give the layers the module's tensors, which `to` and the like may have replaced."""
        for blob, held, index in self._places:
            tensor = held[index]
            blob.data = tensor.reshape(blob.shape) if blob.is_shared else tensor


class _Blobs(nn.Module):
    """One layer's weights as parameters, and its running statistics as buffers."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._count = len(tensors)
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(str(index), tensor)
            else:
                self.register_buffer(str(index), tensor)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        tensor: Tensor = getattr(self, str(range(self._count)[index]))
        return tensor

    def extra_repr(self) -> str:
        return ", ".join(str(tuple(self[index].shape)) for index in range(self._count))


def _as_tensor(value: object) -> Tensor:
    """A trace takes what `torch.as_tensor` returns for a constant."""
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _own_tensor(blob: Blob) -> Tensor:
    values = blob.data.clone(memory_format=torch.contiguous_format)
    return values if blob.statistic else nn.Parameter(values, requires_grad=blob.lr_mult != 0)


def _draw_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` decides fillers and dropout."""
    return int(torch.randint(2**62, (), device="cpu"))


def _is_data(layer: LayerSpec, net: NetSpec) -> bool:
    """Later DummyData layers are constants or noise within the net."""
    kind = layer.param.type
    is_inner = kind == "Parameter" or (kind == "DummyData" and layer is not net.layers[0])
    return not layer.param.bottom and not is_inner


def _predictions(net: Net) -> list[str]:
    kept = dict.fromkeys(
        node
        for node in net.nodes
        if not (node.layer.is_loss or node.layer.param.type in _NOT_PREDICTIONS)
        and not (node.layer.param.type == "Python" and any(node.layer.param.loss_weight))
    )
    return [
        top.name
        for node in kept
        if not _is_data(node.layer.spec, net.spec)
        for top in node.tops
        if not any(reader in kept for reader in top.readers)
    ]


def _cut(net: Net, outputs: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> NetSpec:
    """Keep the layers that the outputs need, with Input layers in place of data layers."""
    spec, needed, layers = net.spec, set(outputs), []
    inputs = [name for layer in spec.layers if _is_data(layer, spec) for name in layer.param.top]
    if unknown := shapes.keys() - inputs:
        raise InputError(
            f'shapes names "{unknown.pop()}", but the inputs of {spec.path} are: '
            f"{', '.join(inputs)}."
        )
    for layer in reversed(spec.layers):
        if names := [name for name in layer.param.top if name in needed]:
            needed = needed.difference(names).union(layer.param.bottom)
            layers.append(_as_input(layer, names, spec, shapes) if _is_data(layer, spec) else layer)
    return dataclasses.replace(spec, layers=tuple(reversed(layers)))


def _as_input(
    layer: LayerSpec, names: Sequence[str], net: NetSpec, shapes: Mapping[str, Sequence[int]]
) -> LayerSpec:
    found: dict[str, Shape | None] = {}
    if not shapes.keys() >= set(names):
        alone = Net(dataclasses.replace(net, layers=(layer,)), shapes_only=True)
        try:
            alone.infer_shapes()
        finally:
            alone.close()
        found = {name: top.shape for name, top in alone.tops.items()}
    param = LayerParameter(name=layer.param.name, type="Input", top=names)
    for name in names:
        if (shape := shapes.get(name, found.get(name))) is None:
            raise InputError(
                f'{layer.label} does not tell the shape of "{name}" without its data. Give it, '
                f'as in shapes={{"{name}": (1, 3, 32, 32)}}.'
            )
        param.input_param.shape.add(dim=shape)
    return dataclasses.replace(layer, param=param)
