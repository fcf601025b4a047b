"""Runs a user's class, written for Caffe's Python interface, as a layer."""

import contextlib
import copy
import importlib
import logging
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ibsync.caffe.formats import blobproto
from ibsync.caffe.layers import pycaffe
from ibsync.caffe.layers.base import MANY, Layer, MissingFileError, Shape, register
from ibsync.caffe.ops.blob import to_numpy


@register("Python")
class Python(Layer):
    """Runs a user's class."""

    bottom_count = (0, MANY)
    top_count = (0, MANY)

    def configure(self) -> None:
        self.settings = self.param.python_param
        if not (self.settings.module and self.settings.layer):
            raise self.error('needs python_param { module: "..." layer: "..." }.')

    def setup(self, bottoms: Sequence[Shape]) -> None:
        if self.context.shapes_only:
            # Checking a net from a stranger must not run the stranger's code.
            raise MissingFileError(
                f"{self.spec.label} is the Python class {self.settings.module}."
                f"{self.settings.layer}, which is not run by a check."
            )
        self._cursor = BatchCursor(self)
        user_class = self._find_class()
        self.bottom = pycaffe.BlobVec(pycaffe.Blob(*shape) for shape in bottoms)
        in_place = dict(zip(self.param.bottom, self.bottom, strict=True))
        self.top = pycaffe.BlobVec(in_place.get(name, pycaffe.Blob()) for name in self.param.top)
        with self.running("setup"):
            self.user = user_class(self.param)
            self.user.param_str, self.user.phase = self.settings.param_str, self.param.phase
            self.user.blobs = pycaffe.BlobVec()
            self.user.setup(self.bottom, self.top)
        with self.running("reshape"):
            self.user.reshape(self.bottom, self.top)

        # The first values that `setup` gave its blobs reach the net as if the file had listed them.
        self.param = copy.deepcopy(self.param)
        for index, blob in enumerate(self.user.blobs):
            self.add_blob(blob.shape)
            if index >= len(self.param.blobs):
                blobproto.encode(blob.data, self.param.blobs.add())

    def _find_class(self) -> type[pycaffe.Layer]:
        name, folders = self.settings.module, (Path.cwd(), self.context.folder.resolve())
        pycaffe.install()
        # They stay on the path, since the module may import its neighbours at any time.
        sys.path += [
            folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path
        ]
        importlib.invalidate_caches()
        with self.running("import"):
            try:
                module = importlib.import_module(name)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise
                module = None
        if module is None:
            raise self.error(
                f'has module "{name}", which is not on PYTHONPATH, in the working folder or beside '
                "the net. Name it as in an import statement, without .py."
            )
        found = getattr(module, self.settings.layer, None)
        if not (isinstance(found, type) and issubclass(found, pycaffe.Layer)):
            raise self.error(
                f'has layer "{self.settings.layer}", but {getattr(module, "__file__", name)} has '
                "no class of that name that derives from caffe.Layer."
            )
        return found

    @contextlib.contextmanager
    def running(self, stage: str) -> Iterator[None]:
        """Turn an exception in the user's code into one line that points at that code."""
        try:
            with self._cursor.own_random_state():
                yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            # A module whose import failed is not in sys.modules, but it has the first such frame.
            file = next((frame.filename for frame in frames if frame.name == "<module>"), None)
            file = getattr(sys.modules.get(self.settings.module), "__file__", file)
            theirs = [frame for frame in frames if frame.filename == file]
            where = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
            raise self.error(
                f"failed in the {stage} of {self.settings.module}.{self.settings.layer}{where}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def reshape(self, bottoms: Sequence[Shape]) -> list[Shape]:
        # The user's `reshape` runs exactly when Caffe would run it: data layers read in it.
        return [blob.shape for blob in self.top]

    def forward(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        self._cursor.go_to(self.context.batch, self.run_user)
        weights = [blob.data for blob in self.blobs]
        return list(_Call.apply(self, *bottoms, *weights))  # type: ignore[no-untyped-call]

    def run_user(self) -> None:
        with self.running("reshape"):
            self.user.reshape(self.bottom, self.top)
        with self.running("forward"):
            self.user.forward(self.bottom, self.top)


class _Call(torch.autograd.Function):
    """Copies tensors to the user's numpy blobs and back. Inputs are the bottoms, then the blobs."""

    @staticmethod
    def forward(ctx: Any, layer: Python, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.shapes = layer, [tensor.shape for tensor in inputs]
        for blob, tensor in zip([*layer.bottom, *layer.user.blobs], inputs, strict=False):
            blob.reshape(*tensor.shape)
            blob.data[...] = to_numpy(tensor)
        layer.run_user()
        # A layer may keep running statistics in its blobs.
        for blob, theirs in zip(layer.blobs, layer.user.blobs, strict=False):
            if (theirs.data != to_numpy(blob.data)).any():
                blob.assign(theirs.data)
        return tuple(torch.tensor(blob.data, device=layer.context.device) for blob in layer.top)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        layer: Python = ctx.layer
        needed = ctx.needs_input_grad[1:]
        for blob in layer.user.blobs:
            blob.diff.fill(0)
        for blob, gradient in zip(layer.top, gradients, strict=True):
            blob.diff[...] = to_numpy(gradient)
        with layer.running("backward"):
            layer.user.backward(layer.top, list(needed[: len(layer.bottom)]), layer.bottom)
        blobs = zip([*layer.bottom, *layer.user.blobs], ctx.shapes, needed, strict=False)
        return None, *(
            torch.tensor(blob.diff, device=layer.context.device).reshape(shape) if wanted else None
            for blob, shape, wanted in blobs
        )


log = logging.getLogger("ibsync")

_LOG_INTERVAL_S = 10.0


class BatchCursor:
    """Keeps a Python layer, which knows nothing of batch numbers, in step with them.

    Caffe calls such a layer once for every batch. Here a solver sees only some batches, or begins
    at a late one. So a data layer is run through those in between. Any other layer gets fresh
    states of `random` and `numpy.random`, so that it does not repeat another solver's numbers.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._next_batch = 0
        self._skips = not layer.param.bottom
        self._states = random.getstate(), np.random.get_state()
        self._reseed("setup")

    @contextlib.contextmanager
    def own_random_state(self) -> Iterator[None]:
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def go_to(self, batch: int, run_one: Callable[[], None]) -> None:
        """Prepare for this batch. `run_one` makes the layer produce one that nobody uses."""
        logged_s = time.monotonic()
        while self._skips and self._next_batch < batch:
            run_one()
            self._next_batch += 1
            if on_progress := self._layer.context.on_progress:
                on_progress()
            if time.monotonic() >= logged_s + _LOG_INTERVAL_S:
                logged_s = time.monotonic()
                message = "%s has been run through %d of the %d batches before this solver's next"
                log.info(message, self._layer.spec.label, self._next_batch, batch)
        # A data layer cannot go back, as to a dead solver's batch, and gives its next instead.
        if not self._skips and batch != self._next_batch:
            self._reseed(batch)
            self._next_batch = batch
        self._next_batch += 1

    def _reseed(self, purpose: int | str) -> None:
        seed = self._layer.derive_seed("python", purpose)
        with self.own_random_state():
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _swap_states(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
