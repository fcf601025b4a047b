"""Takes the job's state for a framework's checkpoint, in async mode."""

from typing import Any

from ibsync import IBSync


def merge_for_checkpoint(sync: IBSync, host_size: int) -> dict[str, Any]:
    """Return a `state_dict`, and leave the weights with all the work that it counts.

    All of a host's processes make the call.
    """
    if host_size > 1:  # A host counts only what its weights hold already.
        sync.flush()
        return sync.state_dict()
    state = sync.state_dict()
    sync.flush()
    return state
