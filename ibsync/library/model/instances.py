"""Finds objects of the user's that `IBSync` was not given, and that nothing given refers to."""

import gc
import sys
import weakref
from typing import TypeVar

_T = TypeVar("_T")


def find_instances(base: type[_T]) -> list[_T]:
    """All objects of this Python class or a subclass. Each of them refers to its class.

    A list of all objects would hold the tuples that other threads are building, and break those.
    """
    kinds = [base]
    for kind in kinds:
        kinds += [each for each in type.__subclasses__(kind) if each not in kinds]
    # `isinstance` would ask each object for its class, and proxies answer that with side effects.
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


class KnownObjects:
    """The optimizers and schedulers that a script had when the job took its last step.

    A loop that joins or resumes between two epochs comes to that point in its last empty pass.
    What it makes after that is of a new phase, and must not take the state of an earlier one.
    """

    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[int, object] | None = None

    @property
    def is_listed(self) -> bool:
        return self._objects is not None

    def list_now(self) -> None:
        if optim := sys.modules.get("torch.optim"):
            kinds = optim.Optimizer, optim.lr_scheduler.LRScheduler
            found = {id(each): each for kind in kinds for each in find_instances(kind)}
            self._objects = weakref.WeakValueDictionary(found)

    def forget(self) -> None:
        self._objects = None

    def is_new(self, made: object) -> bool:
        return self._objects is not None and id(made) not in self._objects
