"""`IBSync` in sync mode. May import `model`."""
