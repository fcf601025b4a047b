"""What `IBSync` keeps in step: an array here, and tensors in `torch_target`."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.library.async_mode.load_detector import WriteFinder
from ibsync.library.async_mode.weight_history import TensorSpan
from ibsync.library.model.array import describe_array
from ibsync.library.other_states import OtherStates
from ibsync.sync.merge.context import Context, HostContext, Weights
from ibsync.sync.merge.policy import Assignment, MergeOptions

if TYPE_CHECKING:
    from ibsync.library.async_mode.frozen import FrozenTensors


class StepObserver(Protocol):
    """Is told what the user's loop does to a target."""

    def sample_weights(self) -> bytes:
        """Some of the parameters' values. Empty if no other rank can ever join."""

    def before_step(self, optimizer: Any) -> None: ...
    def after_step(self, *, is_last: bool) -> None: ...
    def before_other_step(self, optimizer: Any) -> None:
        """An optimizer that was not given is about to step."""

    def take_writes_for_steps(self) -> None:
        """All since the last merge was the work of such an optimizer, which now takes over."""

    def loading(self) -> AbstractContextManager[set[int]]:
        """Goes around `load_state_dict`. Add to the set the tensors that it has written."""


class Target:
    """Weights of the user's. The methods that are not abstract do nothing for a bare array."""

    floats: int
    description: Mapping[str, str]  # Ranks whose descriptions differ do not start.
    tensors: Sequence[TensorSpan]  # Those that are merged.
    has_optimizer = False
    has_aligned_copies = False  # By `realign_copies`, since the last `open`.

    def choose_frozen(self, *, joinable: bool, exact: bool) -> "FrozenTensors | None":
        """Before each job: choose the tensors to keep out of the flat buffer.

        None are if the job is to be `exact`, since a first write to one loses its old values.
        """
        return None

    def thaw(self, tensors: Collection[int]) -> None:
        """Give these, which were frozen, the buffer's values, and merge them from now on."""

    @abstractmethod
    def first_weights(self) -> Weights: ...

    @abstractmethod
    def open(
        self,
        buffer: _native.Buffer,
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> Context:
        """Take the job's weights. A rank that has lost its job calls it again for the next."""

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Goes around each use of the context, and first finds where the weights lie now."""

    @abstractmethod
    def read(self, tensor: int) -> Weights:
        """A copy of a tensor's values, in the order of the flat buffer."""

    def moving(self) -> AbstractContextManager[None]:
        """Goes around all that changes the weights, so that an optimizer's copies follow."""
        return nullcontext()

    def export_copies(self) -> bytes:
        """Where the optimizers' copies lie beside the weights. It goes with their state."""
        return b""

    def realign_copies(self, exported: bytes) -> None:
        """Fit the optimizers' state, just loaded from another rank, to this rank's weights."""

    def hook(self, observer: StepObserver, others: OtherStates) -> None:
        """Tell the observer of steps and loads from now on."""

    @property
    def has_copies(self) -> bool:
        """Whether copies of the weights have been found, which move with the merges."""
        return False

    @property
    def needs_every_merge(self) -> bool:
        """Whether its steps must not share a merge."""
        return False

    def has_pulled(self) -> bool:
        """Whether a wrapper's slow weights have pulled the weights back since the last merge."""
        return False

    def before_step(self, optimizer: Any) -> None:
        """Check the optimizers, and begin a probe that has been planned."""

    def include(self, optimizer: Any) -> None:
        """Move the copies of the weights in an optimizer that was not given, too."""

    def after_step(self) -> None:
        """Look at what an optimizer's step has done."""

    def between_updates(self, *, after_step: bool, is_last: bool) -> AbstractContextManager[None]:
        """Goes around a merge at a call of the user's, so that it sees no probe."""
        return nullcontext()

    def plan_probe(self, tensor: int, step: float) -> None:
        """Have a later step show whether it overwrites this tensor, whose steps are so large."""

    def watch_writes(self, on_update: Callable[[], None]) -> WriteFinder | None:
        """After `open`: return what finds the writes between steps, if there is an optimizer.

        If not, `on_update` is called after each step of one that trains the model all the same.
        """
        return None

    def collect_resets(self) -> set[int]:
        """The running statistics that have been reset since the last call, to be measured anew."""
        return set()

    def invalidate_graphs(self) -> None:
        """Make an autograd graph fail that has saved the weights, which have changed since."""

    def collect_unmerged_loads(self, *, even_unchanged: bool) -> list[Assignment]:
        """What has been loaded into tensors that are not merged, since the last call."""
        return []

    def take_unmerged_loads(self) -> None:
        """Take what other ranks have loaded into those."""

    def restore_unmerged(self) -> None:
        """Give those the job's values."""

    def export_rest(self) -> bytes:
        """What is not merged. Ranks take the leader's when they enter, and at the end."""
        return b""

    def import_rest(self, exported: bytes) -> None:
        """Take the leader's `export_rest`."""

    def import_first_rest(self, exported: bytes) -> None:
        """As `import_rest`, on entering a job. `restore_unmerged` then goes back to it."""

    def close(self) -> None:
        """Remove the hooks."""


class ArrayTarget(Target):
    """A numpy array, which is used in place."""

    def __init__(self, array: Weights) -> None:
        self.description = describe_array(array)
        self.weights = np.asarray(array).ravel(order="K")
        self.floats = array.size
        self.tensors = [TensorSpan("the array", 0, array.size, float(np.finfo(np.float32).eps))]
        self._array, self._address = array, self.weights.ctypes.data

    def first_weights(self) -> Weights:
        self.refresh()
        return self.weights

    def open(
        self,
        buffer: _native.Buffer,
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> Context:
        self.refresh()
        self._context = HostContext(buffer, self._segments(), settings, check, merge_options)
        return self._context

    def in_use(self) -> AbstractContextManager[object]:
        if self.refresh():
            self._context.rebind(self._segments())
        return nullcontext()

    def read(self, tensor: int) -> Weights:
        return self.weights.copy()

    def refresh(self) -> bool:
        """Return whether `weights` has moved, as `resize(refcheck=False)` may move it."""
        array = self._array
        if array.size != self.floats or array.dtype != np.float32 or not array.flags.forc:
            raise InputError(
                f"The array had {self.floats} values of float32 when IBSync started, and now has "
                f"{array.size} of {array.dtype}. Resize it before or after the with block."
            )
        address, self._address = self._address, array.__array_interface__["data"][0]
        if address != self._address:
            self.weights = np.asarray(array).ravel(order="K")
        return bool(address != self._address)

    def _segments(self) -> _native.Segments:
        return _native.Segments([(0, self.floats, self._address, _native.Format.FLOAT32)])
