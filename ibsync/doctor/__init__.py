"""Checks of one machine and of links. May import config, engine, channels and cluster."""
