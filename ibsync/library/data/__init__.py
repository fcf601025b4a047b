"""Samplers, which give each sample to one rank in each epoch. May import `coordination`."""
