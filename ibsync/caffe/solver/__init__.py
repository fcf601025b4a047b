"""Solvers: update rules, tests and snapshots. It imports `net` and what that may import."""
