"""Puts together the parts of `IBSync` for one process of a host."""

from collections.abc import Callable, Mapping
from typing import Any

from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import InputError
from ibsync.library.host.checkpoint import HostCheckpoint, ShardedCheckpoint
from ibsync.library.host.loop import AsyncHostLoop, HostLoop
from ibsync.library.host.member import HostMember
from ibsync.library.host.processes import Host
from ibsync.library.host.rank import HostRank
from ibsync.library.host.sharded_state import ShardedUserState
from ibsync.library.host.sync_loop import SyncHostLoop
from ibsync.library.host.sync_rank import SyncHostRank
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
    host = Host(wrap, settings.join_timeout)
    try:
        if not (host.is_one_machine or launch.alone):
            raise InputError(
                "The model is wrapped over processes of several machines, and a host of the job "
                "is on one. Wrap it over ibsync.host_group()."
            )
        make_file = ShardedCheckpoint if wrap.is_sharded else HostCheckpoint
        is_sync = settings.mode == "sync" and not launch.alone

        def make_rank(loop: HostLoop) -> HostMember:
            if is_sync:
                return SyncHostRank(wrap, host, optimizer, launch, settings, loop)
            return HostRank(wrap, host, optimizer, launch, settings, loop, rule, on_sample)

        return (SyncHostLoop if is_sync else AsyncHostLoop)(
            host,
            make_rank,
            ShardedUserState(wrap, optimizer, state),
            None if checkpoint is None else make_file(checkpoint, wrap, host),
            resume,
            is_sharded=wrap.is_sharded,
        )
    except BaseException as error:
        host.close(f"it failed to start. {error}")
        for each in host.relay_sockets:
            each.socket.close()
        raise
