"""A solver's test nets, their place in the data, and the blobs that only they have."""

from collections.abc import Callable, Iterator, Sequence

from ibsync.caffe.caffe_pb2 import ResumeState
from ibsync.caffe.formats import blobproto
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.net import evaluate
from ibsync.caffe.net.evaluate import TestResult
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops.blob import Blob, format_shape, to_numpy

_BlobKey = tuple[int, str, int]  # A test net, a layer's name, and an index in the layer.


class TestNets:
    """Nets that test the weights of `trained`.

    They are built on first use, as a rank that never tests may lack their data. Until then, the
    blobs of an imported state are kept as they came.
    """

    def __init__(self, nets: Sequence[Net], trained: Net) -> None:
        self.nets, self._trained = nets, trained
        self._built = 0
        self._next_batch = [0] * len(nets)
        self._imported: dict[_BlobKey, ResumeState.TestBlob] = {}

    def build(self) -> None:
        """Open the data and fill the blobs, unless that is done."""
        for number in range(self._built, len(self.nets)):
            self.nets[number].build(trained=self._trained, weight_copies=1)
            self._built += 1
            self._assign_imported(number)

    def run(
        self, batch_counts: Sequence[int], before_batch: Callable[[], None]
    ) -> list[TestResult]:
        """Run each built net from where its last whole test stopped."""
        plan = zip(self._next_batch, batch_counts, strict=False)
        ranges = [range(start, start + count) for start, count in plan]
        results = [
            evaluate.average(net, evaluate.run_batches(net, batches, before_batch))
            for net, batches in zip(self.nets, ranges, strict=True)
        ]
        self._next_batch = [batches.stop for batches in ranges]
        return results

    def export_to(self, state: ResumeState) -> None:
        """Add the positions and the blobs to a state."""
        state.next_test_batch.extend(self._next_batch)
        state.test_blobs.extend(self._imported.values())
        for number in range(self._built):
            for layer, index, blob in self._own_blobs(number):
                saved = state.test_blobs.add(net=number, layer=layer.name, index=index)
                blobproto.encode(to_numpy(blob.data), saved.value)

    def import_from(self, state: ResumeState) -> None:
        """Take the positions and the blobs from a state."""
        if len(state.next_test_batch) == len(self.nets):
            self._next_batch = list(state.next_test_batch)
        self._imported = {(each.net, each.layer, each.index): each for each in state.test_blobs}
        for number in range(self._built):
            self._assign_imported(number)

    def _own_blobs(self, number: int) -> Iterator[tuple[Layer, int, Blob]]:
        net = self.nets[number]
        borrowed = net.parameters.borrow(self._trained.layers)
        for layer in net.layers:
            for index, blob in enumerate(layer.blobs):
                if net.parameters.owner[blob] is blob and blob not in borrowed:
                    yield layer, index, blob

    def _assign_imported(self, number: int) -> None:
        for layer, index, blob in self._own_blobs(number):
            if saved := self._imported.pop((number, layer.name, index), None):
                values = blobproto.decode(saved.value, f"The snapshot's {blob.name}")
                if not blobproto.fits(values.shape, blob.shape):
                    raise layer.error(
                        f"has a blob of {format_shape(blob.shape)}, but one of "
                        f"{format_shape(values.shape)} in the snapshot. Rename the layer to start "
                        "it afresh."
                    )
                blob.assign(values)
