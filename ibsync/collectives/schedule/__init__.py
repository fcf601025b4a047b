"""Reads, checks, draws and writes schedules; `Schedule` is public. May import ir and topologies."""

from ibsync.collectives.schedule.checked import Schedule

__all__ = ["Schedule"]
