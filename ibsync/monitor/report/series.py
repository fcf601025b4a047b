"""A curve of bounded size, however long the run was."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MOST_POINTS = 512


class Point(NamedTuple):
    """A value at one iteration and time."""

    iteration: float
    time_s: float
    value: float
    weight: int = 1  # How many it is the mean of.


class Series:
    """The points of a curve. When there are too many, neighbours are averaged."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.last: float | None = None
        self._stride = 1

    @property
    def mean(self) -> float | None:
        return _merge(self.points).value if self.points else None

    def add(self, iteration: float, time_s: float, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.last, point = value, Point(iteration, time_s, value)
        if self.points and self.points[-1].weight < self._stride:
            point = _merge([self.points.pop(), point])
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            self.points = [_merge(self.points[i : i + 2]) for i in range(0, len(self.points), 2)]
            self._stride *= 2

    def rewind(self, iteration: int) -> None:
        self.points = [point for point in self.points if point.iteration <= iteration]
        self.last = self.points[-1].value if self.points else None


def _merge(points: Sequence[Point]) -> Point:
    weight = sum(point.weight for point in points)
    iteration, time_s, value = (sum(p[i] * p.weight for p in points) / weight for i in range(3))
    return Point(iteration, time_s, value, weight)


def finite(value: float) -> float:
    """Return the value, or raise `ValueError` if it is NaN or infinite."""
    if not math.isfinite(value):
        raise ValueError
    return value
