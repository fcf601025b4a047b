"""A Caffe net as a `torch.nn.Module`."""

import dataclasses
import inspect
import keyword
import os
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def _with_signature(module: "CaffeModule") -> Callable[..., Any]:
    """Return a `forward` whose signature lists the inputs of the module's own net.

    torch's exporters match `dynamic_shapes` and `dynamic_axes` against that signature.
    """

    def forward(self: CaffeModule, /, *positional: Tensor, **named: Tensor) -> Any:
        return CaffeModule.forward(self, *positional, **named)

    names = ["self", *module.inputs]
    if len(set(names)) < len(names) or not all(map(_is_argument_name, names)):
        names[1:] = (f"input_{index}" for index in range(len(module.inputs)))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    return types.MethodType(forward, module)


def _is_argument_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


class CaffeModule(nn.Module):
    """A Caffe net as a torch module.

    Takes `inputs` by position or by name. Returns a tensor, or a dict of several `outputs`.
    """

    def __init__(self, net: Net, outputs: Sequence[str]) -> None:
        super().__init__()
        self._net = net
        sources = (layer.param for layer in net.layers if layer.param.type == "Input")
        self.inputs = tuple(name for param in sources for name in param.top)
        self.outputs = tuple(outputs)
        self.params = nn.ModuleDict()
        """As in pycaffe, `params["conv1"][0]` is a layer's first blob."""
        tensors = {blob: _own_tensor(blob) for blob in net.parameters.blobs}
        for layer in net.layers:
            if layer.blobs:
                key = layer.name.replace(".", "_") or "_"
                while hasattr(self.params, key):  # The name of an earlier layer, or of a method.
                    key += "_"
                self.params[key] = _Blobs([tensors[net.parameters.owner[b]] for b in layer.blobs])
        net.weights = torch.empty(0)
        self._bind(self._tensors())
        self._prepare_export()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["forward"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._prepare_export()

    def _prepare_export(self) -> None:
        """Set what is bound to this object, and so cannot be copied to another."""
        vars(self)["forward"] = _with_signature(self)
        self._key = tracing.register(self._run_traced)

    def forward(self, /, *positional: Tensor, **named: Tensor) -> Tensor | dict[str, Tensor]:
        given = dict(zip(self.inputs, positional, strict=False))
        given.update(named)
        if len(positional) + len(named) != len(self.inputs) or set(given) != set(self.inputs):
            message = f"takes one tensor for each of: {', '.join(self.inputs)}."
            raise InputError(printable(f"{self._net.spec.path} {message}"))
        values, tensors = [given[name] for name in self.inputs], self._tensors()
        if torch.compiler.is_dynamo_compiling():
            from ibsync.caffe.net import dynamo

            if dynamo.is_exporting():
                return self._name(dynamo.call(self._key, values, tensors))
        return self._name(
            (self._run_traced if tracing.is_tracing() else self._run)(values, tensors)
        )

    def _name(self, tops: list[Tensor]) -> Tensor | dict[str, Tensor]:
        return tops[0] if len(tops) == 1 else dict(zip(self.outputs, tops, strict=True))

    def _run_traced(self, values: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        with tracing.traced(self._net):
            return self._run(values, tensors)

    def _run(self, values: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        self._bind(tensors)
        context = self._net.context
        inputs = {name: _as_tensor(value) for name, value in zip(self.inputs, values, strict=True)}
        like = tensors[0] if tensors else [*inputs.values(), torch.empty(0)][0]
        # To Caffe's layers, labels and indices are floating-point numbers too.
        dtype = like.dtype if like.is_floating_point() else torch.float32
        inputs = {n: x if x.is_floating_point() else x.to(dtype) for n, x in inputs.items()}
        context.device = like.device
        if self.training and not context.tracing:
            context.seed = _draw_seed()
        for layer in self._net.layers:
            layer.training = self.training
        with printable_errors():
            tops = self._net.forward(0, inputs, keep=self.outputs).tops
        return [tops[name] for name in self.outputs]

    def extra_repr(self) -> str:
        return f"{self._net.spec.name!r}, inputs={self.inputs}, outputs={self.outputs}"

    def _tensors(self) -> list[Tensor]:
        """Return the tensor of each blob of each layer, which `to` and the like may replace."""
        layers: Iterable[Any] = self.params.values()
        return [tensor for held in layers for tensor in held.tensors()]

    def _bind(self, tensors: Sequence[Tensor]) -> None:
        blobs = (blob for layer in self._net.layers for blob in layer.blobs)
        for blob, tensor in zip(blobs, tensors, strict=True):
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
        return self.tensors()[index]

    def tensors(self) -> list[Tensor]:
        return [getattr(self, str(index)) for index in range(self._count)]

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
