"""A net as it will run: upgraded, cut down to one phase, level and set of stages, and connected."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import Message

from ibsync.caffe import caffe_pb2
from ibsync.caffe.caffe_pb2 import LayerParameter, NetParameter, NetState, NetStateRule
from ibsync.caffe.formats import fillers, forks, prototxt, upgrade
from ibsync.errors import InputError
from ibsync.text import printable

MAX_LAYERS = 100_000


@dataclass(frozen=True)
class LayerSpec:
    """A layer's settings, and its place in the file."""

    param: LayerParameter
    where: str
    """`file:line`."""
    index: int
    """The position in the file, among the layers of all phases."""

    @property
    def label(self) -> str:
        return printable(f'{self.where}: layer "{self.param.name}"')


@dataclass(frozen=True)
class NetSpec:
    """The layers of a net in one phase, level and set of stages."""

    name: str
    path: Path
    layers: tuple[LayerSpec, ...]
    force_backward: bool = False
    debug_info: bool = False


class NetFile:
    """All the layers of a net's file, in the current syntax."""

    def __init__(self, param: NetParameter, source: prototxt.Source) -> None:
        self.param, self.path = param, source.path
        if len(param.layer) + len(param.layers) > MAX_LAYERS:
            raise InputError(f"{self.path} has more than {MAX_LAYERS} layers, the limit.")
        field = "layers" if param.layers else "layer"
        origins = upgrade.upgrade_layers(param, lambda index: source.where(field, index))
        self.layers = [
            LayerSpec(layer, source.where(field, origin), origin)
            for layer, origin in zip(param.layer, origins, strict=True)
        ]
        if param.input:
            self.layers.insert(0, _input_layer(param, source.where("input")))

    @classmethod
    def read(cls, path: Path) -> "NetFile":
        param = NetParameter()
        return cls(param, prototxt.read(path, param))

    def select(self, state: NetState) -> NetSpec:
        """Return the net that the layers' rules leave in this state."""
        chosen = []
        for layer in self.layers:
            if _is_included(layer, state):
                param = LayerParameter(phase=state.phase)
                param.MergeFrom(layer.param)
                chosen.append(LayerSpec(param, layer.where, layer.index))
        phase = caffe_pb2.Phase.Name(state.phase)
        described = f"phase {phase}, level {state.level} and stages [{', '.join(state.stage)}]"
        if not chosen:
            raise InputError(f"{self.path} has no layer for {described}.")
        self._check_bottoms(chosen, described)
        for layer in chosen:
            _check_settings(layer)
        net = self.param
        return NetSpec(net.name, self.path, tuple(chosen), net.force_backward, net.debug_info)

    def _check_bottoms(self, chosen: Sequence[LayerSpec], state: str) -> None:
        made: dict[str, LayerSpec] = {}
        for layer in chosen:
            for name in layer.param.bottom:
                if name not in made:
                    hint = forks.suggest(name, list(made))
                    if any(name in other.param.top for other in self.layers):
                        hint = " Check the order of the layers, and their include rules."
                    raise InputError(
                        f'{layer.label} has bottom "{name}", which no earlier layer makes with '
                        f"{state}.{hint}"
                    )
            for name in layer.param.top:
                if name in made and name not in layer.param.bottom:
                    raise InputError(
                        f'{layer.label} has top "{name}", which layer "{made[name].param.name}" '
                        f"({made[name].where}) makes too with {state}. Rename one of them."
                    )
                made[name] = layer


def load_net(
    path: str | Path, *, train: bool = False, stages: Sequence[str] = (), level: int = 0
) -> NetSpec:
    """Read a net by itself, as `caffe test` does."""
    net = NetFile.read(Path(path))
    phase = caffe_pb2.TRAIN if train else caffe_pb2.TEST
    return net.select(NetState(phase=phase, level=level, stage=[*net.param.state.stage, *stages]))


def _input_layer(net: NetParameter, where: str) -> LayerSpec:
    """Turn the net's own `input` fields into an Input layer."""
    layer = LayerParameter(name="input", type="Input", top=net.input)
    layer.input_param.shape.extend(net.input_shape)
    for start in range(0, len(net.input_dim), 4):
        layer.input_param.shape.add(dim=net.input_dim[start : start + 4])
    if len(layer.input_param.shape) != len(net.input) or len(net.input_dim) % 4:
        raise InputError(f"{where}: each input needs one input_shape, or four input_dim.")
    return LayerSpec(layer, where, -1)


def _is_included(layer: LayerSpec, state: NetState) -> bool:
    if layer.param.include and layer.param.exclude:
        raise InputError(f"{layer.label} has both include and exclude rules. Keep one kind.")
    if layer.param.include:
        return any(_meets(rule, state) for rule in layer.param.include)
    return not any(_meets(rule, state) for rule in layer.param.exclude)


def _meets(rule: NetStateRule, state: NetState) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _check_settings(layer: LayerSpec) -> None:
    """Check what all types of layer have in common."""
    param = layer.param
    if param.propagate_down and len(param.propagate_down) != len(param.bottom):
        raise InputError(f"{layer.label} needs one propagate_down for each bottom, or none.")
    if param.loss_weight and len(param.loss_weight) != max(len(param.top), 1):
        raise InputError(f"{layer.label} needs one loss_weight for each top, or none.")
    if not param.IsInitialized():  # No other fields are required.
        raise InputError(f"{layer.label} needs both min and max in its clip_param.")
    for name, value in _walk(param):
        if isinstance(value, float) and math.isnan(value):
            raise InputError(f"{layer.label} has {name} nan. Give it a number.")
        if isinstance(value, caffe_pb2.FillerParameter) and (why := fillers.find_problem(value)):
            raise InputError(f"{layer.label} {why}")


def _walk(message: Message) -> Iterator[tuple[str, object]]:
    """Yield every value that is set, at any depth."""
    for field, value in message.ListFields():
        if field.name != "blobs":
            for each in value if hasattr(value, "extend") else [value]:
                yield field.name, each
                if isinstance(each, Message):
                    yield from _walk(each)
