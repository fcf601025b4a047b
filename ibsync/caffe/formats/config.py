"""Reads a solver and its nets, and refuses what cannot work. Needs no data and no torch."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_encoding, text_format
from google.protobuf.message import Message

from ibsync.caffe import caffe_pb2
from ibsync.caffe.caffe_pb2 import LayerParameter, NetState, SolverParameter
from ibsync.caffe.formats import files, forks, prototxt, rates
from ibsync.caffe.formats.netspec import NetFile, NetSpec
from ibsync.errors import InputError

log = logging.getLogger("ibsync")

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
_TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
# Fields that may differ between the machines of one job. The nets are compared layer by layer.
_LOCAL_FIELDS = {*_TRAIN_NET_FIELDS, "test_net", "test_net_param", "weights"}
_LOCAL_FIELDS |= {"snapshot_prefix", "solver_mode", "device_id"}
_PATH_FIELDS = ("source", "mean_file", "root_folder", "file_name")


@dataclass(frozen=True)
class SolverConfig:
    """A checked solver file, with its nets."""

    path: Path
    param: SolverParameter
    """With overrides applied, and `solver_type` turned into `type`."""
    train_net: NetSpec
    test_nets: tuple[NetSpec, ...]
    snapshot_prefix: str

    @property
    def name(self) -> str:
        return self.train_net.name

    def rate(self, iteration: int) -> float:
        return rates.rate(self.param, iteration)

    def describe(self) -> dict[str, str]:
        """Return what must be equal on all ranks of a job."""
        described = {}
        for field in self.param.DESCRIPTOR.fields:
            if field.name not in _LOCAL_FIELDS:
                value = getattr(self.param, field.name)
                each = value if hasattr(value, "extend") else [value]
                described[field.name] = ", ".join(map(_show, each)) or "none"
        for layer in self.train_net.layers:
            key = f'layer "{layer.param.name}"'
            described[key] = _shorten(described.get(key, "") + _show_layer(layer.param))
        for index, net in enumerate(self.test_nets):
            text = "".join(_show_layer(layer.param) for layer in net.layers)
            described[f"test net {index}"] = _shorten(text)
        return described


def load_solver(
    path: str | Path,
    *,
    overrides: Sequence[str] = (),
    stages: Sequence[str] = (),
    level: int = 0,
    on_misplaced_net: Callable[[str], None] | None = None,
) -> SolverConfig:
    """Read a solver. `overrides` are `FIELD=VALUE`; `stages` and `level` are the train net's.

    A net that is not where the solver says is an error. But if a file of its name lies beside the
    solver and `on_misplaced_net` is given, that is told so, and that file is read.
    """
    path, param = Path(path), SolverParameter()
    source = prototxt.read(path, param)
    reader = _Reader(param, source, {_override(param, each): each for each in overrides})
    reader.on_misplaced_net = on_misplaced_net
    reader.upgrade_type()
    reader.check_numbers()
    reader.check_update()
    reader.check_policy()
    if param.train_state.level not in (0, level):
        log.warning("As in Caffe, train_state's level is replaced by --level, which is %d", level)
    param.train_state.level = level
    param.train_state.stage.extend(stages)
    prefix = param.snapshot_prefix
    if not prefix:
        prefix = str(path.with_suffix(""))
    elif prefix.endswith("/") or os.path.isdir(prefix):  # noqa: PTH112 (never raises)
        prefix = str(Path(prefix) / path.stem)
    return SolverConfig(path, param, reader.train_net(), reader.test_nets(), prefix)


class _Reader:
    """Checks one solver, and knows where each of its fields was set."""

    def __init__(
        self, param: SolverParameter, source: prototxt.Source, overrides: dict[str, str]
    ) -> None:
        self.param, self.source, self.overrides = param, source, overrides
        self._nets: dict[tuple[str, int], NetFile] = {}
        self.on_misplaced_net: Callable[[str], None] | None = None

    def where(self, field: str, index: int = 0) -> str:
        if field in self.overrides:
            return f"--set {self.overrides[field]}"
        return self.source.where(field, index)

    def require(self, holds: object, field: str, problem: str) -> None:
        if not holds:
            raise InputError(f"{self.where(field)}: {field} {problem}")

    def upgrade_type(self) -> None:
        param = self.param
        if param.HasField("solver_type") and "type" not in self.overrides:
            both = param.HasField("type") and "solver_type" not in self.overrides
            self.require(not both, "solver_type", "is the old form of type. Keep only type.")
            param.type = SOLVER_TYPES[param.solver_type]
        param.ClearField("solver_type")

    def check_numbers(self) -> None:
        param = self.param
        for field, value in param.ListFields():
            if isinstance(value, float) and field.name != "clip_gradients":
                self.require(math.isfinite(value), field.name, f"is {value}. It must be finite.")
        lowest = dict.fromkeys(("max_iter", "display", "snapshot", "test_interval"), 0)
        lowest |= {"base_lr": 0, "delta": 0, "weight_decay": 0, "iter_size": 1, "average_loss": 1}
        for name, low in lowest.items():
            value = getattr(param, name)
            self.require(value >= low, name, f"is {value:g}. It must be at least {low}.")
        self.require(min(param.test_iter, default=1) > 0, "test_iter", "must be at least 1.")
        self.require(not math.isnan(param.clip_gradients), "clip_gradients", "must be a number.")
        self.require(
            "\\" not in param.snapshot_prefix and param.snapshot_prefix.isprintable(),
            "snapshot_prefix",
            "seems to be written with backslashes; separate folders with / instead.",
        )

    def check_update(self) -> None:
        param = self.param
        self.require_one_of("type", SOLVER_TYPES)
        self.require_one_of("regularization_type", ("L1", "L2"))
        if param.type in ("AdaGrad", "RMSProp"):
            self.require(not param.momentum, "momentum", f"is not for {param.type}. Remove it.")
        fractions = {"RMSProp": ["rms_decay"], "Adam": ["momentum2"]}.get(param.type, [])
        for name in ("momentum", *fractions):
            value = getattr(param, name)
            self.require(0 <= value < 1, name, f"is {value:g}. It must be at least 0 and below 1.")

    def check_policy(self) -> None:
        param, policy = self.param, self.param.lr_policy
        self.require_one_of("lr_policy", list(rates.POLICY_FIELDS))
        for name in rates.POLICY_FIELDS[policy]:
            if policy != "multistep" or param.stepvalue:
                given = name in {field.name for field, _ in param.ListFields()}
                self.require(given, name, f'is needed by lr_policy "{policy}". Add it.')
        if policy == "step":
            self.require(param.stepsize > 0, "stepsize", "must be at least 1.")
        if policy in ("step", "multistep", "exp", "inv"):
            self.require(param.gamma >= 0, "gamma", f'must not be negative with "{policy}".')
        if policy == "poly":
            self.require(param.power >= 0, "power", 'must not be negative with "poly".')

    def require_one_of(self, field: str, known: Sequence[str]) -> None:
        value = getattr(self.param, field)
        shown = f'"{value}"' if value else "not set"
        hint = f"Use one of {', '.join(known)}.{forks.suggest_spelling(value, known)}"
        self.require(value in known, field, f"is {shown}. {hint}")

    def train_net(self) -> NetSpec:
        present = {field.name for field, _ in self.param.ListFields()}
        given = [name for name in _TRAIN_NET_FIELDS if name in present]
        if not given:
            raise InputError(f'{self.source.path} names no net. Add net: "<the net\'s file>".')
        self.require(len(given) == 1, given[-1], f"and {given[0]} both name the net. Keep one.")
        return self._select(given[0], 0, caffe_pb2.TRAIN, self.param.train_state)

    def test_nets(self) -> tuple[NetSpec, ...]:
        param, count = self.param, len(self.param.test_iter)
        nets = [("test_net_param", index) for index in range(len(param.test_net_param))]
        nets += [("test_net", index) for index in range(len(param.test_net))]
        if param.HasField("net") or param.HasField("net_param"):
            nets += [("net" if param.HasField("net") else "net_param", 0)] * (count - len(nets))
        self.require(
            len(nets) == count,
            "test_iter",
            f"is given {count} times for {len(nets)} test nets. Give it once for each.",
        )
        self.require(
            len(param.test_state) in (0, count),
            "test_state",
            "must be given once for each test_iter, or not at all.",
        )
        if not param.test_interval and "test_interval" in self.overrides:
            return ()
        self.require(
            param.test_interval or not nets,
            "test_interval",
            "must be at least 1 where there is a test_iter. To skip tests, remove test_iter.",
        )
        states = list(param.test_state) or [NetState()] * count
        return tuple(
            self._select(*net, caffe_pb2.TEST, state)
            for net, state in zip(nets, states, strict=True)
        )

    def _select(
        self, field: str, index: int, phase: "caffe_pb2.Phase.ValueType", extra: NetState
    ) -> NetSpec:
        if (field, index) not in self._nets:
            value = getattr(self.param, field)
            value = value[index] if field.startswith("test_") else value
            if isinstance(value, str):
                net = NetFile.read(self._find_net(value, field, index))
            else:
                net = NetFile(value, self.source.inside(field, index))
            self._nets[field, index] = net
        net = self._nets[field, index]
        state = NetState(phase=phase)
        state.MergeFrom(net.param.state)
        state.MergeFrom(extra)
        return net.select(state)

    def _find_net(self, name: str, field: str, index: int) -> Path:
        folder, where = self.source.path.parent, self.where(field, index)
        try:
            return files.find(name, folder, f"{where}: the solver has {field}")
        except files.MissingFileError as error:
            beside = folder / Path(name).name
            if not os.path.isfile(beside):  # noqa: PTH113 (never raises)
                raise
            advice = f"run from the folder that the path starts in, or use --set {field}={beside}"
            if self.on_misplaced_net is None:
                raise InputError(f"{error} If it means {beside}, {advice}.") from None
            self.on_misplaced_net(
                f'{where}: "{name}" is not found from here, so {beside} is taken for it. To train, '
                f"{advice}."
            )
            return beside


def _override(param: SolverParameter, override: str) -> str:
    """Apply one `FIELD=VALUE`, and return the field. Lists are replaced; no value clears."""
    name, equals, value = (each.strip() for each in override.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f'--set {override}: write FIELD=VALUE, as in "--set base_lr=0.01".')
    field = param.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        known = list(param.DESCRIPTOR.fields_by_name)
        raise InputError(f"--set {override}: {forks.explain_field(name, 'a solver', known)}")
    param.ClearField(name)  # type: ignore[arg-type]
    is_list = hasattr(getattr(param, name), "extend")
    if value and field.type == field.TYPE_STRING and value[0] not in "\"'[":
        each = value.split(",") if is_list else [value]
        value = ", ".join(f'"{text_encoding.CEscape(os.fsencode(x), False)}"' for x in each)
    if value:
        try:
            listed = f"[{value}]" if is_list and value[0] != "[" else value
            text_format.Parse(f"{name}: {listed}", param)
        except text_format.ParseError as error:
            raise InputError(f"--set {override}: {prototxt.explain(error, param)}") from None
    return name


def _show(value: object) -> str:
    if isinstance(value, Message):
        return text_format.MessageToString(value, as_one_line=True)
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _show_layer(layer: LayerParameter) -> str:
    bare = LayerParameter()
    bare.CopyFrom(layer)
    for _, block in bare.ListFields():
        if isinstance(block, Message):
            for name in _PATH_FIELDS:
                if name in block.DESCRIPTOR.fields_by_name:
                    block.ClearField(name)
    return _show(bare)


def _shorten(text: str) -> str:
    return text if len(text) <= 400 else f"hash {hashlib.sha256(text.encode()).hexdigest()[:16]}"
