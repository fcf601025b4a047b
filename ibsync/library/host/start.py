"""Puts together the parts of `IBSync` for one process of a host."""

from collections.abc import Callable, Mapping
from typing import Any

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import InputError
from ibsync.library.host.loop import HostLoop
from ibsync.library.host.processes import Host
from ibsync.library.host.rank import HostRank
from ibsync.library.host.sharded_state import HostCheckpoint, ShardedUserState
from ibsync.library.host.wrap import Wrap
from ibsync.sync.merge.policy import MergeOptions


def make_loop(
    wrap: Wrap,
    optimizer: object,
    launch: LaunchConfig,
    settings: Settings,
    rule: MergeOptions,
    on_sample: Callable[[], None],
    state: Mapping[str, Any] | None,
    checkpoint: object,
    resume: object,
) -> HostLoop:
    """All processes of the wrap's group must call it. If one fails, the others are told why."""
    if settings.mode == "sync" and not launch.alone:
        raise InputError(
            "Sync mode takes a bare model, with a rank for each process. For a model that DDP has "
            "wrapped or FSDP2 has sharded, use async mode, or else torch's own DDP or HSDP over "
            "all hosts."
        )
    host = Host(wrap, settings.join_timeout)
    try:
        if not (host.is_one_machine or launch.alone):
            raise InputError(
                "The model is wrapped over processes of several machines, and a host of the job "
                "is on one. Wrap it over ibsync.host_group()."
            )
        return HostLoop(
            host,
            lambda loop: HostRank(wrap, host, optimizer, launch, settings, loop, rule, on_sample),
            ShardedUserState(wrap, optimizer, state),
            None if checkpoint is None else HostCheckpoint(checkpoint, wrap, host),
            resume,
            is_sharded=wrap.is_sharded,
        )
    except BaseException as error:
        host.close(f"it failed to start. {error}")
        for each in host.relay_sockets:
            each.close()
        raise
