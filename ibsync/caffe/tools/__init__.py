"""What `ibsync check` and `ibsync time` run. It imports `formats`, `ops`, `net` and `solver`."""
