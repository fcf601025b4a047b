"""Nets: their graphs, weights and passes. It imports `formats`, `ops` and `layers`."""
