"""`ib-train`'s run, from its solver processes to the last snapshot. Private."""
