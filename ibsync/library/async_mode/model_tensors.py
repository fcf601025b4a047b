"""Tracks where a model's tensors lie, since user code may replace, resize or free them."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from ibsync.errors import InputError
from ibsync.library.model import inventory
from ibsync.library.model.inventory import Item, Role

_values = operator.methodcaller("values")
_dtype = operator.attrgetter("dtype")
_ADVICE = "Move, convert, prune and extend the model before or after the with block."


class ModelTensors:
    """A model's tensors. No address of theirs may be used unless `refresh` has just been called.

    A parameter must keep its shape, dtype and device. A buffer need not: one that changes is
    listed in `changed_buffers` from then on, and is each rank's own until the end.
    """

    def __init__(
        self, model: nn.Module | Mapping[str, Tensor], optimizers: Sequence[Optimizer]
    ) -> None:
        self.module = model if isinstance(model, nn.Module) else None
        self.items, self._loose = inventory.take_inventory(model, optimizers, self._walk)
        self.merged = [item for item in self.items if item.role != Role.COPIED]
        self.merged = [item for item in self.merged if item.tensor.numel()]
        self.device = self.merged[0].tensor.device
        self.changed_buffers: set[str] = set()
        self._optimizers = optimizers
        self._unmerged = [i for i in self.items if i.role == Role.COPIED and not i.is_buffer]
        self._look()
        self._first_names = set(self.named)
        self._checked = self._rows()
        self._optimizers_fit = True
        self._is_sound = True  # Whether the last change could be followed.

    def refresh(self) -> bool:
        """Return whether a tensor has moved. Raise at a change that cannot be followed."""
        for item in self._unmerged:
            if item.tensor.requires_grad:
                raise InputError(
                    f"{item.name} has been thawed, but as {item.form}, or with values that are "
                    "not finite, it cannot be merged. Make it finite float32 before IBSync starts."
                )
        is_same = self._holdings == self._list_holdings() and self._layout == self._list_layout()
        if is_same and self._is_sound:
            return False
        self._look()
        before, now = self._checked, self._rows()
        moved = {name for name in before | now if before.get(name) != now.get(name)}
        was_sound, self._is_sound = self._is_sound, False
        self._check(moved if was_sound else {*before, *now})
        self._checked, self._is_sound = now, True
        return not was_sound or any(item.name in moved for item in self.merged)

    def overwrite(self, name: str, values: Tensor, tensor: Tensor | None = None) -> None:
        """Give a tensor these values. A buffer takes their shape and dtype too, or is made."""
        tensor = self.named.get(name, tensor)
        if tensor is None:
            path, _, key = name.rpartition(".")
            if (holder := self.modules().get(path)) is not None:
                holder.register_buffer(key, values.to(self.device))
        elif (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
            tensor.data = values.to(tensor.device)
        else:
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # If expanded.
            tensor.data[once].copy_(values[once])

    def modules(self) -> dict[str, nn.Module]:
        named = self.module.named_modules() if self.module is not None else ()
        return {inventory.plain_prefix(path).rstrip("."): module for path, module in named}

    def _walk(self, module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
        return inventory.walk_state(module)

    def _look(self) -> None:
        state = list(self._walk(self.module)) if self.module is not None else []
        self.named = {name: tensor for name, tensor, _ in state} | self._loose
        modules = self.module.modules() if self.module is not None else ()
        holders = [
            holder
            for each in modules
            for holder in (each._modules, each._parameters, each._buffers)
        ]
        self._filled = [each for each in holders if len(each)]
        self._empty = [each for each in holders if not len(each)]
        # While these are kept, no new object can have the id of an old one.
        self._held = list(itertools.chain.from_iterable(map(_values, self._filled)))
        self._holdings = self._list_holdings()
        self._tensors = list(self.named.values())
        self._storages = [each.untyped_storage() for each in self._tensors]
        self._layout = self._list_layout()

    def _list_holdings(self) -> list[int]:
        ids = list(map(id, itertools.chain.from_iterable(map(_values, self._filled))))
        ids.append(sum(map(len, self._empty)))
        return ids + [len(g["params"]) for each in self._optimizers for g in each.param_groups]

    def _list_layout(self) -> tuple[list[object], ...]:
        questions = Tensor.data_ptr, Tensor.size, Tensor.stride, _dtype
        sizes: list[object] = list(map(UntypedStorage.nbytes, self._storages))
        return *(list(map(question, self._tensors)) for question in questions), sizes

    def _rows(self) -> dict[str, tuple[object, ...]]:
        rows = zip(map(id, self._tensors), *self._layout, strict=True)
        return dict(zip(self.named, rows, strict=True))

    def _check(self, moved: set[str]) -> None:
        for name in moved - self._first_names:
            if name in self.named and self.named[name].requires_grad:
                gone = any(i.name not in self.named and not i.is_buffer for i in self.items)
                if not gone:  # Or it is one of those under a new name, which is the better message.
                    raise InputError(f"{name} was added after IBSync had started. {_ADVICE}")
        for item in self.items:
            if item.name in moved or not moved.isdisjoint(item.aliases):
                self._follow(item)
        self._check_apart()
        self._optimizers_fit = False

    def _follow(self, item: Item) -> None:
        tensor = self.named.get(item.name)
        if tensor is not None and not _has_memory(tensor):
            raise InputError(
                f"The memory of {item.name} has been freed. It must be there in every step of the "
                "optimizer, and in step(), flush() and close()."
            )
        now = "gone" if tensor is None else inventory.describe(tensor)
        if tensor is not None and item.role != Role.COPIED and tensor.numel():
            now += "" if tensor.device == self.device else f" on {tensor.device}"
            now += "" if inventory.is_dense(tensor) else " with gaps"
        if tensor is not None:
            item.tensor = tensor
        if now != item.form and item.is_buffer:
            self.changed_buffers.add(item.name)
        elif now != item.form:
            raise InputError(
                f"{item.name} was {item.form} when IBSync started, and is now {now}. {_ADVICE}"
            )
        for name, offset in list(item.aliases.items()):
            alias = self.named.get(name)
            if alias is None or alias.data_ptr() != item.tensor.data_ptr() + offset:
                if alias is not None and alias.requires_grad:
                    raise InputError(
                        f"{name} shared its memory with {item.name} when IBSync started, and now "
                        "does not. Tie and untie weights before or after the with block."
                    )
                del item.aliases[name]

    def _check_apart(self) -> None:
        extents = [
            (item.tensor.data_ptr(), item.tensor.nbytes, item.name)
            for item in self.merged
            if item.name not in self.changed_buffers
        ]
        buffers = {item.name for item in self.merged if item.is_buffer}
        for (begin, size, one), (following, _, other) in itertools.pairwise(sorted(extents)):
            if following < begin + size:
                if buffers.isdisjoint((one, other)):
                    raise InputError(
                        f"{one} and {other} have come to share memory since IBSync started. Copy "
                        "the values with copy_(), or tie the weights before the with block."
                    )
                self.changed_buffers |= buffers & {one, other}

    def check_optimizers(self) -> None:
        """Raise if an optimizer is about to train a tensor that is not merged."""
        if self._optimizers_fit:
            return
        known = {each.data_ptr() for each in self._storages}
        for group in (each for optimizer in self._optimizers for each in optimizer.param_groups):
            for parameter in group["params"]:
                if parameter.numel() and parameter.untyped_storage().data_ptr() not in known:
                    raise InputError(
                        f"A parameter of shape {tuple(parameter.shape)} was added to the "
                        "optimizer, or replaced in the model alone. Put it in the model before "
                        "IBSync starts, frozen if need be, and load weights without assign=True."
                    )
        self._optimizers_fit = True


def _has_memory(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() >= needed
