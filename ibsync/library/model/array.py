"""numpy arrays that stand for a model. Needs no torch."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from ibsync.errors import InputError


def unsupported_model(model: object) -> InputError:
    return InputError(
        "IBSync takes a torch module, a tensor, a list of tensors, a CuPy array or a float32 numpy "
        f"array. This {type(model).__name__} is none of them."
    )


def describe_array(array: object) -> dict[str, str]:
    """Return what must be the same on all ranks. Raises if the array cannot be trained."""
    if not isinstance(array, np.ndarray):
        raise unsupported_model(array)
    if array.dtype != np.float32:
        raise InputError(
            f"The array is of {array.dtype}, and IBSync needs float32. "
            "Convert it with array.astype(numpy.float32), and train that one."
        )
    if not (array.flags.writeable and array.flags.aligned and array.flags.forc):
        raise InputError(
            "IBSync changes the array in place, so it must be writeable and contiguous. "
            "Train array.copy() instead."
        )
    if not array.size:
        raise InputError("IBSync was given no weights. The array is empty.")
    if not np.isfinite(array).all():
        raise InputError("The array holds values that are not finite. Initialise all of it.")
    order = "" if array.flags.c_contiguous else " in Fortran order"
    return {"the array's shape": f"{array.shape}{order}"}


def sparse_zeros(count: int) -> NDArray[np.float32]:
    """Zeros that take memory only in the small pages that are written."""
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel has no huge pages.
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32)
