"""The `ib-train` and `ibsync` commands: arguments and exit statuses. May import every part."""
