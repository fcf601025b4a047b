"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ibsync.caffe.layers.base import MANY, Layer, Shape, format_shape, register
from ibsync.caffe.ops import kernels, winograd

# Beyond so many values in an image and its maps, a group of them no longer stays in cache.
_MAX_VALUES_IN_LANES = 40_000


class Windowed(Layer):
    """Reads the kernel, stride, padding and dilation of `convolution_param`."""

    def configure(self) -> None:
        self.settings = settings = self.param.convolution_param
        present = {field.name for field, _ in settings.ListFields()}
        self._given = {"dilation": list(settings.dilation) or [1]}
        self._is_planar = False
        for stem, field, default in (
            ("kernel", "kernel_size", 0),
            ("stride", "stride", 1),
            ("pad", "pad", 0),
        ):
            values = list(getattr(settings, field))
            if present & {f"{stem}_h", f"{stem}_w"}:
                if values:
                    raise self.error(f"has both {field} and {stem}_h or {stem}_w. Keep one form.")
                values = [getattr(settings, f"{stem}_h"), getattr(settings, f"{stem}_w")]
                self._is_planar = True
            self._given[field] = values or [default]
        for field, values in self._given.items():
            if field != "pad" and 0 in values:
                raise self.error(f"needs a {field} of at least 1 for each axis.")

    def setup(self, bottoms: Sequence[Shape]) -> None:
        self._axis = self.axis(self.settings.axis, bottoms[0])
        self.channels = bottoms[0][self._axis]
        axes = len(bottoms[0]) - self._axis - 1
        for field, values in self._given.items():
            if len(values) not in (1, axes) or (self._is_planar and axes != 2):
                raise self.error(
                    f"has a bottom of {format_shape(bottoms[0])}, with {axes} spatial axes. Give "
                    f"{field} once or once for each; the _h and _w forms need exactly two."
                )
        self.kernel, self.stride, self.pad, self.dilation = (
            [self._given[field][axis % len(self._given[field])] for axis in range(axes)]
            for field in ("kernel_size", "stride", "pad", "dilation")
        )
        self.reach = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    def top_shape(self, bottom: Shape, channels: int, *, transposed: bool = False) -> Shape:
        if len(bottom) != self._axis + 1 + len(self.kernel) or bottom[self._axis] != self.channels:
            raise self.error(
                f"was set up for {self.channels} channels, but got {format_shape(bottom)}."
            )
        axes = list(zip(bottom[self._axis + 1 :], self.reach, self.stride, self.pad, strict=True))
        # Caffe rounds towards 0, so a kernel may pass the padded image by less than a stride.
        self.overhang = [
            0 if transposed else max(reach - size - 2 * pad, 0) for size, reach, _, pad in axes
        ]
        sizes = [
            stride * (size - 1) + reach - 2 * pad
            if transposed
            else (size + 2 * pad + overhang - reach) // stride + (1 if overhang < stride else 0)
            for (size, reach, stride, pad), overhang in zip(axes, self.overhang, strict=True)
        ]
        if min(sizes, default=1) < 1:
            raise self.error(
                f"has a kernel of {format_shape(self.reach)} and padding of "
                f"{format_shape(self.pad)}, which leave nothing of a bottom of "
                f"{format_shape(bottom)}. Use a larger input or a smaller kernel."
            )
        return (*bottom[: self._axis], channels, *sizes)

    def samples(self, bottom: Tensor) -> Tensor:
        """Join the axes before the channels into one."""
        return bottom if self._axis == 1 else bottom.reshape(-1, *bottom.shape[self._axis :])

    def taps(self, counts: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """Yield, for each place in the kernel, the part of the padded image that it meets."""
        for tap in itertools.product(*map(range, self.kernel)):
            axes = zip(tap, self.dilation, self.stride, counts, strict=True)
            yield (
                slice(None),
                slice(None),
                *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, d, s, count in axes),
            )

    def padded(self, samples: Tensor, sign: int = 1) -> Tensor:
        """Add the padding, or with a sign of -1 cut it off."""
        axes = zip(reversed(self.pad), reversed(self.overhang), strict=True)
        edges = [sign * edge for pad, overhang in axes for edge in (pad, pad + overhang)]
        return functional.pad(samples, edges)

    def columns(self, samples: Tensor, counts: Sequence[int]) -> Tensor:
        """Return samples x channels x kernel places x output places."""
        padded = self.padded(samples)
        return torch.stack([padded[tap] for tap in self.taps(counts)], 2)


@register("Im2col")
class Im2col(Windowed):
    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        self._top = self.top_shape(bottoms[0], self.channels * math.prod(self.kernel))
        return [self._top]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        counts = self._top[self._axis + 1 :]
        return [self.columns(self.samples(bottoms[0]), counts).reshape(self._top)]


@register("Convolution")
class Convolution(Windowed):
    bottom_count = top_count = (1, MANY)
    top_is_scratch = takes_bfloat16 = True
    transposed = False

    def configure(self) -> None:
        super().configure()
        outputs, self.groups = self.settings.num_output, self.settings.group
        if not outputs:
            raise self.error("needs convolution_param { num_output: ... } of at least 1.")
        if not self.groups or outputs % self.groups:
            raise self.error(f"has group {self.groups}, which must divide num_output {outputs}.")
        if len(self.param.bottom) != len(self.param.top):
            raise self.error("needs as many tops as bottoms.")

    def setup(self, bottoms: Sequence[Shape]) -> None:
        super().setup(bottoms)
        settings = self.settings
        if self.channels % self.groups:
            raise self.error(
                f"has group {self.groups}, which must divide its {self.channels} input channels."
            )
        rows, columns = settings.num_output, self.channels
        if self.transposed:
            rows, columns = columns, rows
        shape = (rows, columns // self.groups, *self.kernel)
        self.add_blob(shape, settings.weight_filler, channels_last=len(self.kernel) == 2)
        if settings.bias_term:
            self.add_blob((settings.num_output,), settings.bias_filler)

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if any(each != bottoms[0] for each in bottoms[1:]):
            raise self.error(
                f"needs equal bottoms, not {' and '.join(map(format_shape, bottoms))}."
            )
        self._top = self.top_shape(bottoms[0], self.settings.num_output, transposed=self.transposed)
        return [self._top] * len(bottoms)

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self.suits_lanes(bottoms[0]):
            return [self.convolve_in_lanes(bottom, None, self._top[2:]) for bottom in bottoms]
        narrowed = self.context.narrowed
        weight = narrowed(self.blobs[0].data)
        bias = narrowed(self.blobs[1].data) if self.settings.bias_term else None
        if self._suits_winograd():
            return [winograd.convolve(x, weight, bias, self.groups, (*self.pad,)) for x in bottoms]
        convolve = self._convolve if self._suits_torch(bottoms[0]) else self._convolve_by_columns
        tops = [convolve(self.samples(narrowed(bottom)), weight, bias) for bottom in bottoms]
        return tops if self._axis == 1 else [top.reshape(self._top) for top in tops]

    def suits_lanes(self, images: Tensor) -> bool:
        """Tell whether the native kernel applies, and beats torch's: see convolution.h."""
        lanes, count = kernels.LANES, images.shape[0]
        if not (self.context.native and lanes and self._axis == 1 and self.dilation == [1, 1]):
            return False
        groups = -(-count // lanes)
        return (
            not self.transposed
            and not any(self.overhang)
            and not self._suits_winograd()
            and self.groups == 1
            and min(self.channels, self.settings.num_output) < 64
            and bool(self.channels % 16 or self.settings.num_output % 16)
            and math.prod(images.shape[1:]) + math.prod(self._top[1:]) <= _MAX_VALUES_IN_LANES
            and count >= 0.75 * groups * lanes
            and 2 * groups >= torch.get_num_threads()
        )

    def convolve_in_lanes(
        self, images: Tensor, pooling: kernels.Window | None, sizes: Shape
    ) -> Tensor:
        window = kernels.Window(tuple(self.kernel), tuple(self.stride), tuple(self.pad))
        bias = self.blobs[1].data if self.settings.bias_term else None
        return kernels.convolve(images, self.blobs[0].data, bias, window, pooling, sizes)

    def _suits_winograd(self) -> bool:
        return (
            self.context.native
            and self.settings.engine != self.settings.CAFFE
            and not self.transposed
            and (self._axis, self.stride, self.dilation) == (1, [1, 1], [1, 1])
            and winograd.pays(self.blobs[0].shape, self.groups, self._top)
        )

    def _suits_torch(self, bottom: Tensor) -> bool:
        if not 1 <= len(self.kernel) <= 3 or any(self.overhang):
            return False
        if self.context.tracing:  # Its images are not made channels-last.
            return True
        # Two faults of oneDNN 3.12 with channels-last images. With a strided kernel of one pixel
        # and few channels it writes beyond its scratch memory (oneDNN's issue 6035), and a strided
        # kernel that fits once into a row can give wrong values.
        is_narrow = min(self.channels, self.settings.num_output) < 16 * self.groups
        overruns = is_narrow and max(self.kernel) == 1 and max(self.stride) > 1
        fits_once = self.stride[-1] > 1 and 1 in (bottom.shape[-1], self._top[-1])
        return not (bottom.is_cpu and (overruns or fits_once))

    def _convolve(self, samples: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # oneDNN can crash where a window lies wholly in the padding, so it never sees such padding.
        apart = any(pad >= kernel for pad, kernel in zip(self.pad, self.kernel, strict=True))
        apart &= samples.is_cpu
        if apart and not self.transposed:
            samples = self.padded(samples)
        if len(self.kernel) == 2 and not self.context.tracing:
            samples = samples.contiguous(memory_format=torch.channels_last)
        zeros = [0] * len(self.kernel)
        geometry = self.stride, zeros if apart else self.pad, self.dilation
        top = torch.convolution(
            samples, weight, bias, *geometry, self.transposed, zeros, self.groups
        )
        return self.padded(top, -1) if apart and self.transposed else top

    def _convolve_by_columns(self, samples: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Slower than torch's convolution, but for any number of axes."""
        count, outputs = samples.shape[0], self.settings.num_output
        sizes = self._top[self._axis + 1 :]
        matrices = weight.reshape(self.groups, weight.shape[0] // self.groups, -1)
        if self.transposed:
            grouped = samples.reshape(count, self.groups, self.channels // self.groups, -1)
            columns = (matrices.mT @ grouped).reshape(count, outputs, -1, *samples.shape[2:])
            edges = zip(sizes, self.pad, strict=True)
            top = samples.new_zeros(count, outputs, *(size + 2 * pad for size, pad in edges))
            for index, tap in enumerate(self.taps(samples.shape[2:])):
                top[tap] += columns[:, :, index]
            top = self.padded(top, -1)
        else:
            columns = self.columns(samples, sizes).reshape(count, self.groups, -1, math.prod(sizes))
            top = (matrices @ columns).reshape(count, outputs, *sizes)
        return top if bias is None else top + bias.reshape(-1, *[1] * len(sizes))


@register("Deconvolution")
class Deconvolution(Convolution):
    transposed = True
