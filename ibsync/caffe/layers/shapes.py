"""Layers that rearrange values without computing any."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@register("Concat")
class Concat(Layer):
    bottom_count = (1, MANY)
    takes_bfloat16 = True

    def configure(self) -> None:
        settings = self.param.concat_param
        if settings.HasField("axis") and settings.HasField("concat_dim"):
            raise self.error("has both axis and its older name concat_dim. Keep axis.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        settings, first = self.param.concat_param, bottoms[0]
        chosen = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
        self._axis = axis = self.axis(chosen, first)
        for name, shape in zip(self.param.bottom, bottoms, strict=True):
            if len(shape) != len(first) or _resized(shape, axis, first[axis]) != first:
                raise self.error(
                    f'cannot join "{self.param.bottom[0]}" ({format_shape(first)}) and "{name}" '
                    f"({format_shape(shape)}). They may differ only on axis {axis}."
                )
        return [_resized(first, axis, sum(shape[axis] for shape in bottoms))]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self.context.tracing:
            return [torch.cat(list(bottoms), self._axis)]
        return [_join(bottoms, self._axis)]


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate. torch gives channels-last only if every part is; here one is enough."""
    if parts[0].dim() > 2 and any(part.stride(1) == 1 < part.shape[1] for part in parts):
        moved_axis = {0: 0, 1: -1}.get(axis, axis - 1)
        return torch.cat([part.movedim(1, -1) for part in parts], moved_axis).movedim(-1, 1)
    return torch.cat(list(parts), axis)


@register("Slice")
class Slice(Layer):
    top_count = (1, MANY)

    def configure(self) -> None:
        settings, tops = self.param.slice_param, len(self.param.top)
        if settings.HasField("axis") and settings.HasField("slice_dim"):
            raise self.error("has both axis and its older name slice_dim. Keep axis.")
        if len(settings.slice_point) not in (0, tops - 1):
            raise self.error(
                f"has {len(settings.slice_point)} slice_point for {tops} tops. Give one fewer "
                "than tops, or none for equal parts."
            )

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        settings, shape, tops = self.param.slice_param, bottoms[0], len(self.param.top)
        chosen = settings.slice_dim if settings.HasField("slice_dim") else settings.axis
        self._axis = axis = self.axis(chosen, shape)
        if settings.slice_point:
            edges = [0, *settings.slice_point, shape[axis]]
            self._sizes = [end - start for start, end in itertools.pairwise(edges)]
            if min(self._sizes) < 1:
                raise self.error(
                    f"has slice_point {edges[1:-1]}. They must rise, from above 0 to below "
                    f"{shape[axis]}, the size of axis {axis}."
                )
        elif shape[axis] % tops:
            raise self.error(
                f"cannot cut axis {axis} of {format_shape(shape)} into {tops} equal parts. "
                "Set slice_point."
            )
        else:
            self._sizes = [shape[axis] // tops] * tops
        return [_resized(shape, axis, size) for size in self._sizes]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return list(bottoms[0].split(self._sizes, self._axis))


@register("Split")
class Split(Layer):
    top_count = (1, MANY)
    takes_bfloat16 = True

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return [bottoms[0]] * len(self.param.top)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [bottoms[0]] * len(self.param.top)


@register("Silence")
class Silence(Layer):
    """Reads its bottoms, which keeps them out of the log."""

    bottom_count = (1, MANY)
    top_count = (0, 0)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return []


@register("Crop")
class Crop(Layer):
    """Cuts the first bottom down to the second one's sizes, from `axis` on."""

    bottom_count = (2, 2)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        (shape, wanted), settings = bottoms, self.param.crop_param
        axis = self.axis(settings.axis, shape)
        offsets, count = list(settings.offset) or [0], len(shape) - axis
        if len(offsets) not in (1, count):
            raise self.error(f"has {len(offsets)} offset for {count} axes. Give 1 or {count}.")
        offsets *= count // len(offsets)
        self._window = (slice(None),) * axis + tuple(
            slice(offset, offset + size)
            for offset, size in zip(offsets, wanted[axis:], strict=False)
        )
        if len(wanted) != len(shape) or any(
            part.stop > size for part, size in zip(self._window[axis:], shape[axis:], strict=True)
        ):
            raise self.error(
                f"cannot crop {format_shape(shape)} to {format_shape(wanted)} from axis {axis} at "
                f"offset {offsets}. The second bottom must have as many axes, and fit in the first."
            )
        return [shape[:axis] + wanted[axis:]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [bottoms[0][self._window]]


@register("Reshape")
class Reshape(Layer):
    """Replaces `num_axes` axes from `axis` on. A size of 0 is copied, and one of -1 worked out."""

    def configure(self) -> None:
        sizes = list(self.param.reshape_param.shape.dim)
        if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
            raise self.error(f"has shape {sizes}. One size may be -1, and no other negative.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape, settings = bottoms[0], self.param.reshape_param
        # This axis is a gap between axes, so -1 is the place after the last.
        start = settings.axis if settings.axis >= 0 else len(shape) + 1 + settings.axis
        end = len(shape) if settings.num_axes == -1 else start + settings.num_axes
        if not 0 <= start <= end <= len(shape):
            raise self.error(
                f"has axis {settings.axis} and num_axes {settings.num_axes}, which do not lie "
                f"within its bottom of {format_shape(shape)}."
            )
        if 0 in settings.shape.dim[len(shape) - start :]:
            raise self.error(f"has a size of 0 where {format_shape(shape)} has no axis to copy.")
        middle = [size or shape[start + index] for index, size in enumerate(settings.shape.dim)]
        top = [*shape[:start], *middle, *shape[end:]]
        if -1 in top:
            top[top.index(-1)] = math.prod(shape) // max(-math.prod(top), 1)
        if math.prod(top) != math.prod(shape):
            raise self.error(
                f"cannot give the {math.prod(shape)} values of {format_shape(shape)} the shape "
                f"{format_shape([*shape[:start], *middle, *shape[end:]])}."
            )
        self._top_shape = tuple(top)
        return [self._top_shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [bottoms[0].reshape(self._top_shape)]


@register("Flatten")
class Flatten(Layer):
    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape, settings = bottoms[0], self.param.flatten_param
        start = self.axis(settings.axis, shape)
        end = self.axis(settings.end_axis, shape, "end_axis") + 1
        if end < start:
            raise self.error(f"has end_axis {settings.end_axis} before its axis {settings.axis}.")
        self._top_shape = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
        return [self._top_shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [bottoms[0].reshape(self._top_shape)]


@register("Tile")
class Tile(Layer):
    def configure(self) -> None:
        if self.param.tile_param.tiles < 1:
            raise self.error("needs tile_param { tiles: ... } of at least 1.")

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        shape, settings = bottoms[0], self.param.tile_param
        self._axis = self.axis(settings.axis, shape)
        return [_resized(shape, self._axis, shape[self._axis] * settings.tiles)]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, axis, tiles = bottoms[0], self._axis, self.param.tile_param.tiles
        if self.context.tracing:
            return [x.repeat(_resized((1,) * x.dim(), axis, tiles))]
        if x.shape[axis] == 1:  # The usual use, as a broadcast, needs no copy.
            return [x.expand(_resized(tuple(x.shape), axis, tiles))]
        order = sorted(range(x.dim()), key=x.stride, reverse=True)  # The top is stored as x is.
        top = x.permute(order).repeat([tiles if each == axis else 1 for each in order])
        return [top.movedim(list(range(x.dim())), order)]
