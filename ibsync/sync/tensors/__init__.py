"""Contexts for torch's tensors, on the CPU or a GPU. May import `merge`."""
