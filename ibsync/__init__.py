"""Data-parallel SGD in which nobody waits."""

__version__ = "0.1.0"
