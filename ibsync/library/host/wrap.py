"""Finds how a model is spread over the processes of a host, and what job those belong to."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ibsync.config.launch import LaunchConfig, launch_from_environment
from ibsync.errors import InputError
from ibsync.library.model import inventory

log = logging.getLogger("ibsync")

_ONE_HOST = "DeviceMesh.from_group(ibsync.host_group(), device_type)"


@dataclass(frozen=True)
class Wrap:
    """A module that DDP has wrapped or FSDP2 has sharded, in whole or in part."""

    module: nn.Module  # Without an outermost DDP.
    group: dist.ProcessGroup
    device: torch.device  # For the group's collectives.
    is_sharded: bool
    roots: tuple[nn.Module, ...]  # The wrapped modules that are inside no other.

    def describe(self) -> dict[str, str]:
        """What must be the same on all hosts, for their shares to be the same."""
        state = list(inventory.walk_state(self.module))
        order = hashlib.sha256(repr([each[::2] for each in state]).encode())
        return {
            **{name: inventory.describe(each) + _describe_shards(each) for name, each, _ in state},
            "the order of the tensors": order.hexdigest()[:12],
            "the number of processes in each host": str(self.group.size()),
        }

    def find_launch(self) -> LaunchConfig:
        """The launch in the job of `torch.distributed`, of which each group is one rank."""
        ranks, world = dist.get_process_group_ranks(self.group), dist.get_world_size()
        size, first = len(ranks), ranks[0]
        if size == world:
            if size > 1 and dist.get_rank() == first:
                log.warning(
                    "The model is wrapped over all %d processes, which makes them one solver, so "
                    "IBSync has nothing to do. With several hosts, wrap it over "
                    "ibsync.host_group(), or give peers=",
                    size,
                )
            return LaunchConfig()
        if world % size or first % size or ranks != list(range(first, first + size)):
            raise InputError(
                f"The model is wrapped over the ranks {ranks} of {world}. Each process merges with "
                "those of its own index, so all hosts need equally many, with consecutive ranks. "
                "Start equally many on each machine, and wrap over ibsync.host_group()."
            )
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        hosts_here = max(1, int(local) // size) if local.isdecimal() else 1
        place = {"RANK": first // size, "WORLD_SIZE": world // size}
        place |= {"LOCAL_RANK": first // size % hosts_here, "LOCAL_WORLD_SIZE": hosts_here}
        return launch_from_environment({**os.environ, **{k: str(v) for k, v in place.items()}})

    def find_replicators(self) -> dict[int, nn.parallel.DistributedDataParallel]:
        """The DDP that holds each parameter, by the parameter's id."""
        ddps = [
            each for each in self.roots if isinstance(each, nn.parallel.DistributedDataParallel)
        ]
        return {id(parameter): each for each in ddps for parameter in each.parameters()}

    def reshard(self) -> None:
        """Drop the whole weights that FSDP2 keeps after a forward pass with no backward pass."""
        if fsdp := self.is_sharded and sys.modules.get("torch.distributed.fsdp"):
            for each in self.module.modules():
                if isinstance(each, fsdp.FSDPModule):
                    each.reshard()


def is_shard(tensor: object) -> bool:
    """Whether it is a DTensor. Where none has been made, their module is not even imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def find_wrap(model: nn.Module) -> Wrap | None:
    """Return None for a bare model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    groups = []
    for each in model.modules():
        if isinstance(each, nn.parallel.DistributedDataParallel):
            groups.append((each.process_group, next(each.parameters()).device))
        elif fsdp and isinstance(each, fsdp.FullyShardedDataParallel):
            raise InputError("IBSync takes FSDP2, not FullyShardedDataParallel. Use fully_shard().")
        elif fsdp and isinstance(each, fsdp.FSDPModule):
            each.reshard()
    shards = [(name, each) for name, each in model.named_parameters() if is_shard(each)]
    groups += [_find_group(name, each) for name, each in shards]
    if not groups:
        return None
    if len({tuple(dist.get_process_group_ranks(group)) for group, _ in set(groups)}) > 1:
        raise InputError(
            "The parts of the model are wrapped over different process groups. Give all of them "
            "ibsync.host_group(), or a mesh of it."
        )
    plain = getattr(model, "_orig_mod", model)
    plain = plain.module if isinstance(plain, nn.parallel.DistributedDataParallel) else model
    return Wrap(plain, *groups[0], is_sharded=bool(shards), roots=tuple(_list_outermost(model)))


def check_optimizers(optimizers: Sequence[Optimizer], parameters: Iterable[Tensor]) -> None:
    """Refuse an optimizer whose state or parameters are in no process's share."""
    optim = sys.modules.get("torch.distributed.optim")
    if any(isinstance(each, getattr(optim, "ZeroRedundancyOptimizer", ())) for each in optimizers):
        raise InputError(
            "IBSync cannot save or send the state of a ZeroRedundancyOptimizer. To shard the "
            "optimizer's state, use fully_shard() and a plain optimizer."
        )
    known = set(map(id, parameters))
    groups = [group["params"] for each in optimizers for group in each.param_groups]
    if stray := [each for group in groups for each in group if id(each) not in known]:
        raise InputError(
            f"The optimizer has a parameter of shape {tuple(stray[0].shape)} that the wrapped "
            "model lacks. Put all parameters in the model, and make the optimizer after "
            "fully_shard()."
        )


def _list_outermost(module: nn.Module) -> Iterator[nn.Module]:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if isinstance(module, (nn.parallel.DistributedDataParallel, sharded)):
        yield module
    else:
        for each in module.children():
            yield from _list_outermost(each)


def _find_group(name: str, tensor: Tensor) -> tuple[dist.ProcessGroup, torch.device]:
    mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
    axes = [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1]
    if any(placements[axis].is_replicate() for axis in axes):
        raise InputError(
            f"{name} is replicated over its mesh, as by HSDP, and IBSync takes the place of that "
            f"dimension. Shard over one host only: give fully_shard mesh={_ONE_HOST}."
        )
    if len(axes) > 1:
        raise InputError(
            f"{name} is sharded along {len(axes)} dimensions of a mesh, and IBSync takes one. "
            f"Give fully_shard mesh={_ONE_HOST}."
        )
    return mesh.get_group(axes[0] if axes else 0), torch.device(mesh.device_type)


def _describe_shards(tensor: Tensor) -> str:
    return f", sharded as {tensor.placements[-1]!r}" if is_shard(tensor) else ""  # type: ignore[attr-defined]
