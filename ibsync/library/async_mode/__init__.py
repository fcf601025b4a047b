"""`IBSync` in async mode. May import `model`."""
