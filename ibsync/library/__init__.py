"""`IBSync` and its sampler. May import `sync` and all that it does."""
