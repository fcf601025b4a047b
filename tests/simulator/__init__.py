"""A deterministic simulation of whole jobs: the real protocol core and the real membership logic,
with stand-ins only for the clock and the networks. `python -m simulator --help` runs it.
"""
