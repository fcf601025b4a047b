"""Schedules: reading, checking, drawing and writing them. Only `Schedule` is public."""

from ibsync.collectives.schedule.checked import Schedule

__all__ = ["Schedule"]
