"""MSCCL's language for schedules, in both dialects. May import ir, topologies and schedule."""

from ibsync.collectives.language.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Buffer,
    Chunk,
    Collective,
    ReduceChunk,
    ReduceScatter,
)
from ibsync.collectives.language.program import (
    XML,
    Check,
    MSCCLProgram,
    Ref,
    ThreadblockPolicy,
    chunk,
)

SCCLProgram = MSCCLProgram  # Its name in the older dialect.

__all__ = [
    "XML",
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Buffer",
    "Check",
    "Chunk",
    "Collective",
    "MSCCLProgram",
    "ReduceChunk",
    "ReduceScatter",
    "Ref",
    "SCCLProgram",
    "ThreadblockPolicy",
    "chunk",
]
