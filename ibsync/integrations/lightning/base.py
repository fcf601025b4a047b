"""What the strategies of Trainer and Fabric share: the launch, the ranks and the collectives.

A collective spans the job only at a *meeting*, a point that all ranks reach, such as a validation
or the end of an epoch. Elsewhere ranks take different numbers of steps, so it spans one host.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.distributed import _all_gather_ddp_if_available
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.fabric.utilities.seed import reset_seed
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from ibsync import Group, IBSync, InputError, host_group
from ibsync.integrations.lightning import exchange
from ibsync.integrations.lightning.peers import find_place
from ibsync.integrations.streams import Notes, StreamFeed, log_shortfall

_OPTIONS = {*inspect.signature(IBSync).parameters} - {"model", "optimizer", "resume"}
_PLUGINS = {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io"}
_DDP_OPTIONS = {*inspect.signature(DistributedDataParallel).parameters} - {"process_group"}
_FRAMEWORKS = {"ibsync", "lightning", "lightning_utilities", "torch", "torchmetrics", "contextlib"}
_REDUCTIONS = {"sum": torch.sum, "product": torch.prod, "min": torch.amin, "max": torch.amax}
_PREPARATION_TIMEOUT_S = 3600

_active: list["BaseStrategy"] = []  # Metrics find it here, and so can still be copied and saved.


class BaseStrategy:
    """Goes before one of Lightning's two `DDPStrategy` classes, whose members these override."""

    cluster_environment: Any
    local_rank: Any
    num_processes: Any
    root_device: Any
    _num_nodes: int
    _ddp_kwargs: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        if unknown := sorted(options.keys() - _OPTIONS - _PLUGINS - _DDP_OPTIONS):
            raise InputError(
                f"IBSyncStrategy has no option {unknown[0]}. It takes the keywords of IBSync and "
                "of DistributedDataParallel."
            )
        self.options = {name: options.pop(name) for name in _OPTIONS & options.keys()}
        if isinstance(peers := self.options.get("peers"), Iterable) and not isinstance(peers, str):
            self.options["peers"] = list(peers)
        super().__init__(**options)
        self.host: dist.ProcessGroup | None = None
        self.job: IBSync | None = None  # It stays after its end, to say which rank leads.
        self.is_running = False
        self.meeting: str | None = None  # The name of the one under way.
        self.first_size = 0  # How many ranks the job had at its start.
        self._first_number = 0  # This host's in the job, when it entered.
        self.seed = 0  # The first leader's.
        self.notes = Notes()
        self.streams: list[StreamFeed] = []  # Of the job's training loaders.
        self._metrics: list[tuple[Metric, Any]] = []

    # The launch.

    @property
    def is_lockstep(self) -> bool:
        return (self.options.get("mode") or os.getenv("IBSYNC_MODE", "").strip()) == "sync"

    @property
    def listed_size(self) -> int:
        """The job's size by the keywords or IBSYNC_PEERS, or 0 if the launcher makes the job."""
        if (clients := self.options.get("clients")) is not None:
            return clients + 1 if isinstance(clients, int) else 1
        if self.options.get("server"):
            return max(2, self._num_nodes)
        return len(self._peers)

    @property
    def _peers(self) -> tuple[str, ...]:
        peers = self.options.get("peers") or os.environ.get("IBSYNC_PEERS", "").strip()
        return tuple(map(str, peers.split(",") if peers and isinstance(peers, str) else peers))

    @property
    def _listed_place(self) -> int | None:
        """This host's place among those of `listed_size`, if the launch tells it."""
        if self.options.get("clients") is not None:
            return 0
        if self.options.get("server"):
            return None
        port = self.options.get("port") or os.getenv("IBSYNC_PORT", "").strip()
        return find_place(self._peers, str(port))

    @property
    def num_nodes(self) -> int:
        """Of the launcher's processes. A host that finds its job by itself is launched alone."""
        if not self.listed_size:
            return self._num_nodes
        if isinstance(self.cluster_environment, LightningEnvironment):
            return 1
        return max(1, int(self.cluster_environment.world_size() // self.num_processes))

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def node_rank(self) -> int:
        return int(self.cluster_environment.node_rank()) if self.num_nodes > 1 else 0

    def find_host(self) -> None:
        """Tell torch and ibsync how Lightning has launched this process, and form its host."""
        reset_seed()
        cluster = self.cluster_environment
        if cluster.world_size() > 1:
            place = {
                "RANK": cluster.global_rank(),
                "WORLD_SIZE": cluster.world_size(),
                "LOCAL_RANK": self.local_rank,
                "LOCAL_WORLD_SIZE": self.num_processes,
                "MASTER_ADDR": cluster.main_address,
                "MASTER_PORT": cluster.main_port,
            }
            for name, value in place.items():
                os.environ.setdefault(name, str(value))
        self.host = host_group()
        _active[:] = [self]
        self.update_rank_zero()

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return the module in DDP over this host's processes, or bare if there is one."""
        if self.host is None:
            return module
        for each in module.modules():
            if isinstance(each, nn.SyncBatchNorm) and each.process_group is None:
                each.process_group = self.host
        ids = None if self.root_device.type == "cpu" else [self.root_device.index]
        return DistributedDataParallel(module, ids, process_group=self.host, **self._ddp_kwargs)

    def start(
        self, model: nn.Module, optimizers: Sequence[Optimizer], saved: Any, **state: Any
    ) -> IBSync:
        """Join the job, with the `IBSync.state_dict` of the checkpoint that was loaded, if any.

        `state` is added to what the other ranks get if they join or resume from this one.
        """
        if not optimizers:
            raise InputError("IBSyncStrategy merges at an optimizer's steps, but there is none.")
        options: dict[str, Any] = self.options | {
            "state": {**(self.options.get("state") or {}), **state, "ibsync.notes": self.notes}
        }
        if saved and options.get("checkpoint") is None:
            options["resume"] = {**saved, "stopped": False}  # As after `max_time`.
        self.job = job = IBSync(model, list(optimizers), **options)
        self.is_running, self._first_number = True, job.rank
        self.first_size, self.seed = job.broadcast((job.size, own_seed()), key="the start")
        self.update_rank_zero()
        return job

    def end(self, error: BaseException | None = None) -> None:
        """Close the job, or after an error leave it at once."""
        if self.job and self.is_running:
            self.is_running, self.meeting = False, None
            self.job.__exit__(type(error) if error else None, error, None)
            self.update_rank_zero()
            streams, self.streams = self.streams, []
            if not (error or self.job.stopped):
                log_shortfall(sum(each.shortfall for each in streams))

    @property
    def running(self) -> IBSync:
        if not (self.job and self.is_running):
            raise InputError("The strategy has an IBSync only while it trains.")
        return self.job

    # The ranks.

    @property
    def host_size(self) -> int:
        return self.host.size() if self.host else 1

    @property
    def host_rank(self) -> int:
        return self.host.rank() if self.host else 0

    @property
    def world_size(self) -> int:
        """The processes of the job at its start."""
        if hosts := self.first_size or self.listed_size:
            return hosts * self.host_size
        return max(int(self.cluster_environment.world_size()), int(os.getenv("WORLD_SIZE", 1)))

    @property
    def is_late(self) -> bool:
        """Whether this host has joined a running job in async mode, at no agreed point."""
        return self._first_number >= self.first_size and not self.is_lockstep

    @property
    def processes(self) -> int:
        return self.world_size

    @property
    def global_rank(self) -> int:
        """This process's place in the launch, which it keeps whichever rank leads."""
        cluster = self.cluster_environment
        if cluster.world_size() == self.world_size:
            return int(cluster.global_rank())
        place = self._listed_place if self.first_size in (0, self.listed_size) else None
        if place is None and self.job:
            place = self._first_number
        if place is not None:
            return place * self.host_size + self.host_rank
        if self.listed_size and _is_read_by_user():
            raise InputError(
                "global_rank is not known until the job starts, since no entry in a list of peers "
                "is this rank's alone. List all hosts as peers, by their own addresses. Write "
                "those of one machine as host:port, and give each its port as IBSYNC_PORT."
            )
        return int(cluster.global_rank())

    @property
    def is_global_zero(self) -> bool:
        """True in the leader, whichever that is now. With no job, in each launch's first."""
        return self.job.is_leader if self.job else not self.cluster_environment.global_rank()

    def update_rank_zero(self) -> None:
        """Loggers write where this is 0. Among peers, that is nowhere until the job has formed."""
        is_unknown = self.job is None and self.listed_size > 1 and self.will_train
        rank = 0 if self.is_global_zero and not is_unknown else self.global_rank or self.world_size
        rank_zero_only.rank = utilities_rank_zero_only.rank = rank  # type: ignore[attr-defined]

    @property
    def will_train(self) -> bool:
        return True

    def shard(self, index: int, hosts: int) -> dict[str, Any]:
        """The keywords of this process's `DistributedSampler`, on one of so many hosts."""
        size = self.host_size
        return {"num_replicas": hosts * size, "rank": index % hosts * size + self.host_rank}

    # The collectives.

    def barrier(self, name: str | None = None) -> None:
        if self.meeting is not None:
            self.running.barrier(key=self._key())
            self.update_rank_zero()
        else:
            self.host_barrier()

    def host_barrier(self) -> None:
        if self.host:
            dist.all_reduce(token := torch.zeros(1, device=self.root_device), group=self.host)
            token.item()

    def is_true_for_any(self, flag: bool, key: str) -> bool:
        """Whether it is in any of the processes that take each step together with this one."""
        if self.is_lockstep:
            return self.running.mean(float(flag), key=key) > 0
        if not self.host:
            return flag
        votes = torch.tensor([int(flag)], device=self.root_device)
        dist.all_reduce(votes, group=self.host)
        return bool(votes)

    def launch_barrier(self) -> None:
        """Before the job has formed, wait for the launcher's other processes."""
        if self.listed_size or self.world_size == self.host_size:
            self.host_barrier()
            return
        with Group(transport="tcp", join_timeout=_PREPARATION_TIMEOUT_S) as group:
            group.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self.meeting is None:
            held = [obj]
            if self.host:
                root = dist.get_global_rank(self.host, src % self.host_size)
                dist.broadcast_object_list(held, root, self.host)
            return held[0]
        is_path = isinstance(obj, Path)
        offer = (is_path, str(obj) if is_path else obj) if src in (0, self.global_rank) else None
        is_path, value = self.running.broadcast(offer, key=self._key()) or (False, obj)
        self.update_rank_zero()
        return Path(value) if is_path else value

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensor of each process that takes part. They may differ in shape."""
        every = gather_all_tensors(tensor, self.host) if self.host else [tensor]
        if self.meeting is not None:
            every = exchange.gather(self.running, every, self._key())
            self.update_rank_zero()
        return [each.to(tensor.device) for each in every]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not sync_grads:
            return torch.stack(self.gather(tensor.detach()))
        return _all_gather_ddp_if_available(tensor, self.host, True) if self.host else tensor[None]

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or (self.host is None and self.meeting is None):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name in _REDUCTIONS:
            return _REDUCTIONS[name](self.all_gather(tensor), 0)  # type: ignore[operator]
        if name not in ("mean", "avg"):
            raise InputError(
                f"IBSyncStrategy cannot reduce by {name}. It has mean, {', '.join(_REDUCTIONS)}."
            )
        if self.meeting is None:
            every = self.all_gather(tensor)
            return every.sum(0) / len(every)
        mean = self.running.mean(tensor, key=(self._key(), *tensor.shape))
        self.update_rank_zero()
        return mean

    reduce = all_reduce

    def attach_metrics(self, module: nn.Module) -> None:
        """Have the module's torchmetrics gather by `gather`, and not by torch's default group."""
        for each in module.modules():
            if isinstance(each, Metric) and each.dist_sync_fn is None:
                self._metrics.append((each, each.distributed_available_fn))
                each.dist_sync_fn, each.distributed_available_fn = _gather_state, _is_distributed

    def detach_metrics(self) -> None:
        while self._metrics:
            metric, is_distributed = self._metrics.pop()
            metric.dist_sync_fn, metric.distributed_available_fn = None, is_distributed

    def _key(self) -> str:
        """Calls match by their meeting, and by the metric or the line of the user's that asks."""
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code.co_name in ("compute", "update", "sync"):
                caller = frame.f_locals.get("self")
                if isinstance(caller, Metric):
                    name = getattr(getattr(caller, "meta", None), "name", type(caller).__name__)
                    return f"{name} in {self.meeting}"
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS:
                return f"{Path(frame.f_code.co_filename).name}:{line} in {self.meeting}"
        return str(self.meeting)


def own_seed() -> int:
    """The seed that Lightning gives its samplers in this process."""
    return int(os.getenv("PL_GLOBAL_SEED", 0))


def _is_read_by_user() -> bool:
    """Whether the `global_rank` that calls this was asked for by code that is no framework's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    reader = next(each for each in frames if each.f_code.co_name != "global_rank")
    return reader.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS


def _gather_state(tensor: Tensor, group: Any = None) -> list[Tensor]:
    return _active[0].gather(tensor)


def _is_distributed() -> bool:
    return any(each.host is not None or each.meeting is not None for each in _active)
