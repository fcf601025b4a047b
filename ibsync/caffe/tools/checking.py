"""Tells whether a solver or a net can run, and what it consists of, without needing its data."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ibsync.caffe import caffe_pb2
from ibsync.caffe.caffe_pb2 import LayerParameter, NetParameter, NetState
from ibsync.caffe.formats import prototxt
from ibsync.caffe.formats.config import load_solver
from ibsync.caffe.formats.netspec import NetFile, NetSpec
from ibsync.caffe.net.net import Net
from ibsync.caffe.net.outline import Outline
from ibsync.caffe.solver.checks import require_extras, require_saveable
from ibsync.caffe.solver.update import history_rows
from ibsync.errors import InputError

_MAX_STAGE_SETS = 256

Say = Callable[[str], None]


def check(path: Path, say: Say, *, stages: Sequence[str] = (), level: int = 0) -> None:
    """Describe a file line by line. Raise `InputError` if it cannot run."""
    fields = prototxt.top_level_fields(path)
    if not fields:
        raise InputError(f"{path} holds neither a solver nor a net.")
    of_net, of_solver = (
        fields.intersection(kind.DESCRIPTOR.fields_by_name)
        for kind in (NetParameter, caffe_pb2.SolverParameter)
    )
    if len(of_net) > len(of_solver):
        _check_net(NetFile.read(path), say, stages, level)
    else:
        _check_solver(path, say, stages, level)


def _check_solver(path: Path, say: Say, stages: Sequence[str], level: int) -> None:
    config = load_solver(path, stages=stages, level=level, on_misplaced_net=say)
    require_extras(config)
    param = config.param
    say(
        f"Solver: {param.type} for {param.max_iter:,} iterations, with base_lr {param.base_lr:g} "
        f'and lr_policy "{param.lr_policy}"'
    )
    trained = _describe(config.train_net, "Train net", 2 + history_rows(param.type), say)
    if not trained.context.missing:
        require_saveable(config, trained)
    for index, spec in enumerate(config.test_nets):
        tested = _describe(spec, f"Test net {index}", 1, say)
        if not (trained.context.missing or tested.context.missing):
            tested.parameters.borrow(trained.layers)


def _check_net(file: NetFile, say: Say, stages: Sequence[str], level: int) -> None:
    """Check each phase that the file has data for."""
    sources = [layer.param for layer in file.layers if not layer.param.bottom]
    shown: list[int] = []
    for name, phase in caffe_pb2.Phase.items():
        if sources and all(_is_never_in(phase, source) for source in sources):
            continue
        state = NetState(phase=phase, level=level, stage=[*file.param.state.stage, *stages])
        spec, added = _select(file, state, may_add_stages=not stages)
        if shown == [layer.index for layer in spec.layers]:
            say("")
            say(f"Phase {name} has the same layers.")
            continue
        title = f"Phase {name}" + f", which needs stages such as {','.join(added)}" * bool(added)
        is_training = phase == caffe_pb2.TRAIN
        learns = is_training and any(x.loss_weight for node in Net(spec).nodes for x in node.tops)
        try:
            _describe(spec, title, 3 if learns else 1, say)
        except InputError as error:
            # A net for deployment runs in phase TEST, and programs resize its inputs at will.
            if not (is_training and _is_for_deployment(sources)):
                raise
            say("")
            say(f"Phase {name} cannot run with the inputs' sizes as they stand: {error}")
        else:
            shown = [layer.index for layer in spec.layers]


def _is_for_deployment(sources: Sequence[LayerParameter]) -> bool:
    return {each.type for each in sources if not _is_never_in(caffe_pb2.TEST, each)} == {"Input"}


def _is_never_in(phase: "caffe_pb2.Phase.ValueType", layer: LayerParameter) -> bool:
    if layer.include:
        return all(rule.HasField("phase") and rule.phase != phase for rule in layer.include)
    return caffe_pb2.NetStateRule(phase=phase) in layer.exclude


def _select(file: NetFile, state: NetState, may_add_stages: bool) -> tuple[NetSpec, Sequence[str]]:
    """Some nets hold together only with stages, which their solver gives. Find the fewest."""
    try:
        return file.select(state), ()
    except InputError:
        for added in itertools.islice(_stage_sets(file), _MAX_STAGE_SETS * may_add_stages):
            trial = NetState(stage=added)
            trial.MergeFrom(state)
            with contextlib.suppress(InputError):
                return file.select(trial), added
        raise


def _stage_sets(file: NetFile) -> Iterator[tuple[str, ...]]:
    rules = [rule for each in file.layers for rule in (*each.param.include, *each.param.exclude)]
    names = dict.fromkeys(name for rule in rules for name in (*rule.stage, *rule.not_stage))
    for size in range(1, len(names) + 1):
        yield from itertools.combinations(names, size)


def _describe(spec: NetSpec, title: str, weight_copies: int, say: Say) -> Net:
    outline = Outline(spec)
    say("")
    say(f"{title}: {spec.name or 'unnamed'}, in {spec.path}")
    for line in outline.lines(weight_copies):
        say(line)
    for layer in spec.layers:
        if layer.param.type == "MemoryData":
            say(
                f"{layer.label} is fed by a program: it runs in ibsync.load_caffe, not in ib-train."
            )
    outline.net.require_memory(weight_copies)
    return outline.net
