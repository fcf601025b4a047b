"""Finds a `Trainer`'s checkpoints, and what a new leader takes over from them."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState

from ibsync import IBSync

log = logging.getLogger("ibsync")

_STATE_FILE = "trainer_state.json"  # `Trainer` writes it last.


class Best(NamedTuple):
    """A checkpoint that has had the best evaluation."""

    metric: float
    step: int | None
    folder: str


def find_checkpoint(folder: str, since: float = 0.0) -> str | None:
    """Return the checkpoint of the highest step that was written to its end, after that time."""
    found = {
        int(number): str(each.parent)
        for each in Path(folder).glob(f"checkpoint-*/{_STATE_FILE}")
        if (number := each.parent.name.removeprefix("checkpoint-")).isdecimal()
        if (status := each.stat()).st_size and status.st_mtime >= since
    }
    return found[max(found)] if found else None


def read_best(state: Any) -> Best | None:
    """Return the best checkpoint that this `TrainerState` knows of."""
    if state.best_model_checkpoint is None or state.best_metric is None:
        return None
    return Best(float(state.best_metric), state.best_global_step, state.best_model_checkpoint)


def write_best(state: Any, best: Best | None) -> None:
    state.best_metric, state.best_global_step, state.best_model_checkpoint = best or 3 * [None]


def choose_best(
    sync: IBSync, own: Best | None, *, greater_is_better: bool
) -> tuple[int, Best] | None:
    """Return the rank with the best checkpoint of all, and that one. The leader wins a tie."""
    sign, chosen = 1 if greater_is_better else -1, None
    own = own if own and Path(own.folder).is_dir() else None
    for turn in itertools.count():
        is_better = own and (not chosen or sign * own.metric > sign * chosen[1].metric)
        offer: Any = [sync.rank, *own] if own and is_better else None
        if (offer := sync.broadcast(offer, key=("the best checkpoint", turn))) is None:
            break
        chosen = offer[0], Best(*offer[1:])
    return chosen


def inherit_best(state: Any, callbacks: Sequence[Any], checkpoint: str | None) -> None:
    """Go on from an earlier leader's best model, logs and patience, if they are on this disk."""
    if checkpoint:
        saved = TrainerState.load_from_json(str(Path(checkpoint, _STATE_FILE)))
        state.best_metric, state.best_global_step = saved.best_metric, saved.best_global_step
        state.best_model_checkpoint = saved.best_model_checkpoint
        later = [each for each in state.log_history if each["step"] > saved.global_step]
        state.log_history = [*saved.log_history, *later]
        for callback in callbacks:
            kept: Any = saved.stateful_callbacks.get(type(callback).__name__)
            vars(callback).update(kept.get("attributes", {}) if isinstance(kept, dict) else {})
    best = state.best_model_checkpoint
    if state.best_global_step and not (best and Path(best).is_dir()):
        log.warning("The best checkpoint so far counts only if the host that has it comes back")
        write_best(state, None)
