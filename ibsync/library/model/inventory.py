"""Finds a model's tensors, checks them, and gives each its role."""

import enum
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ibsync.errors import InputError
from ibsync.library.model.array import unsupported_model

_MERGEABLE = (torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex32)

Walk = Callable[[nn.Module], Iterator[tuple[str, Tensor, bool]]]  # As `walk_state`.


class Role(enum.IntEnum):
    """How a tensor is kept in step."""

    LEARNT = 0  # By the merge rule. Frozen parameters too, as they may be thawed.
    AVERAGED = 1
    COPIED = 2  # What cannot be added up, such as counters and masks.


@dataclass(eq=False)
class Item:
    """One of the model's tensors, and its place in the flat buffer."""

    name: str
    tensor: Tensor  # The one that has this name now.
    role: Role
    is_buffer: bool = False
    form: str = field(init=False)  # At the start.
    template: Tensor = field(init=False)  # Of that form, with no memory.
    start: int = 0
    aliases: dict[str, int] = field(default_factory=dict)  # Those within it, and their offsets.
    part_of: Tensor | None = None  # The model's own tensor, if this one is only a share of it.

    @property
    def whole(self) -> Tensor:
        return self.tensor if self.part_of is None else self.part_of

    @property
    def version(self) -> tuple[int, int]:
        """It changes at each write that autograd sees."""
        return id(self.whole), 0 if self.whole.is_inference() else self.whole._version

    @property
    def may_be_stepped(self) -> bool:
        return self.whole.requires_grad or self.whole.grad is not None

    def __post_init__(self) -> None:
        self.form = describe(self.tensor)
        self.template = torch.empty_like(self.tensor.data, device="meta")


def describe(tensor: Tensor) -> str:
    order = _memory_order(tensor)
    layout = "" if order == sorted(order) else f" in memory order {order}"
    return f"{tuple(tensor.shape)} of {_dtype(tensor)}{layout}"


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills its memory, with no gaps and no repeats."""
    rest = [axis for axis, size in enumerate(tensor.shape) if size <= 1]
    return tensor.data.permute([*_memory_order(tensor), *rest]).is_contiguous()


def flatten(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as a flat tensor of real numbers."""
    flat: Tensor = tensor.data.as_strided([tensor.numel()], [1])
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat


def list_optimizers(given: object) -> list[Optimizer]:
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    for each in listed:
        if not isinstance(each, Optimizer):
            raise InputError(
                f"The optimizer is a {type(each).__name__}, not one of torch's. Give IBSync the "
                "optimizer that it wraps, or none, and call step() after each update."
            )
        if not hasattr(each, "_optimizer_step_pre_hooks"):
            raise InputError(
                f"{type(each).__name__} takes no hooks, as it skips Optimizer.__init__. Give "
                "IBSync the optimizer that it wraps, or none, and call step() after each update."
            )
        # A wrapper that skips Optimizer.__init__ would run no hooks until its zero_grad().
        if not getattr(type(each).step, "hooked", False):
            each._patch_step_function()
    return [each for each in listed if isinstance(each, Optimizer)]


def name_tensors(model: object) -> dict[str, Tensor]:
    """Name the tensors of anything but a module. An iterator is used up."""
    cupy = sys.modules.get("cupy")
    pairs: Iterable[tuple[str, object]]
    if isinstance(model, Tensor) or (cupy and isinstance(model, cupy.ndarray)):
        pairs = [("the tensor", model)]
    elif isinstance(model, Mapping):
        pairs = [(str(name), each) for name, each in model.items()]
    elif isinstance(model, list | tuple | Iterator):
        pairs = [
            each if isinstance(each, tuple) and len(each) == 2 else (f"tensor {index}", each)
            for index, each in enumerate(model)
        ]
    else:
        raise unsupported_model(model)
    named = {}
    for name, each in pairs:
        if cupy and isinstance(each, cupy.ndarray):
            if not torch.cuda.is_available():
                raise InputError(
                    "For a CuPy array IBSync needs a CUDA build of torch. Install one."
                )
            each = torch.utils.dlpack.from_dlpack(each)
        if not isinstance(each, Tensor):
            raise InputError(
                f"Give IBSync only tensors: {name} is a {type(each).__name__}. Several modules go "
                "in one nn.ModuleList."
            )
        named[name] = each
    return named


def take_inventory(
    model: nn.Module | Mapping[str, Tensor], optimizers: Sequence[Optimizer], walk: Walk
) -> tuple[list[Item], dict[str, Tensor]]:
    """List the tensors in the order of the flat buffer, with those that share memory only once.

    Also return, by name, those that no module holds.
    """
    optimized = {
        f"the optimizer's param_groups[{index}][{place}]": each
        for index, group in enumerate(g for optimizer in optimizers for g in optimizer.param_groups)
        for place, each in enumerate(group["params"])
    }
    trained = {id(each) for each in optimized.values()}
    found = list(_assign_roles(walk(model)) if isinstance(model, nn.Module) else _hold(model))
    own = {id(item.tensor) for item in found}
    loose = {name: each for name, each in optimized.items() if id(each) not in own}
    found += _hold(loose)
    items = sorted(_without_aliases(found), key=lambda item: item.role)
    merged = [item for item in items if item.role != Role.COPIED and item.tensor.numel()]
    if not merged:
        raise InputError("IBSync was given no weights. The model, or the list, is empty.")
    if trained and own and not trained & own:
        raise InputError(
            "The optimizer holds none of the model's parameters. Make it from model.parameters(), "
            "after the model has been moved to its device. If it holds master copies of them, give "
            "IBSync the list of those in place of the model."
        )
    device = merged[0].tensor.device
    for item in merged:
        if (other := item.tensor.device) != device:
            raise InputError(
                f"{merged[0].name} is on {device}, but {item.name} is on {other}. A rank's weights "
                "must be on one device; start one rank for each GPU."
            )
    return items, loose if isinstance(model, nn.Module) else {**model, **loose}


def check_kinds(model: nn.Module) -> None:
    """Refuse what neither mode can train."""
    for name, parameter in model.named_parameters():
        _check_kind(name, parameter)


def plain_prefix(path: str) -> str:
    """What comes before the names of a module's tensors, without torch.compile's wrapper."""
    return f"{path}.".replace("_orig_mod.", "").lstrip(".")


def walk_state(model: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield the parameters and the dense, persistent buffers, as (name, tensor, is_buffer)."""
    for path, module in model.named_modules():
        prefix = plain_prefix(path)
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield prefix + key, parameter, False
        for key, buffer in module._buffers.items():
            if buffer is None or key in module._non_persistent_buffers_set or _is_sparse(buffer):
                continue
            yield prefix + key, buffer, True


def _assign_roles(state: Iterable[tuple[str, Tensor, bool]]) -> Iterator[Item]:
    for name, tensor, is_buffer in state:
        _check_kind(name, tensor)
        if is_buffer:
            yield Item(name, tensor, Role.AVERAGED if can_merge(tensor) else Role.COPIED, True)
        elif tensor.requires_grad or can_merge(tensor):
            check_learnt(name, tensor)
            yield Item(name, tensor, Role.LEARNT)
        else:
            yield Item(name, tensor, Role.COPIED)


def _hold(tensors: Mapping[str, Tensor]) -> Iterator[Item]:
    for name, tensor in tensors.items():
        _check_kind(name, tensor)
        check_learnt(name, tensor)
        yield Item(name, tensor, Role.LEARNT)


def _without_aliases(items: list[Item]) -> list[Item]:
    """Drop each tensor that lies within another, since it moves with that one."""
    extents = []
    for index, item in enumerate(items):
        if (tensor := item.tensor).numel() and is_dense(tensor):
            begin = tensor.data_ptr()
            extents.append((begin, -(begin + tensor.nbytes), item.role, index))
    dropped, holder, first, reach = set(), 0, 0, 0
    for begin, minus_end, _, index in sorted(extents):
        if begin >= reach:
            holder, first, reach = index, begin, -minus_end
        elif -minus_end <= reach:
            dropped.add(index)
            items[holder].aliases[items[index].name] = begin - first
        else:
            raise InputError(
                f"{items[holder].name} and {items[index].name} share a part of their memory. "
                "Give one of them its own, with clone()."
            )
    return [item for index, item in enumerate(items) if index not in dropped]


def _check_kind(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{name} is lazy. Run the model once before giving it to IBSync.")
    if _is_sparse(tensor):
        raise InputError(f"{name} is sparse, and IBSync needs dense weights. Use to_dense().")
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps or tensor.is_quantized or tensor.is_nested:
        raise InputError(
            f"{name} is a sharded, quantized or nested {type(tensor).__name__}. IBSync needs plain "
            "tensors, or the whole module if FSDP2 has sharded it."
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is on {tensor.device}. Move it to the CPU or to a CUDA device.")


def check_learnt(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _MERGEABLE:
        raise InputError(
            f"{name} is of {_dtype(tensor)}, and IBSync trains float32, bfloat16, float16 and "
            "complex64. Convert it to one of those."
        )
    if not is_dense(tensor):
        raise InputError(f"{name} has gaps or repeats in its memory. Make it contiguous().")
    if not _is_finite(tensor):
        raise InputError(f"{name} holds values that are not finite. Initialise all of it.")


def can_merge(tensor: Tensor) -> bool:
    return tensor.dtype in _MERGEABLE and is_dense(tensor) and _is_finite(tensor)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(each.isfinite() for each in flatten(tensor).aminmax())


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def _memory_order(tensor: Tensor) -> list[int]:
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    return sorted(axes, key=lambda axis: -tensor.stride()[axis])


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
