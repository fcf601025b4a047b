"""The leasing of iterations, with no I/O. Of `train`'s folders it imports only `protocol`."""
