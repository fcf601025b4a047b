"""Shows numpy arrays and torch tensors to the engine as flat, contiguous host memory."""

import functools
import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ibsync.errors import InputError

if TYPE_CHECKING:
    import torch

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_REALS = ["float16", "bfloat16", "float32", "float64"]
_NAMES = {np.dtype(name): name for name in [*_INTEGERS, *_REALS, "bool"] if name != "bfloat16"}

_OPERATIONS = ("sum", "mean", "min", "max", "prod", "and", "or", "xor")
_FOR_BOOLEANS = {"sum": "or", "max": "or", "prod": "and", "min": "and"}
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
# A mean is a sum first, which would overflow these.
_WIDER = {"float16": "float32"} | {name: "int64" for name in _INTEGERS if "64" not in name}
_MAX_COPIED_BYTES = 1 << 20

# True for a call during which its caller runs on, and so might resize a tensor of the call.
in_background: ContextVar[bool] = ContextVar("in_background", default=False)


def arithmetic(type_name: str, operation: str) -> tuple[str, str, str | None]:
    """The engine's type and operation for a reduction, and the type to convert to first, if any."""
    if operation not in _OPERATIONS:
        raise InputError(f"There is no operation {operation!r}. Use {', '.join(_OPERATIONS)}.")
    if type_name == "bool" and operation != "mean":
        return "uint8", _FOR_BOOLEANS.get(operation, operation), None
    if type_name in _COMPLEX_PARTS and operation in ("sum", "mean"):
        return _COMPLEX_PARTS[type_name], operation, None
    if type_name in _INTEGERS or (type_name in _REALS and operation not in ("and", "or", "xor")):
        wider = _WIDER.get(type_name) if operation == "mean" else None
        return wider or type_name, operation, wider
    raise InputError(f"Values of {type_name} have no {operation!r}. Convert them first.")


class Operand:
    """An array or a tensor, as flat host memory.

    `flat` is the data's own memory if that will do. If not, `store` copies it back.
    """

    __slots__ = ("_copy", "data", "flat", "type")
    _copy: Any
    flat: NDArray[Any]

    def __init__(self, data: Any, *, read: bool, written: bool) -> None:
        self.data = data
        self._copy = None
        if isinstance(data, np.ndarray):
            self.type = _NAMES.get(data.dtype) or _name_of_rare(data.dtype)
            flags = data.flags
            if written and not flags.writeable:
                raise InputError("The array is to hold the result, but is read-only. Give a copy.")
            if not flags.c_contiguous:
                self._copy = data = data.copy()
            self.flat = np.asarray(data).ravel()
        elif (module := sys.modules.get("torch")) and isinstance(data, module.Tensor):
            self.type = str(data.dtype).removeprefix("torch.")
            self.flat = self._flatten_tensor(data.detach(), read)
        else:
            raise InputError(
                f"Collectives take numpy arrays and torch tensors, not {type(data).__name__}. "
                "Wrap a number or a list in numpy.array()."
            )

    def _flatten_tensor(self, tensor: "torch.Tensor", read: bool) -> NDArray[Any]:
        import torch

        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise InputError("Collectives take dense tensors with plain values. Use to_dense().")
        check_storage(tensor)
        plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj()
        can_grow, background = tensor.untyped_storage().resizable(), in_background.get()
        # In the background a small tensor is copied, and `numpy` keeps a large one from growing.
        spared = can_grow and background and tensor.nbytes <= _MAX_COPIED_BYTES
        if not plain or tensor.is_neg() or spared:
            # torch keeps freed pinned memory for the next request, so this is cheap.
            self._copy = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
            tensor = self._copy.copy_(tensor) if read else self._copy
        if self.type == "bfloat16" or self.type.startswith("float8"):  # numpy has neither.
            tensor = tensor.view(torch.int16 if self.type == "bfloat16" else torch.uint8)
        return (view_as_numpy(tensor) if can_grow and not background else tensor.numpy()).ravel()

    def store(self) -> None:
        """Copy the result back into the data, if `flat` is a copy."""
        if self._copy is None:
            return
        if isinstance(self.data, np.ndarray):
            self.data[...] = self._copy
        elif self.data.shape != self._copy.shape:
            raise InputError(
                f"A tensor of shape {tuple(self._copy.shape)} was resized during a collective "
                "call, so it cannot take the result. Wait for the call first."
            )
        else:
            self.data.detach().copy_(self._copy)

    def make_like(self, shape: tuple[int, ...]) -> Any:
        """Return an empty array or tensor of the data's type, on its device."""
        if isinstance(self.data, np.ndarray):
            return np.empty(shape, self.data.dtype)
        return self.data.new_empty(shape)


class _TensorMemory:
    """Shows a tensor's memory to numpy, and keeps its storage alive."""

    def __init__(self, tensor: "torch.Tensor") -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
            "typestr": _numpy_type(tensor.dtype),
        }


def view_as_numpy(tensor: "torch.Tensor") -> NDArray[Any]:
    """Return a view of a detached CPU tensor, which must be dropped before user code runs again.

    `Tensor.numpy` would keep the tensor from ever growing, as a quantization observer's must.
    """
    return np.asarray(_TensorMemory(tensor)) if tensor.numel() else tensor.clone().numpy()


@functools.cache
def _numpy_type(dtype: "torch.dtype") -> str:
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype.str


def check_storage(tensor: "torch.Tensor", name: str = "A tensor") -> None:
    """Raise if reading a strided tensor would leave its storage."""
    if not (count := tensor.numel() if tensor.is_contiguous() else span(tensor)):
        return
    needed_bytes = (tensor.storage_offset() + count) * tensor.element_size()
    if tensor.untyped_storage().nbytes() < needed_bytes:
        raise InputError(
            f"{name} has no memory for its {tensor.numel()} values: its storage has been freed or "
            "shrunk. Resize the storage first."
        )


def span(tensor: "torch.Tensor") -> int:
    """Return how many elements of its storage lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)


def _name_of_rare(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject or dtype.kind in "mM":
        raise InputError(f"Arrays of {dtype} cannot be sent. Convert them to numbers.")
    return dtype.name if dtype.isnative else dtype.str
