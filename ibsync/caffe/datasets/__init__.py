"""Makers of LMDBs and mean files. It imports `formats` and `readers`, and not torch."""
