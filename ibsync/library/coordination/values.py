"""Turns the value of a `mean` into a row of numbers, and the mean back into a value of its form."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibsync.errors import InputError


def flatten(value: Any, rows: list[NDArray[np.float64]]) -> str:
    """Append the value's numbers, and return its form in words."""
    if isinstance(value, Mapping):
        parts = (f"{key!r}: {flatten(value[key], rows)}" for key in sorted(value, key=repr))
        return f"{{{', '.join(parts)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(flatten(each, rows) for each in value)}]"
    plain = value.detach().cpu().double() if _is_real_tensor(value) else value
    is_numeric = isinstance(value, int | float | np.generic | np.ndarray) or plain is not value
    if not is_numeric or (array := np.asarray(plain)).dtype.kind not in "biuf":
        raise InputError(
            f"mean() was given a {type(value).__name__}. It takes real numbers, arrays and "
            "tensors, and lists, tuples and dicts of them."
        )
    rows.append(array.astype("<f8").ravel())
    return f"an array of shape {array.shape}" if array.ndim else "a number"


def unflatten(like: Any, row: NDArray[np.float64]) -> tuple[Any, NDArray[np.float64]]:
    """Return a value of the same form from the row's first numbers, and the rest of the row."""
    if isinstance(like, Mapping):
        keys = sorted(like, key=repr)
        values, row = unflatten([like[key] for key in keys], row)
        means = dict(zip(keys, values, strict=True))
        return {key: means[key] for key in like}, row
    if isinstance(like, list | tuple):
        values = []
        for each in like:
            value, row = unflatten(each, row)
            values.append(value)
        return tuple(values) if isinstance(like, tuple) else values, row
    if _is_real_tensor(like):
        torch = sys.modules["torch"]
        dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
        tensor = torch.tensor(row[: like.numel()], dtype=dtype, device=like.device)
        return tensor.view(like.shape), row[like.numel() :]
    if isinstance(like, np.ndarray):
        array = row[: like.size].astype(like.dtype if like.dtype.kind == "f" else float)
        return array.reshape(like.shape), row[like.size :]
    return float(row[0]), row[1:]


def _is_real_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_tensor(value) and not value.is_complex()
