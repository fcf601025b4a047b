"""Streams for CPU tensors that put their work off until somebody waits for it.

A GPU may be as late as this, so a missing event or wait gives wrong values here.
"""

import contextlib
import threading
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LazyStreams:
    """Stands where `torch.cuda` does. The thread that makes it owns the training stream."""

    def __init__(self):
        self._lock = threading.RLock()
        self._local = threading.local()
        self.training = self._local.stream = self.Stream(None)
        self.waiting_threads = set()

    def Stream(self, _):
        return _Stream(self._lock)

    def Event(self):
        return _Event(self.waiting_threads)

    def current_stream(self, _):
        return self._local.stream

    @contextlib.contextmanager
    def stream(self, stream):
        self._local.stream = stream
        with _QueueCopies(stream):
            yield


class _Stream:
    def __init__(self, lock):
        self._lock, self._work = lock, deque()
        self.queued = 0

    def queue(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1

    def run(self, up_to=None):
        with self._lock, torch._C._DisableTorchDispatch():
            while self.queued - len(self._work) < (self.queued if up_to is None else up_to):
                self._work.popleft()()


class _Event:
    def __init__(self, waiting_threads):
        self._waiting_threads = waiting_threads

    def record(self, stream):
        self._stream, self._place = stream, stream.queued

    def wait(self, stream):
        stream.queue(lambda: self._stream.run(self._place))

    def synchronize(self):
        self._waiting_threads.add(threading.current_thread())
        self._stream.run(self._place)


class _QueueCopies(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        target, source, non_blocking = arguments
        assert operation is torch.ops.aten.copy_.default and non_blocking
        self._stream.queue(lambda: target.copy_(source))
        return target
