"""Caffe's learning rate policies, as pure functions of the iteration."""

import math

from ibsync.caffe.caffe_pb2 import SolverParameter

# The fields without which each policy makes no sense.
POLICY_FIELDS = {
    "fixed": (),
    "step": ("gamma", "stepsize"),
    "multistep": ("gamma",),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "poly": ("power",),
    "sigmoid": ("gamma",),
}


def steps_taken(param: SolverParameter, iteration: int) -> int:
    """Return how often `step` or `multistep` has lowered the rate by this iteration."""
    if param.lr_policy == "step":
        return max(iteration, 0) // param.stepsize
    if param.lr_policy != "multistep":
        return 0
    due = -1
    for taken, value in enumerate(param.stepvalue):
        due = max(value, due + 1)  # Caffe takes at most one step in an iteration.
        if due > iteration:
            return taken
    return len(param.stepvalue)


def rate(param: SolverParameter, iteration: int) -> float:
    """Return the learning rate at this iteration."""
    try:
        return param.base_lr * _factor(param, iteration)
    except OverflowError:
        return math.inf


def _factor(param: SolverParameter, iteration: int) -> float:
    match param.lr_policy:
        case "step" | "multistep":
            return math.pow(param.gamma, steps_taken(param, iteration))
        case "exp":
            return math.pow(param.gamma, iteration)
        case "inv":
            return math.pow(1 + param.gamma * iteration, -param.power)
        case "poly":
            return math.pow(max(1 - iteration / max(param.max_iter, 1), 0), param.power)
        case "sigmoid":
            return 1 / (1 + math.exp(min(-param.gamma * (iteration - param.stepsize), 700)))
        case _:
            return 1.0
