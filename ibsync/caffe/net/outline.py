"""The shapes and sizes in a net, as far as they are known without its data.

Where images of unknown size come in, the net is tried on two very different sizes. What comes out
the same both times does not depend on the data.
"""

import contextlib
from collections.abc import Iterator

from ibsync.caffe.formats.netspec import NetSpec
from ibsync.caffe.net.graph import Node, Top
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops import memory
from ibsync.caffe.ops.blob import Shape
from ibsync.errors import InputError
from ibsync.text import printable

_STAND_INS = ((6, 384, 384), (12, 1024, 1024))  # Channels that groups and slices can divide.
_UNKNOWN = "?"


class Outline:
    """A table of a net's layers. Raises `InputError` for a fault that no data could mend."""

    def __init__(self, spec: NetSpec) -> None:
        self.net = Net(spec, shapes_only=True)
        with contextlib.closing(self.net):
            self.net.infer_shapes()
        self._is_whole = all(node.layer.bottom_shapes is not None for node in self.net.nodes)
        trials = (self.net, self.net) if self._is_whole else _try_stand_ins(spec)
        self._pairs = list(zip(trials[0].nodes, trials[1].nodes, strict=True))

    def lines(self, weight_copies: int) -> Iterator[str]:
        rows, counts, seen = [("Layer", "Type", "Parameters", "Tops")], [], set[str]()
        for first, second in self._pairs:
            layer, count = first.layer, _parameters(first, seen)
            if count != _parameters(second, seen):
                count = None
            shown = _UNKNOWN if count is None else f"{count:,}" if count else ""
            if count == 0 and seen.intersection(spec.name for spec in layer.param.param):
                shown = "shared"
            seen.update(spec.name for spec in layer.param.param if spec.name)
            tops = ", ".join(map(_show_top, first.tops, second.tops))
            rows.append((printable(layer.name), layer.param.type, shown, tops))
            counts.append(count)
        widths = [min(max(len(row[column]) for row in rows), 40) for column in range(3)]
        for name, kind, shown, tops in rows:
            yield f"  {name:{widths[0]}}  {kind:{widths[1]}}  {shown:>{widths[2]}}  {tops}".rstrip()
        total = f"{'at least ' * (None in counts)}{sum(filter(None, counts)):,} parameters"
        needed = f"about {memory.format_bytes(self.net.memory_bytes(weight_copies))} of memory"
        yield f"{len(counts):,} layers, {total}, {needed if self._is_whole else 'memory unknown'}"
        for error in self.net.context.missing:
            yield f"Not checked: {error}"
        if any(layer.guessed_shapes for layer in self.net.layers):
            yield "The images' shape is assumed from the data layer's settings."


def _try_stand_ins(spec: NetSpec) -> tuple[Net, Net]:
    small, large = (Net(spec, shapes_only=True, stand_in=shape) for shape in _STAND_INS)
    nets, errors = (small, large), []
    for net in nets:
        try:
            net.infer_shapes()
        except InputError as error:
            errors.append(error)
        finally:
            net.close()
    if len(errors) == 2 and str(errors[0]) == str(errors[1]):
        for first, second in zip(nets[0].nodes, nets[1].nodes, strict=True):
            if str(errors[0]).startswith(f"{first.layer.spec.label} ") and (
                first.layer.bottom_shapes is not None or _bottoms(first) == _bottoms(second)
            ):
                raise errors[0]
    return nets


def _bottoms(node: Node) -> list[Shape | None]:
    return [bottom.shape for bottom in node.bottoms]


def _parameters(node: Node, shared: set[str]) -> int | None:
    """Count the learnt values that no earlier layer has."""
    layer = node.layer
    if layer.bottom_shapes is None:
        return None
    borrowed = {index for index, spec in enumerate(layer.param.param) if spec.name in shared}
    blobs = (blob for index, blob in enumerate(layer.blobs) if index not in borrowed)
    return sum(blob.size for blob in blobs if not blob.statistic)


def _show_top(first: Top, second: Top) -> str:
    name = first.name or "loss"
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return f"{name}: {_UNKNOWN}"
    sizes = [str(a) if a == b else _UNKNOWN for a, b in zip(first.shape, second.shape, strict=True)]
    return f"{name}: {' x '.join(sizes) or 'scalar'}"
