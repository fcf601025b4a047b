import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import free_port
from ibsync import IBSync


class Pair:
    """Two ranks in this process, on loopback, that add 1 and 2 to every element in each step."""

    def __init__(self, server="127.0.0.1", meanwhile=lambda port: None, **keywords):
        self.port, self.steps = free_port(), 0
        self.arrays = [np.zeros(5000, np.float32) for _ in range(2)]
        options = {"port": self.port, "merge": "sum", "join_timeout": 60, **keywords}
        with ThreadPoolExecutor() as pool:
            first = pool.submit(IBSync, self.arrays[0], clients=1, **options)
            meanwhile(self.port)
            second = IBSync(self.arrays[1], server=server, **options)
            self.syncs = [first.result(), second]

    def step(self):
        for index, (array, sync) in enumerate(zip(self.arrays, self.syncs, strict=True)):
            array += 1 + index
            sync.step()
        self.steps += 1

    def finish_whole(self):
        self.step()
        assert [sync.size for sync in self.syncs] == [2, 2]
        closer = threading.Thread(target=self.syncs[0].close)
        closer.start()
        self.syncs[1].close()
        closer.join()
        assert all((array == 3 * self.steps).all() for array in self.arrays)


@pytest.fixture
def make_pair():
    made = []
    yield lambda **keywords: made.append(Pair(**keywords)) or made[-1]
    for pair in made:
        for sync in pair.syncs:
            sync.__exit__(RuntimeError, None, None)
