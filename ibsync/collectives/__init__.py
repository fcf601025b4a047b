"""`Group` and its collectives. May import config, engine, channels and cluster."""
