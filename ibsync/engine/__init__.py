"""Native code: the protocol core, vector kernels and data paths. Private."""
