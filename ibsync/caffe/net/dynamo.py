"""Takes a net past Dynamo, with which a strict `torch.export` starts.

Dynamo cannot read the layers, whose settings are protobuf messages. So the pass is one node of its
graph, and the export's next stage records the operations within. Importing this takes seconds.
"""

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator

from ibsync.caffe.net import tracing


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Tell an export from `torch.compile`, which must keep Caffe's gradients and recurrent state.

    `torch.compiler.is_exporting` is absent from the older versions of torch.
    """
    return bool(InstructionTranslator.current_tx().export)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(key: int, inputs: list[Tensor], blobs: list[Tensor]) -> list[Tensor]:
    """Record a pass of the module that was registered under this key."""
    run = tracing.runs[key]()
    assert run is not None
    return run(inputs, blobs)
