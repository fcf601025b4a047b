"""The base class of layers. A new type is one subclass with one decorator, in any module here:

    @register("Bias")
    class Bias(Layer):
        def setup(self, bottoms):
            self.bias = self.add_blob(bottoms[0][1:2], self.param.bias_param.filler)

        def forward(self, bottoms):
            return [bottoms[0] + self.bias.data[:, None, None]]

The net calls, in this order:

1. `configure()`, to check settings. No shape is known, and no file may be read.
2. `setup(shapes)`, once, to declare blobs with `add_blob`.
3. `reshape(shapes)`, to check the bottoms and give the tops' shapes. It is called again before
   any `forward` whose bottoms have other shapes than the last.
4. `forward(tensors)`, for each batch. Backward is autograd's; where Caffe's gradient is not the
   true one, write a `torch.autograd.Function`.

`ibsync check` stops after 3, so up to there blobs have no values and nothing large is made. A
layer that cannot tell its shapes without a file that is absent raises `MissingFileError`.

Ground rules:

- Every tensor is float32, labels too, on `context.device`. A loss has shape `()`.
  Under mixed precision, a layer that sets `takes_bfloat16` may get and give bfloat16.
- Strides are arbitrary (images are mostly channels-last): use `reshape`, not `view`.
- Leave bottoms unmodified unless `may_overwrite` is set. In-place layers only rebind a name.
- The net applies `loss_weight`, `propagate_down`, `lr_mult` and the sharing of blobs.
- While `context.tracing`, use only plain torch functions, and take sizes from `shape`, not `len`.
- Random numbers come from `generator()` or `rng()`, so that any solver can run any batch.
- What must outlive a batch goes, detached, into `state`, which snapshots keep.
- Refuse bad input with `raise self.error("has ...")`.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import files, fillers
from ibsync.caffe.formats.files import MissingFileError
from ibsync.caffe.formats.netspec import LayerSpec
from ibsync.caffe.ops.blob import Blob, Shape, format_shape
from ibsync.errors import InputError

__all__ = [
    "MANY",
    "REGISTRY",
    "Blob",
    "Context",
    "Layer",
    "LossLayer",
    "MissingFileError",
    "Shape",
    "format_shape",
    "register",
]

MANY = sys.maxsize
REGISTRY: dict[str, type[Layer]] = {}
_LayerT = TypeVar("_LayerT", bound="Layer")


def register(*names: str) -> Callable[[type[_LayerT]], type[_LayerT]]:
    """Make a class the implementation of these values of a layer's `type`."""

    def add(cls: type[_LayerT]) -> type[_LayerT]:
        REGISTRY.update(dict.fromkeys(names, cls))
        return cls

    return add


@dataclass
class Context:
    """What the layers of one net have in common."""

    device: torch.device
    seed: int
    folder: Path
    """Of the net's file: where relative paths are tried after the working folder."""
    shapes_only: bool = False
    """True under `ibsync check`: no `forward` will follow."""
    on_progress: Callable[[], None] | None = None
    """To be called during work that may take far longer than a batch, to show that it advances."""
    batch: int = 0
    """The number of the batch being computed."""
    missing: list[MissingFileError] = field(default_factory=list)
    """The files that `ibsync check` went on without."""
    stand_in: Shape | None = None
    """The shape that `ibsync check` tries for images of which the net tells nothing."""
    native: bool = False
    """Whether the CPU kernels may be used, which torch can neither move, cast nor trace."""
    tracing: bool = False
    """Whether torch records this pass. Sizes may then be symbols, and values cannot be read."""
    runs_ahead: bool = False
    """Whether the host queues a step before the device has done the last, and so must not wait."""
    mixed_precision: bool = False
    """Whether matrix products and convolutions are in bfloat16. Blobs stay float32."""
    uploads: dict[int, tuple[Tensor, int, NDArray[np.float32]]] = field(default_factory=dict)
    """Then: this batch's data by its address, with the tensor's version and the host's copy."""

    def narrowed(self, tensor: Tensor) -> Tensor:
        """An operand of a matrix product or a convolution, in the net's precision."""
        return tensor.bfloat16() if self.mixed_precision else tensor

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.float() if self.mixed_precision else tensor

    def upload(self, array: NDArray[np.float32]) -> Tensor:
        tensor = torch.from_numpy(array)
        if not self.runs_ahead:
            return tensor.to(self.device)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        self.uploads[tensor.data_ptr()] = tensor, tensor._version, array
        return tensor

    def host_copy(self, tensor: Tensor) -> NDArray[np.float32] | None:
        """The values, in some order, of data that no layer has changed."""
        if self.uploads and (found := self.uploads.get(tensor.data_ptr())):
            _, version, array = found
            if (tensor._version, tensor.numel()) == (version, array.size):
                return array
        return None


class Layer:
    """One layer of one net. See the module's docstring."""

    bottom_count: tuple[int, int] = (1, 1)
    """The fewest and the most bottoms; `MANY` for no limit. `configure` may change it."""
    top_count: tuple[int, int] = (1, 1)
    is_loss: bool = False
    """If so, the first top has loss weight 1 by default, and need not be named."""
    top_is_scratch: bool = False
    """The top is a new tensor that backward does not read, so the next layer may overwrite it."""
    takes_bfloat16: bool = False
    """If not, the net converts bottoms of that type to float32."""
    guessed_shapes: bool = False
    """Under `ibsync check`: the data is absent, and the settings stood in for it."""

    def __init__(self, spec: LayerSpec, context: Context) -> None:
        self.spec = spec
        self.param = spec.param
        self.name = spec.param.name
        self.context = context
        self.training = spec.param.phase == caffe_pb2.TRAIN
        self.blobs: list[Blob] = []
        self.state: dict[str, Tensor] = {}
        self.producers: list[Layer] = []
        """The layer that made each bottom."""
        self.bottom_shapes: Sequence[Shape] | None = None
        """What the net last passed to `reshape`."""
        self.may_overwrite = False
        """Nothing else needs the first bottom's values, so `forward` may work in place."""

    def configure(self) -> None:
        """Check the settings that depend on no shape and no file."""

    def setup(self, bottoms: Sequence[Shape]) -> None:
        """Declare blobs, in Caffe's order and with Caffe's shapes."""

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        """Return the tops' shapes, or refuse the bottoms'. By default, that of the first bottom.

        If the shapes depend on values, give the largest. Tops beyond those named are ignored.
        """
        return [bottoms[0]]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Return the tops."""
        raise NotImplementedError

    def prefetch(self, batches: Sequence[int]) -> None:
        """Start loading the batches that come next, in this order."""

    def close(self) -> None:
        """Release threads and files. May be called at any stage, and twice."""

    def describe_sample(self, index: int) -> str:
        """Name a sample of the current batch, for an error message."""
        return f'sample {index} from layer "{self.name}"'

    def add_blob(
        self,
        shape: Sequence[int],
        filler: caffe_pb2.FillerParameter | float = 0.0,
        *,
        statistic: bool = False,
        channels_last: bool = False,
    ) -> Blob:
        """Declare the next blob. A number as `filler` is a constant. Read `.data` in `forward`.

        A `statistic` is not learnt: `forward` updates it in place, and solvers average it.
        """
        if not isinstance(filler, caffe_pb2.FillerParameter):
            filler = caffe_pb2.FillerParameter(value=filler)
        if problem := fillers.find_problem(filler, tuple(shape)):
            raise self.error(problem)
        name = f'blob {len(self.blobs)} of layer "{self.name}"'
        self.blobs.append(Blob(name, tuple(shape), filler, statistic, channels_last))
        return self.blobs[-1]

    def error(self, problem: str) -> InputError:
        """Return an error that reads `net.prototxt:41: layer "fc8" <problem>`."""
        return InputError(f"{self.spec.label} {problem}")

    def axis(self, axis: int, shape: Sequence[int], field: str = "axis") -> int:
        """Return the index of an axis that may be counted from the end."""
        if not -len(shape) <= axis < len(shape):
            raise self.error(
                f"has {field} {axis}, but its bottom of shape {format_shape(shape)} has only "
                f"{len(shape)} axes."
            )
        return axis % len(shape)

    def find_file(self, name: str, field: str) -> Path:
        """Return the file that a field names, or raise `MissingFileError`."""
        return files.find(name, self.context.folder, f"{self.spec.label} has {field}")

    def derive_seed(self, *purpose: int | str) -> int:
        """Return 63 bits that depend only on the job's seed, this layer and the arguments."""
        key = (self.context.seed, self.training, self.name, self.spec.index, purpose)
        return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little") >> 1

    def generator(self) -> torch.Generator | None:
        """Return torch's random stream for this layer and batch. A trace uses the default one."""
        if self.context.tracing:
            return None
        seed = self.derive_seed(self.context.batch)
        return torch.Generator(self.context.device).manual_seed(seed)

    def rng(self, *purpose: int | str) -> np.random.Generator:
        """Return numpy's random stream for this layer and batch, or for another `purpose`."""
        return np.random.default_rng(self.derive_seed(*(purpose or (self.context.batch,))))

    def class_indices(self, labels: Tensor, classes: int, ignore: int | None = None) -> Tensor:
        """Return the second bottom's labels as int64, refusing any that is not a class.

        Fractions are dropped, as in Caffe. Labels equal to `ignore` are returned as they are.
        """
        if self.context.tracing:
            return labels.long()
        whole = labels.detach().trunc()
        if (known := self.context.host_copy(labels)) is not None:
            known = np.trunc(known)
            if (((known >= 0) & (known < classes)) | (known == ignore)).all():
                return whole.long()
        valid = (whole >= 0) & (whole < classes)
        if ignore is not None:
            valid |= whole == ignore
        if not valid.all():
            first = int((~valid).reshape(-1).nonzero()[0])
            rows = self.bottom_shapes[1][0] if self.bottom_shapes and self.bottom_shapes[1] else 1
            sample = self.producers[1].describe_sample(first * rows // labels.numel())
            raise self.error(
                f'gets {classes} outputs from layer "{self.producers[0].name}", but {sample} has '
                f"label {float(labels.reshape(-1)[first]):g}. Labels must be 0 to {classes - 1}; "
                "raise num_output or set ignore_label."
            )
        return whole.long()

    def check_connections(self) -> None:
        """Refuse a wrong number of bottoms or tops."""
        tops = max(len(self.param.top), int(self.is_loss))
        for kind, count, (low, high) in (
            ("bottom", len(self.param.bottom), self.bottom_count),
            ("top", tops, self.top_count),
        ):
            if not low <= count <= high:
                wanted = f"at least {low}" if high == MANY else f"{low} to {high}"
                raise self.error(
                    f"has {count} {kind}{'s' * (count != 1)}, but a layer of type "
                    f"{self.param.type} takes {low if low == high else wanted}."
                )


class LossLayer(Layer):
    """Takes predictions and targets, and gives one number."""

    bottom_count = (2, 2)
    is_loss = True

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        if bottoms[0][:1] != bottoms[1][:1]:
            raise self.error(
                f"has bottoms of shapes {format_shape(bottoms[0])} and {format_shape(bottoms[1])}. "
                "Their first axes must be equal."
            )
        return [()]

    @property
    def ignore_label(self) -> int | None:
        settings = self.param.loss_param
        return settings.ignore_label if settings.HasField("ignore_label") else None

    def normalizer(
        self,
        outer: int,
        inner: int,
        valid: Tensor | int,
        default: int = caffe_pb2.LossParameter.VALID,
    ) -> Tensor | int:
        """Return what `loss_param` says to divide the summed loss by."""
        settings, modes = self.param.loss_param, caffe_pb2.LossParameter
        mode = default
        if settings.HasField("normalization"):
            mode = settings.normalization
        elif settings.HasField("normalize"):
            mode = modes.VALID if settings.normalize else modes.BATCH_SIZE
        if mode == modes.VALID:
            return valid.clamp(min=1) if isinstance(valid, Tensor) else max(valid, 1)
        if mode == modes.NONE:
            return 1
        return max(outer * inner if mode == modes.FULL else outer, 1)
