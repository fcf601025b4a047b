"""What runs in a solver's process. Of `train`'s folders it imports only `protocol`."""
