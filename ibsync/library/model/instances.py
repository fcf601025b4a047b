"""Finds objects of the user's that `IBSync` was not given, and that nothing given refers to."""

import gc
from typing import TypeVar

_T = TypeVar("_T")


def find_instances(base: type[_T]) -> list[_T]:
    """All objects of this class or a subclass. It takes about 0.1 s beside torch."""
    everything = gc.get_objects()
    # `isinstance` would ask each object for its class, and proxies answer that with side effects.
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, base)}
    return [each for each in everything if type(each) in kinds] if kinds else []
