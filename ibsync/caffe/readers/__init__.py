"""Readers of databases, images and lists. It imports `formats`, and not torch."""
