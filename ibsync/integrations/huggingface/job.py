"""A process's part in a job, from before its `IBSync` is made until after that has closed."""

import inspect
import json
import math
import os
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ibsync import IBSync, InputError, host_group
from ibsync.integrations.checkpoints import merge_for_checkpoint
from ibsync.integrations.huggingface.host import Host
from ibsync.integrations.streams import Notes

STATE_FILE = "ibsync_state.json"
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_REFUSED = {
    "clients": "Give all hosts the same peers= list, which tells each how many there are.",
    "server": "Give all hosts the same peers= list, which tells each how many there are.",
    "checkpoint": "Save and resume as the framework does.",
    "resume": "Save and resume as the framework does.",
    "state": "Use accelerator.register_for_checkpointing().",
}


class Job:
    """Starts an `IBSync` with `options`, and knows the job's size before that.

    Scripts size their schedules before they train, so the size is read from the launch.
    """

    def __init__(self, options: Mapping[str, Any] | None, device: torch.device, seed: int) -> None:
        self.seed = seed  # Of the data's order.
        self._options = _check_options(options)
        mode = self._options.get("mode") or os.environ.get("IBSYNC_MODE", "")
        self.in_lockstep = str(mode).strip().lower() == "sync"
        self.host = Host(host_group(), device)
        self.hosts, self._launch_rank = _read_launch(self._options, self.host)
        self.processes = self.hosts * self.host.size
        self.sync: IBSync | None = None  # The last that has started.
        self.is_open = False
        self.notes = Notes()
        self._resumed: dict[str, Any] | None = None
        self._token = 0  # Of the last start. torchrun's store keeps the keys of earlier attempts.
        self._exports: Counter[float] = Counter()  # By the rank's steps.

    @property
    def running(self) -> IBSync:
        assert self.sync
        return self.sync

    @property
    def is_leading_host(self) -> bool:
        """Until the job starts, each host leads itself."""
        return self.sync is None or self.sync.is_leading_host

    @property
    def is_leader(self) -> bool:
        return self.sync.is_leader if self.sync else self.host.rank == 0

    @property
    def process_index(self) -> int:
        """It is 0 in the leader, as the frameworks expect of the process that saves."""
        if self.sync is None:
            return self._launch_rank
        if self.sync.is_leader:
            return 0
        host = 0 if self.is_leading_host else self.sync.rank or 1
        return max(1, host * self.host.size + self.host.rank)

    def start(
        self, models: Sequence[nn.Module], optimizers: Sequence[Any], state: Mapping[str, Any]
    ) -> IBSync:
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        adapters = _find_adapters(model)
        frozen = [each for each in model.parameters() if adapters and not each.requires_grad]
        resumed, self._resumed = self._resumed, None
        self._token, self._exports = self.host.max(secrets.randbits(62)), Counter()
        self.sync = sync = IBSync(
            adapters or model,
            optimizers,
            state={**state, "notes": self.notes},
            resume=resumed,
            **self._options,
        )
        self.is_open = True
        try:
            self._compare(sync, sum(float(each.detach().float().norm()) for each in frozen))
        except BaseException as error:
            self.close(error)
            raise
        return sync

    def close(self, error: BaseException | None = None) -> None:
        """Wait for the other ranks, or after an error leave them at once."""
        if self.is_open:
            self.is_open = False
            self.running.__exit__(type(error) if error else None, error, None)

    def wait_for_all(self, key: str, *, last: bool = False) -> None:
        """Return with the changes of all the ranks that have come to the same call."""
        sync = self.running
        if not self.in_lockstep:
            sync.flush()
        sync.barrier(key=key, last=last)
        if not self.in_lockstep:
            sync.flush()

    def is_true_for_any(self, flag: bool, key: str) -> bool:
        """Whether it is in any of the processes that take each step together with this one."""
        if self.in_lockstep:
            return self.running.mean(float(flag), key=key) > 0
        return bool(self.host.max(flag))

    def export(self, *, by_all: bool = False) -> dict[str, Any] | None:
        """Return the job's place. `by_all` says that all of this host's processes make the call."""
        if self.sync is None:
            return self._resumed and {"sync": self._resumed, "notes": dict(self.notes)}
        merges = self.is_open and not self.in_lockstep and (by_all or self.host.size == 1)
        state = (
            merge_for_checkpoint(self.sync, self.host.size) if merges else self.sync.state_dict()
        )
        # A checkpoint is resumed in order to train on, whatever has ended its run.
        return {"sync": {**state, "stopped": False}, "notes": dict(self.notes)}

    def export_if_all_call(self) -> dict[str, Any] | None:
        """`export`, from a call that a script may make in all of a host's processes or in one."""
        if not self.is_open or self.in_lockstep or self.hosts == 1:
            return self.export()
        steps = self.running.stats()["steps"]
        self._exports[steps] += 1
        key = f"export/{self._token}/{steps}/{self._exports[steps]}"
        return self.export(by_all=self.host.all_call(key))

    def restore(self, place: Mapping[str, Any]) -> None:
        """Go on from an `export`. The model and the optimizers hold the same checkpoint."""
        self.notes.update(place["notes"])
        if self.is_open:
            self.running.load_state_dict(place["sync"])
        else:
            self._resumed = place["sync"]

    def _compare(self, sync: IBSync, frozen_norm: float) -> None:
        processes, norm = sync.broadcast((self.processes, frozen_norm), key="the launch")
        if processes != self.processes:
            raise InputError(
                f"This host counts {self.processes} processes in the job, but the leader counts "
                f"{processes}. Give all hosts the same peers, and equally many processes."
            )
        if not math.isclose(norm, frozen_norm, rel_tol=1e-6):
            raise InputError(
                "The frozen weights under this host's adapters differ from the leader's. Load the "
                "same base model on all hosts, and call set_seed() before making it."
            )


def write_place(folder: Path, place: Mapping[str, Any] | None) -> None:
    if place:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STATE_FILE).write_text(json.dumps(place))


def read_place(folder: Path) -> dict[str, Any] | None:
    """Return None for a checkpoint that the plain framework has written."""
    path = folder / STATE_FILE
    try:
        place = json.loads(path.read_text())
        return {**place, "sync": dict(place["sync"]), "notes": dict(place["notes"])}
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read ({error!r}). Resume from another checkpoint, or delete the "
            "file to begin the checkpoint's epoch again."
        ) from None


def _check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise InputError('ibsync= takes a dict of IBSync\'s keywords, such as {"mode": "sync"}.')
    checked = dict(options or {})
    keywords = inspect.signature(IBSync).parameters.keys() - {"model", "optimizer", *_REFUSED}
    if name := next((each for each in checked if each not in keywords), None):
        way_out = _REFUSED.get(name, f"It takes {', '.join(sorted(keywords))}.")
        raise InputError(f"ibsync= does not take {name!r}. {way_out}")
    if (peers := checked.get("peers")) is not None:
        checked["peers"] = peers.split(",") if isinstance(peers, str) else list(peers)
    return checked


def _read_launch(options: Mapping[str, Any], host: Host) -> tuple[int, int]:
    """Return the number of hosts, and this process's rank as far as it is known."""
    if listed := options.get("peers"):
        return len(listed), host.rank
    if listed := os.environ.get("IBSYNC_PEERS", "").strip():
        return len(listed.split(",")), host.rank
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdecimal() and size.isdecimal():
            return max(1, int(size) // host.size), int(rank)
    return 1, host.rank


def _find_adapters(model: nn.Module) -> dict[str, Tensor]:
    """The trained tensors of a PEFT model, if nothing else in it can change. Or else none."""
    saved = model.state_dict().keys()
    has_statistics = any(name in saved for name, _ in model.named_buffers())
    if has_statistics or not hasattr(model, "peft_config"):
        return {}
    return {name: each for name, each in model.named_parameters() if each.requires_grad}
