"""Lays a net's blobs out in one flat tensor, with shared blobs once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ibsync.caffe.caffe_pb2 import ParamSpec
from ibsync.caffe.formats import blobproto, fillers
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.ops.blob import Blob, format_shape

# Each blob starts on a cache line. The gaps hold zeros, and no update touches them.
_ALIGNMENT = 16


class Parameters:
    """The blobs of a net's layers, once the layers are set up."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self.blobs: list[Blob] = []
        """Each blob that has values of its own, in the order of Caffe's solver history."""
        self.owner: dict[Blob, Blob] = {}
        """For every blob, the one of `blobs` whose values it uses."""
        named: dict[str, tuple[Blob, ParamSpec]] = {}
        for layer in layers:
            specs = list(layer.param.param)
            if len(specs) > len(layer.blobs):
                raise layer.error(
                    f"has {len(specs)} param blocks, but {len(layer.blobs)} blobs. "
                    "Remove those that are left over."
                )
            specs += [ParamSpec() for _ in layer.blobs[len(specs) :]]
            for blob, spec in zip(layer.blobs, specs, strict=True):
                owner = blob
                if spec.name:
                    owner, agreed = named.setdefault(spec.name, (blob, ParamSpec()))
                    spec = _share(layer, blob, spec, owner, agreed)
                # Statistics are never learnt, whatever the param blocks of an old net say.
                owner.lr_mult = 0.0 if owner.statistic else spec.lr_mult
                owner.decay_mult = spec.decay_mult
                self.owner[blob] = owner
                if owner is blob:
                    self.blobs.append(blob)

    def allocate(self, device: torch.device, trained: Sequence[Layer] = ()) -> Tensor:
        """Give each blob its first values, or those of the `trained` layer of the same name."""
        borrowed = self.borrow(trained)
        size = 0
        for blob in self.blobs:
            if blob not in borrowed:
                blob.offset = size
                size += blob.size + -blob.size % _ALIGNMENT
        weights = torch.zeros(size, dtype=torch.float32, device=device)
        for layer in self._layers:
            for index, blob in enumerate(layer.blobs):
                owner = self.owner[blob]
                if owner is not blob:
                    same = owner.shape == blob.shape
                    blob.data = owner.data if same else owner.data.view(blob.shape)
                elif blob in borrowed:
                    blob.data = borrowed[blob].data.detach()
                else:
                    blob.data = blob.view(weights)
                    _initialise(layer, index)
        return weights

    def borrow(self, trained: Sequence[Layer]) -> dict[Blob, Blob]:
        """Pair blobs with those of the `trained` layers of the same name, whose shapes must fit."""
        by_name = {layer.name: layer for layer in trained if layer.blobs}
        borrowed: dict[Blob, Blob] = {}
        for layer in self._layers:
            if layer.blobs and (source := by_name.get(layer.name)):
                ours, theirs = (
                    ", ".join(format_shape(blob.shape) for blob in each.blobs)
                    for each in (layer, source)
                )
                if ours != theirs:
                    raise layer.error(
                        f"has blobs of {ours} when testing, but of {theirs} when training. "
                        "Give both nets inputs of the same size."
                    )
                borrowed.update(zip(layer.blobs, source.blobs, strict=True))
        return borrowed


def _share(layer: Layer, blob: Blob, spec: ParamSpec, owner: Blob, agreed: ParamSpec) -> ParamSpec:
    """Check that a blob can use its owner's values, and return the multipliers that they share."""
    if blob.shape != owner.shape:
        if spec.share_mode != ParamSpec.PERMISSIVE or blob.size != owner.size:
            raise layer.error(
                f'shares param "{spec.name}" with shape {format_shape(blob.shape)}, but '
                f"{owner.name} has {format_shape(owner.shape)}. Make them equal, or rename one."
            )
        owner.channels_last = False  # Only in Caffe's order can values be seen in two shapes.
    for field in ("lr_mult", "decay_mult"):
        if spec.HasField(field):
            if agreed.HasField(field) and getattr(agreed, field) != getattr(spec, field):
                raise layer.error(
                    f'shares param "{spec.name}" with {owner.name}, but gives it another {field}.'
                )
            setattr(agreed, field, getattr(spec, field))
    if owner is not blob:
        owner.is_shared = blob.is_shared = True
    return agreed


def _initialise(layer: Layer, index: int) -> None:
    blob = layer.blobs[index]
    if index < len(layer.param.blobs):
        values = blobproto.decode(layer.param.blobs[index], f"{layer.spec.label}: blob {index}")
        if not blobproto.fits(values.shape, blob.shape):
            raise layer.error(
                f"lists values of shape {format_shape(values.shape)} for a blob of "
                f"{format_shape(blob.shape)}."
            )
        blob.assign(values)
    elif blob.filler.type == "constant":
        blob.data.fill_(blob.filler.value)
    else:
        blob.assign(fillers.fill(blob.filler, blob.shape, layer.rng("blob", index)))
