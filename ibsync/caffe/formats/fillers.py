"""The first values of blobs, and the values of DummyData."""

import math

import numpy as np
from numpy.typing import NDArray

from ibsync.caffe.caffe_pb2 import FillerParameter

TYPES = ("bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier")


def find_problem(filler: FillerParameter, shape: tuple[int, ...] | None = None) -> str | None:
    """Say what is wrong with a filler, in words that follow a layer's name."""
    if filler.type not in TYPES:
        return f'has a filler of unknown type "{filler.type}". The types are {", ".join(TYPES)}.'
    if not all(map(math.isfinite, (filler.value, filler.min, filler.max, filler.mean, filler.std))):
        return "has a filler with a number that is not finite."
    if filler.sparse < -1 or (filler.sparse != -1 and filler.type != "gaussian"):
        return f"has a {filler.type} filler with sparse {filler.sparse}. Remove sparse."
    if filler.type == "gaussian" and filler.std <= 0:
        return f"has a gaussian filler with std {filler.std:g}. It must be above 0."
    if filler.type == "uniform" and filler.min > filler.max:
        return f"has a uniform filler whose min {filler.min:g} is above its max {filler.max:g}."
    if shape is None:
        return None
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        return "has a bilinear filler, which needs a blob of four axes with a square kernel."
    if shape and filler.sparse > shape[0]:
        return f"has a filler with sparse {filler.sparse}, more than its {shape[0]} outputs."
    return None


def fill(
    filler: FillerParameter, shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return a new array with the distribution that Caffe gives it."""
    if filler.type == "constant" or 0 in shape:
        return np.full(shape, filler.value, np.float32)
    if filler.type == "bilinear":
        return np.broadcast_to(_bilinear_kernel(shape[3]), shape).copy()
    rows = shape[0] if shape else 1
    size = (rows, math.prod(shape) // rows)
    if filler.type in ("gaussian", "msra"):
        values = rng.standard_normal(size, np.float32)
    else:
        values = rng.random(size, np.float32)

    if filler.type == "gaussian":
        values *= filler.std
        values += filler.mean
        if filler.sparse >= 0:
            values *= rng.random(size, np.float32) < filler.sparse / rows
    elif filler.type == "msra":
        values *= math.sqrt(2 / _fan(filler, shape))
    elif filler.type == "xavier":
        values -= 0.5
        values *= 2 * math.sqrt(3 / _fan(filler, shape))
    elif filler.type == "uniform":
        values *= filler.max - filler.min
        values += filler.min
    else:
        np.subtract(1, values, out=values)  # Never 0, so that no row sums to 0.
        values /= values.sum(axis=1, keepdims=True)
    return values.reshape(shape)


def _fan(filler: FillerParameter, shape: tuple[int, ...]) -> float:
    fan_in = math.prod(shape[1:])
    fan_out = math.prod(shape[:1] + shape[2:])
    if filler.variance_norm == FillerParameter.AVERAGE:
        return (fan_in + fan_out) / 2
    return fan_out if filler.variance_norm == FillerParameter.FAN_OUT else fan_in


def _bilinear_kernel(width: int) -> NDArray[np.float32]:
    factor = math.ceil(width / 2)
    centre = (2 * factor - 1 - factor % 2) / (2 * factor)
    ramp = 1 - np.abs(np.arange(width) / factor - centre)
    return np.outer(ramp, ramp).astype(np.float32)
