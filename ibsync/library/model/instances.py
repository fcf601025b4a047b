"""Finds objects of the user's that `IBSync` was not given, and that nothing given refers to."""

import gc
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
