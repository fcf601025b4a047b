"""What `IBSync` keeps in step: an array here, and tensors in `torch_target`."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np

from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.sync.exchange import Context, Exchange, Weights
from ibsync.sync.merging import Manner
from ibsync.sync.settings import Settings


class Target(Protocol):
    floats: int

    @property
    def description(self) -> Mapping[str, str]:
        """Ranks whose descriptions differ do not start."""

    def first_weights(self) -> Weights: ...

    def open(
        self, buffer: _native.Buffer, settings: Settings, check: Callable[[], None], manner: Manner
    ) -> Context:
        """Take the job's weights."""

    def hook(self, step: Callable[[], None]) -> bool:
        """Have an optimizer call `step`. Return whether there is one."""

    def in_use(self, *, by_hand: bool) -> AbstractContextManager[None]:
        """Goes around each use of the context. `by_hand` is for one that is not the hook's."""

    def export_rest(self) -> bytes:
        """What is not merged, but is to be the leader's on all ranks at the end."""

    def import_rest(self, exported: bytes) -> None: ...
    def close(self) -> None: ...


def find_target(model: object, optimizer: object) -> Target:
    if isinstance(model, np.ndarray):
        if optimizer is not None:
            raise InputError("An optimizer goes with torch's tensors. With an array, call step().")
        return ArrayTarget(model)
    if "torch" not in sys.modules and "cupy" not in sys.modules:
        raise refusal(model)
    from ibsync.sync.torch_target import TorchTarget

    return TorchTarget(model, optimizer)


def refusal(model: object) -> InputError:
    return InputError(
        "IBSync takes a torch module, a tensor, a list of tensors, a CuPy array or a float32 numpy "
        f"array. This {type(model).__name__} is none of them."
    )


class ArrayTarget:
    """A numpy array, which is used in place."""

    def __init__(self, array: object) -> None:
        if not isinstance(array, np.ndarray):
            raise refusal(array)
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
        self.floats = array.size
        order = "" if array.flags.c_contiguous else " in Fortran order"
        self.description = {"the array's shape": f"{array.shape}{order}"}

    def first_weights(self) -> Weights:
        return self.weights

    def open(
        self, buffer: _native.Buffer, settings: Settings, check: Callable[[], None], manner: Manner
    ) -> Context:
        return Exchange(buffer, self.weights, settings, check, manner)

    def hook(self, step: Callable[[], None]) -> bool:
        return False

    def in_use(self, *, by_hand: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def export_rest(self) -> bytes:
        return b""

    def import_rest(self, exported: bytes) -> None:
        pass

    def close(self) -> None:
        pass
