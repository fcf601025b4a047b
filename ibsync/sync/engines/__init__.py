"""The data path of async mode. May import `job` and `merge`."""
