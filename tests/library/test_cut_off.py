"""A rank that is cut off from its job keeps weights that are worth saving."""

import pytest
import torch
from library.threads import run_ranks
from torch import nn

from ibsync import ClusterError


@pytest.mark.parametrize(("last_gradient", "expected"), [(-1.0, 6), (torch.nan, None)])
def test_the_model_is_sound_when_the_error_is_raised(device, last_gradient, expected):
    def work(index, join):
        weight = nn.Parameter(torch.zeros(2000, device=device))
        optimizer = torch.optim.SGD([weight], 1)
        with pytest.raises(ClusterError), join(weight, optimizer, ramp_steps=0) as sync:
            if not index:
                sync.close()
                raise ClusterError
            for gradient in 5 * [-1.0] + [last_gradient]:
                if sync.stats()["steps"] == 5:
                    sync._rank._job.error = ClusterError("It is cut off.")
                weight.grad = torch.full_like(weight, gradient)
                optimizer.step()
        return weight.unique().tolist(), sync.state_dict()["steps"]

    [value], steps = run_ranks(2, work, max_staleness=0)[1]
    assert value == pytest.approx(expected or 5, abs=0.05 if expected else 2.05) and steps == 5
