"""A host as one solver: the processes of a model that is wrapped in DDP or sharded by FSDP2."""
