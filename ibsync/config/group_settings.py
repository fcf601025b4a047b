from ibsync.config.settings import GroupSettings

__all__ = ["GroupSettings"]
