"""`IBSyncStrategy` for Lightning's Trainer and Fabric. Importing it registers the name "ibsync"."""

from ibsync import extras

extras.require("lightning", "ibsync.integrations.lightning")

from ibsync.integrations.lightning.trainer import IBSyncStrategy  # noqa: E402

__all__ = ["IBSyncStrategy"]
