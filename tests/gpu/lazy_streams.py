"""Streams for CPU tensors that put their work off until somebody waits for it.

A GPU may be as late as this, so a missing event or wait gives wrong values here.
"""

import contextlib
import threading
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LazyStreams:
    """Stands where `torch.cuda` does. The thread that makes it owns the training stream."""

    def __init__(self):
        self._lock = threading.RLock()
        self._local = threading.local()
        self.training = self._local.stream = self.Stream()
        self.waiting_threads = set()

    def Stream(self):
        return _Stream(self._lock)

    def Event(self):
        return _Event(self.waiting_threads)

    def current_stream(self, _):
        if not hasattr(self._local, "stream"):
            self._local.stream = self.Stream()
        return self._local.stream

    def queued(self, kernel):
        """Return a function that queues this one on its thread's stream."""
        return lambda *words, **named: self._local.stream.queue(lambda: kernel(*words, **named))

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(None), stream
        with _QueueCopies(stream):
            yield
        self._local.stream = before


class HeldEvents:
    """Makes events that end when the test says so, as those of a GPU which is behind its host."""

    def __init__(self):
        self._thread, self._holding, self._all = threading.current_thread(), False, []

    def mark(self, *_, **__):
        ended = threading.Event()
        if self._holding and threading.current_thread() is self._thread:
            self._all.append(ended)
        else:
            ended.set()
        return SimpleNamespace(query=ended.is_set, synchronize=ended.wait)

    def hold(self, call):
        """Return the events that the call records. `set` ends one."""
        before, self._holding = len(self._all), True
        call()
        self._holding = False
        return self._all[before:]

    def release_all(self):
        for each in self._all:
            each.set()


class _Stream:
    def __init__(self, lock):
        self._lock, self._work = lock, deque()
        self.queued = 0

    def queue(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1

    def has_run(self, up_to):
        with self._lock:
            return self.queued - len(self._work) >= up_to

    def run(self, up_to=None):
        with self._lock, torch._C._DisableTorchDispatch():
            while not self.has_run(self.queued if up_to is None else up_to):
                self._work.popleft()()


class _Event:
    def __init__(self, waiting_threads):
        self._waiting_threads = waiting_threads

    def record(self, stream):
        self._stream, self._place = stream, stream.queued

    def wait(self, stream):
        stream.queue(lambda: self._stream.run(self._place))

    def query(self):
        return self._stream.has_run(self._place)

    def synchronize(self):
        self._waiting_threads.add(threading.current_thread())
        self._stream.run(self._place)


class _QueueCopies(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.is_view:
            return operation(*arguments)
        target, source, non_blocking = arguments
        assert operation is torch.ops.aten.copy_.default and non_blocking
        self._stream.queue(lambda: target.copy_(source))
        return target
