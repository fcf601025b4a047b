"""One module for each training framework, built on ibsync's public names alone.

The frameworks are optional, so this package imports none of them.
"""
