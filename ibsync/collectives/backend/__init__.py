"""The `torch.distributed` backend "ibsync". May import `Group` and transport.

torch imports this module in every program, through the entry point in pyproject.toml. So it loads
nothing more until a process group is asked for.
"""

from typing import Any


def register_backend() -> None:
    """Make `init_process_group("ibsync")` work. torch 2.5 and later call this by themselves."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("ibsync", _create, devices=["cpu", "cuda"])


def _create(store: Any, rank: int, size: int, timeout: Any) -> Any:
    from ibsync.collectives.backend.process_group import ProcessGroup
    from ibsync.collectives.backend.store import group_from_store

    return ProcessGroup(group_from_store(store, rank, size, timeout.total_seconds()))
