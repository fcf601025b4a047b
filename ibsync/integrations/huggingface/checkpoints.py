"""Finds a `Trainer`'s checkpoints, and what a new leader takes over from them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerState

log = logging.getLogger("ibsync")

_STATE_FILE = "trainer_state.json"  # `Trainer` writes it last.


def find_checkpoint(folder: str, since: float = 0.0) -> str | None:
    """Return the checkpoint of the highest step that was written to its end, after that time."""
    found = {
        int(number): str(each.parent)
        for each in Path(folder).glob(f"checkpoint-*/{_STATE_FILE}")
        if (number := each.parent.name.removeprefix("checkpoint-")).isdecimal()
        if (status := each.stat()).st_size and status.st_mtime >= since
    }
    return found[max(found)] if found else None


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
        log.warning("The best checkpoint so far is not on this host, so the search begins again")
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
