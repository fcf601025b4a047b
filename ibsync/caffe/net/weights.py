"""Moves weights between a net and .caffemodel files, matching layers by name."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ibsync.caffe.caffe_pb2 import LayerParameter
from ibsync.caffe.formats import blobproto, files, saved_files
from ibsync.caffe.formats.blobproto import Array
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops.blob import Blob, Shape, format_shape, to_numpy
from ibsync.errors import InputError
from ibsync.text import printable

log = logging.getLogger("ibsync")


def find(lists: Sequence[str | Path], folder: Path) -> list[Path]:
    """Return the files that are named. Each entry may name several, with commas between them."""
    return [
        files.find(name.strip(), folder, "The weights are")
        for each in map(str, lists)
        for name in ([each] if files.search(each, folder) else each.split(","))
    ]


def load(net: Net, paths: Sequence[Path], tested: Sequence[Net] = ()) -> list[str]:
    """Copy weights in, later files over earlier ones. Return the layers that got none.

    The `tested` nets use the blobs of `net`. Those that they alone have are copied in too.
    """
    layers, owner = list(net.layers), dict(net.parameters.owner)
    trained = {layer.name for layer in layers if layer.blobs}
    for each in tested:
        owner |= each.parameters.owner
        layers += [
            layer
            for layer in each.layers
            if layer.name not in trained and any(owner[blob] is blob for blob in layer.blobs)
        ]
    copied: dict[str, None] = {}
    unused: dict[str, None] = {}
    for path in paths:
        model = saved_files.read_model(path)
        for each in (net, *tested):
            _split_batch_norms(each, model, path)
        assignments = _match(layers, owner, model, path)
        for blob, values in assignments:
            blob.assign(values)
        names = {layer.name for layer in layers if layer.blobs}
        copied |= dict.fromkeys(name for name in model if name in names)
        unused |= dict.fromkeys(name for name in model if name not in names)
    filled = {owner[blob] for layer in layers if layer.name in copied for blob in layer.blobs}
    fresh = [
        layer.name for layer in layers if any(owner[blob] not in filled for blob in layer.blobs)
    ]
    shown = _listed(map(str, paths))
    log.info("Layers copied from %s: %s", shown, _listed(copied) or "none")
    if fresh:
        log.info("Layers that start fresh, from their fillers: %s", _listed(fresh))
    if unused:
        log.info("Layers of %s that are unused: %s", shown, _listed(unused))
    if not copied:
        log.warning("No layer was copied from %s, as none has the name of a layer here", shown)
    return fresh


def _listed(names: Iterable[str]) -> str:
    return printable(", ".join(names))


def _split_batch_norms(net: Net, model: dict[str, dict[int, Array]], path: Path) -> None:
    """Move the scales and biases of NVCaffe's BatchNorm layers to the Scale layers after them."""
    for node in net.nodes:
        stored = model.get(node.layer.name, {})
        if node.layer.param.type != "BatchNorm" or stored.keys() != set(range(5)):
            continue
        if stored[2].size != 1:  # The order of an older NVCaffe.
            continue
        readers = [reader.layer for reader in node.tops[0].readers]
        kinds = [(each.param.type, len(each.blobs), each.name in model) for each in readers]
        if kinds != [("Scale", 2, False)]:
            raise node.layer.error(
                f"has a scale and a bias of its own in {path}, as in NVCaffe. Put a new Scale "
                "layer with bias_term: true right after it, and they are loaded into that."
            )
        model[readers[0].name] = {0: stored.pop(3), 1: stored.pop(4)}


def _match(
    layers: Sequence[Layer], owner: dict[Blob, Blob], model: dict[str, dict[int, Array]], path: Path
) -> list[tuple[Blob, Array]]:
    pairs = []
    for layer in layers:
        if (stored := model.get(layer.name)) is None:
            continue
        owned = {i for i, blob in enumerate(layer.blobs) if owner[blob] is blob}
        if not owned <= stored.keys() <= set(range(len(layer.blobs))):
            raise layer.error(
                f"has {len(layer.blobs)} blobs, but {len(stored)} in {path}. Check bias_term, or "
                "rename the layer to start it afresh."
            )
        for index, values in stored.items():
            blob = layer.blobs[index]
            if not blobproto.fits(values.shape, blob.shape):
                raise layer.error(
                    f"has a blob of {format_shape(blob.shape)}, but one of "
                    f"{format_shape(values.shape)} in {path}. Rename the layer to start it afresh."
                )
            if not np.isfinite(values).all():
                raise InputError(
                    f"{path}: {blob.name} holds values that are not finite. The file is corrupt, "
                    "or its run had diverged; use an earlier snapshot."
                )
            pairs.append((blob, values))
    return pairs


class Layout:
    """Where a built net's blobs lie in its flat weights. It needs no net, and can be pickled."""

    def __init__(self, net: Net) -> None:
        owners = net.parameters.owner
        places = {
            blob: Blob(
                blob.name,
                blob.shape,
                blob.filler,
                channels_last=blob.channels_last,
                offset=blob.offset,
            )
            for blob in net.parameters.blobs
        }
        self._name, self._places = net.spec.name, list(places.values())
        self._layers = [
            (layer.param, [(places[owners[b]], b.shape, owners[b] is b) for b in layer.blobs])
            for layer in net.layers
        ]

    def split(self, rows: Tensor) -> list[Array]:
        """Return the blobs of each row that is laid out like the weights, shared ones once."""
        return [to_numpy(place.view(row)) for row in rows for place in self._places]

    def save(self, path: Path, flat: Tensor, diffs: Tensor | None, *, hdf5: bool) -> None:
        """Write flat weights as a .caffemodel."""
        saved_files.write_model(path, self._name, self._saved(flat, diffs), hdf5=hdf5)

    def digest(self, flat: Tensor) -> str:
        """Return the SHA-256 of the float32 blobs of the binary snapshot, in order."""
        total = hashlib.sha256()
        for _, blobs in self._saved(flat, None):
            for blob in blobs:
                total.update(blob.values.tobytes())
        return total.hexdigest()

    def _saved(
        self, flat: Tensor, diffs: Tensor | None
    ) -> Iterator[tuple[LayerParameter, list[saved_files.SavedBlob]]]:
        def saved(place: Blob, shape: Shape, is_owner: bool) -> saved_files.SavedBlob:
            diff = None if diffs is None else to_numpy(place.view(diffs)).reshape(shape)
            return saved_files.SavedBlob(to_numpy(place.view(flat)).reshape(shape), diff, is_owner)

        return ((param, [saved(*each) for each in blobs]) for param, blobs in self._layers)


def save(net: Net, path: Path, *, hdf5: bool = False) -> None:
    """Write a net's weights as a .caffemodel."""
    Layout(net).save(path, net.weights, None, hdf5=hdf5)
