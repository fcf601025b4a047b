"""`host_group`: the torch process group of one machine's processes."""

import os
import re
import socket
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from ibsync.errors import InputError

# A host's collectives wait while it is cut off from the job, by default for up to ten minutes.
_TIMEOUT = timedelta(minutes=30)

_known: tuple[dist.ProcessGroup | None, dist.ProcessGroup | None] = None, None  # World, host.


def host_group() -> dist.ProcessGroup | None:
    """Return the process group of this machine's processes, or None if it has only this one.

    Give it to DDP, or make FSDP2's mesh of it. Call it in all processes. It initialises
    `torch.distributed` if need be. IBSYNC_HOST_SIZE overrides the launcher's LOCAL_WORLD_SIZE.
    """
    global _known
    size = _number("IBSYNC_HOST_SIZE") or _number("LOCAL_WORLD_SIZE")
    if size == 1:
        return None
    if not dist.is_initialized():
        if "RANK" not in os.environ or _number("WORLD_SIZE") < 2:
            return None
        _init_process_group()
    if _known[0] is not dist.group.WORLD:
        ranks = _list_by_size(size) if size else _list_by_name()
        if len(ranks) == 1:
            group = None
        elif len(ranks) == dist.get_world_size():
            group = dist.group.WORLD
        else:
            group = dist.new_group(ranks, _TIMEOUT, use_local_synchronization=True)
        _known = dist.group.WORLD, group
    return _known[1]


def _init_process_group() -> None:
    """torchrun's store outlives a restart, and torch would read the last attempt's addresses there.

    Only the processes of one torchrun are sure to have the same count of restarts.
    """
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    restarts = _number("TORCHELASTIC_RESTART_COUNT", lowest=0)
    if not restarts or _number("LOCAL_WORLD_SIZE") != _number("WORLD_SIZE"):
        dist.init_process_group(backend, timeout=_TIMEOUT)
        return
    store, rank, size = next(rendezvous("env://", timeout=_TIMEOUT))
    store = PrefixStore(f"restart {restarts}", store)
    dist.init_process_group(backend, timeout=_TIMEOUT, store=store, rank=rank, world_size=size)


def _list_by_size(size: int) -> list[int]:
    rank, world = dist.get_rank(), dist.get_world_size()
    is_launchers = "LOCAL_RANK" in os.environ and not _number("IBSYNC_HOST_SIZE")
    first = rank - (_number("LOCAL_RANK", lowest=0) if is_launchers else rank % size)
    if first < 0 or first + size > world or (world % size and not is_launchers):
        raise InputError(
            f"{world} processes cannot make hosts of {size}. Set IBSYNC_HOST_SIZE to a number "
            f"that divides {world}."
        )
    return list(range(first, first + size))


def _list_by_name() -> list[int]:
    """The ranks on this machine, where no launcher has said how many there are."""
    own = torch.tensor([zlib.crc32(socket.gethostname().encode())], device="cpu")
    names = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(names, own, dist.new_group(backend="gloo"))
    return [rank for rank, name in enumerate(names) if name == own]


def _number(name: str, lowest: int = 1) -> int:
    """A variable's value, or 0 if it is not set."""
    text = os.environ.get(name, "").strip()
    if text and not (re.fullmatch(r"\d{1,9}", text, re.ASCII) and int(text) >= lowest):
        raise InputError(f"{name} is {text!r}; it must be a whole number, {lowest} or more.")
    return int(text or 0)
