"""The exceptions that ibsync raises. Each message names the thing, the cause and the way out."""


class IBSyncError(Exception):
    """The base of every error that ibsync raises on purpose."""


class InputError(IBSyncError, ValueError):
    """An argument, a setting or a file is wrong. Commands exit with status 2."""


class ChannelError(IBSyncError):
    """A network device cannot be opened, or does not reach the other ranks."""


class ClusterError(IBSyncError):
    """The job could not be formed, or cannot go on."""


class CutOffError(ClusterError):
    """This rank has lost its job, and may find it again or help to form it anew."""


class DivergedError(IBSyncError):
    """A loss or a weight is no longer finite."""


class ClosedError(IBSyncError):
    """An `IBSync` was used after it had been closed."""


def exit_status(error: IBSyncError) -> int:
    """Return the status with which a command exits after this error."""
    return 2 if isinstance(error, InputError) else 1
