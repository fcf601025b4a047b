"""A rank's stages, for both front ends and modes. Imports no other folder of `sync`."""
