"""What `IBSync` keeps in step, as one flat float32 array that the exchange may write to."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from ibsync.errors import InputError
from ibsync.sync.exchange import Weights


class Target(Protocol):
    weights: Weights
    averaged: Sequence[tuple[int, int]]
    description: Mapping[str, str]


class ArrayTarget:
    """A numpy array, which is used in place."""

    averaged = ()

    def __init__(self, array: object) -> None:
        if not isinstance(array, np.ndarray):
            raise InputError(f"IBSync takes a float32 numpy array, not a {type(array).__name__}.")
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
        if not np.isfinite(array).all():
            raise InputError("The array holds values that are not finite. Initialise all of it.")
        self.weights = np.asarray(array).ravel(order="K")
        order = "" if array.flags.c_contiguous else " in Fortran order"
        self.description = {"the array's shape": f"{array.shape}{order}"}
