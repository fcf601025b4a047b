"""Keeps a Trainer's callbacks, logs and checkpoints usable on whichever rank comes to lead."""

import csv
import hashlib
import logging
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ibsync import IBSync
from ibsync.integrations.lightning import exchange

log = logging.getLogger("ibsync")


def checkpointers_of(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def monitors_of(trainer: Trainer) -> list[Callback]:
    stoppers: list[EarlyStopping] = trainer.early_stopping_callbacks
    return [*stoppers, *checkpointers_of(trainer)]


def export_states(callbacks: Iterable[Callback]) -> dict[str, Any]:
    """Return the states that can be sent without pickle."""
    states = {each.state_key: each.state_dict() for each in callbacks}
    return {key: state for key, state in states.items() if state and _is_plain(state)}


def import_states(callbacks: Iterable[Callback], states: Mapping[str, Any]) -> None:
    for each in callbacks:
        if state := states.get(each.state_key):
            if isinstance(each, ModelCheckpoint):
                each.dirpath = state["dirpath"]
            each.load_state_dict(state)


def add_finetuned_groups(trainer: Trainer) -> None:
    """Unfreeze what a finetuning callback's state says, so that the optimizers' states fit."""
    optimizers, module = trainer.optimizers, trainer.lightning_module
    for each in trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(each, BaseFinetuning):
            continue
        counts = [len(optimizer.param_groups) for optimizer in optimizers]
        saved = each._internal_optimizer_metadata
        each._restarting = any(len(saved.get(index, ())) > n for index, n in enumerate(counts))
        BaseFinetuning.on_fit_start(each, trainer, module)
        for optimizer, count in zip(optimizers, counts, strict=True):
            for group in optimizer.param_groups[count:]:
                added = {parameter.requires_grad_() for parameter in group["params"]}
                for norm in _find_norms(trainer).values():
                    if added.intersection(norm.parameters()):
                        each.make_trainable(norm)


def export_trainable(trainer: Trainer) -> dict[str, bool]:
    """Return what a finetuning callback can freeze, by name, and whether each is trained.

    The callback's own state lacks what it has unfrozen and put in no optimizer's group.
    """
    if not any(isinstance(each, BaseFinetuning) for each in trainer.callbacks):  # type: ignore[attr-defined]
        return {}
    parameters = trainer.lightning_module.named_parameters()
    norms = {name: each.track_running_stats for name, each in _find_norms(trainer).items()}
    return norms | {name: each.requires_grad for name, each in parameters}


def import_trainable(trainer: Trainer, trainable: Mapping[str, bool]) -> None:
    """Freeze and unfreeze as an `export_trainable` says."""
    for name, parameter in trainer.lightning_module.named_parameters():
        if name in trainable:
            parameter.requires_grad_(trainable[name])
    for name, norm in _find_norms(trainer).items():
        norm.track_running_stats = trainable.get(name, norm.track_running_stats)


def share_folders(trainer: Trainer, sync: IBSync) -> None:
    """Take the first leader's version of the logs, and its folders for checkpoints."""
    loggers = [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]
    savers = checkpointers_of(trainer)
    own = [each.version for each in loggers], [str(each.dirpath) for each in savers]
    versions, folders = sync.broadcast(own, key="the folders")
    for logger, version in zip(loggers, versions, strict=False):
        logger._version = version
    for saver, folder in zip(savers, folders, strict=False):
        saver.dirpath = folder


def take_over_logs(trainer: Trainer) -> None:
    """Go on with the last leader's metrics.csv, which a new writer would delete."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None:
            path = Path(logger.log_dir, "metrics.csv")
            if path.is_file() and (text := path.read_text()):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Experiment logs directory")
                    logger.experiment.metrics_keys = next(csv.reader(text.splitlines()))
                path.write_text(text)


def share_best_models(trainer: Trainer, sync: IBSync, *, writes: bool) -> None:
    """Send the best weights to the hosts that lack the leader's file. `writes` is one process's."""
    files = trainer.strategy.checkpoint_io
    for index, saver in enumerate(checkpointers_of(trainer)):
        path, key = saver.best_model_path, f"best model {index}"
        # A file of that name may be left from an earlier job.
        digest = trainer.strategy.broadcast(_digest_of(path, sync) if writes else None)
        is_here = sync.broadcast(digest, key=(key, "digest")) == digest and digest is not None
        if not sync.mean(float(bool(path) and not is_here), key=key):
            continue
        saved = files.load_checkpoint(path, weights_only=False) if is_here else {}
        weights = {k: v for k, v in saved.get("state_dict", {}).items() if isinstance(v, Tensor)}
        own = ([*weights], saved["epoch"], saved["global_step"]) if is_here else None
        header = sync.broadcast(own, key=(key, "names"))
        sent = exchange.broadcast(sync, [*weights.values()] if is_here else None, key)
        if is_here or not path:
            continue
        if not (header and sent and sent[1]):
            log.warning("The best checkpoint, %s, is on the disk of a rank that has left", path)
            continue
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        names, checkpoint["epoch"], checkpoint["global_step"] = header
        checkpoint["state_dict"].update(zip(names, sent[1], strict=True))
        if writes:
            files.save_checkpoint(checkpoint, path)


def _find_norms(trainer: Trainer) -> dict[str, _BatchNorm]:
    modules = trainer.lightning_module.named_modules()
    return {name: each for name, each in modules if isinstance(each, _BatchNorm)}


def _digest_of(path: str, sync: IBSync) -> str | None:
    """None if there is no such file. A rank that is alone has no need to read it."""
    if not (path and (files := get_filesystem(path)).exists(path)):
        return None
    digest = hashlib.sha256()
    if sync.size > 1 and files.isfile(path):
        with files.open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_plain, value))
    return value is None or isinstance(value, Tensor) or type(value) in (bool, int, float, str)
