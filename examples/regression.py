"""Least squares by SGD, with numpy alone. Each rank sees its own share of the samples.

python examples/regression.py
mpirun -n 4 python examples/regression.py
"""

import itertools

import numpy as np

from ibsync import IBSync

SAMPLES, FEATURES, BATCH, EPOCHS, RATE = 20_000, 100, 20, 5, 0.02


def main() -> None:
    random = np.random.default_rng(0)
    truth = random.standard_normal(FEATURES)
    inputs = random.standard_normal((SAMPLES, FEATURES))
    targets = inputs @ truth + 0.1 * random.standard_normal(SAMPLES)

    weights = np.zeros(FEATURES, np.float32)
    with IBSync(weights) as sync:
        sampler = sync.sampler(SAMPLES)
        for _ in range(sampler.epoch, EPOCHS):
            indices = iter(sampler)
            while batch := list(itertools.islice(indices, BATCH)):
                errors = inputs[batch] @ weights - targets[batch]
                weights -= RATE * errors @ inputs[batch] / BATCH
                sync.step()

    worst = abs(weights - truth).max()
    print(f"Rank {sync.rank}: after {sync.steps} steps in all, the largest error is {worst:.6f}")


if __name__ == "__main__":
    main()
