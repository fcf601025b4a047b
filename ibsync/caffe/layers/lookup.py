"""Layers that pick rows: of their own weights (Embed, Parameter) or of a batch."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register


def _indices(layer: Layer, values: Tensor, count: int, counted: str) -> Tensor:
    """Return values as int64, refusing those out of range. Fractions are dropped, as in Caffe."""
    if layer.context.tracing:
        return values.long()
    whole = values.detach().trunc()
    wrong = ~((whole >= 0) & (whole < count))
    if wrong.any():
        raise layer.error(
            f'got the index {float(whole[wrong][0]):g} from layer "{layer.producers[-1].name}". '
            f"Indices must be 0 to {count - 1}, since {counted} is {count}."
        )
    return whole.long()


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    if x.dim() > 2 and x.stride(1) == 1:  # Keeps channels last.
        return x.movedim(1, -1).index_select(0, indices).movedim(-1, 1)
    return x.index_select(0, indices)


@register("Embed")
class Embed(Layer):
    def configure(self) -> None:
        self.settings = self.param.embed_param
        if not (self.settings.input_dim and self.settings.num_output):
            raise self.error("needs embed_param { input_dim: ... num_output: ... }, both above 0.")

    def setup(self, bottoms: Sequence[Shape]) -> None:
        settings = self.settings
        self.add_blob((settings.input_dim, settings.num_output), settings.weight_filler)
        if settings.bias_term:
            self.add_blob((settings.num_output,), settings.bias_filler)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return [(*bottoms[0], self.settings.num_output)]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        indices = _indices(self, bottoms[0], self.settings.input_dim, "input_dim")
        top = functional.embedding(indices, self.blobs[0].data)
        return [top + self.blobs[1].data if self.settings.bias_term else top]


@register("Parameter")
class Parameter(Layer):
    """Gives its blob, which starts as zeros, as its top."""

    bottom_count = (0, 0)

    def setup(self, bottoms: Sequence[Shape]) -> None:
        shape = tuple(self.param.parameter_param.shape.dim)
        if min(shape, default=1) < 1:
            raise self.error(f"has shape {format_shape(shape)}. Each size must be at least 1.")
        self.add_blob(shape)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        return [self.blobs[0].shape]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        # A copy, so that a logged value is the one from before the update.
        return [self.blobs[0].data.clone()]


@register("Filter")
class Filter(Layer):
    """Keeps the samples for which the last bottom is not 0."""

    def configure(self) -> None:
        self.bottom_count = (2, MANY)
        self.top_count = (len(self.param.bottom) - 1,) * 2

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        *shapes, selector = bottoms
        for shape in shapes:
            if not shape or shape[:1] != selector[:1] or math.prod(selector[1:]) != 1:
                raise self.error(
                    f"needs one value in its last bottom ({format_shape(selector)}) for each "
                    f"sample of {format_shape(shape)}."
                )
        return shapes

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        kept = bottoms[-1].reshape(-1).nonzero().reshape(-1)
        return [_rows(bottom, kept) for bottom in bottoms[:-1]]


@register("BatchReindex")
class BatchReindex(Layer):
    """Makes a batch of the first bottom's samples that the second one lists."""

    bottom_count = (2, 2)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if not bottoms[0] or len(bottoms[1]) != 1:
            raise self.error(
                f"needs a batch and a list of indices with one axis, not "
                f"{format_shape(bottoms[0])} and {format_shape(bottoms[1])}."
            )
        return [bottoms[1] + bottoms[0][1:]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        x, indices = bottoms
        return [_rows(x, _indices(self, indices, x.shape[0], "the size of the batch"))]
