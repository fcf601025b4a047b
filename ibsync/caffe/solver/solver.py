"""One training loop's net, data, update rule and snapshots. The caller runs the loop.

Iteration i reads batch i, and draws its random numbers from the seed and i alone. So any solver
of a job can run any iteration, and a resumed run repeats the unbroken one.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ibsync.caffe.caffe_pb2 import ResumeState, SolverState
from ibsync.caffe.formats import blobproto, files, saved_files
from ibsync.caffe.formats.config import SolverConfig
from ibsync.caffe.layers.base import Layer
from ibsync.caffe.layers.batch_norm import BatchNorm
from ibsync.caffe.net import weights
from ibsync.caffe.net.evaluate import TestResult
from ibsync.caffe.net.net import Net
from ibsync.caffe.ops import memory
from ibsync.caffe.ops.blob import format_shape, to_numpy
from ibsync.caffe.solver import snapshot, snapshot_order
from ibsync.caffe.solver.checks import require_extras, require_saveable
from ibsync.caffe.solver.snapshot_contents import SnapshotContents
from ibsync.caffe.solver.testing import TestNets
from ibsync.caffe.solver.update import Updater, history_rows
from ibsync.engine import _compute
from ibsync.errors import DivergedError, InputError

__all__ = ["Solver", "StepResult", "TestResult"]

log = logging.getLogger("ibsync")


class StepResult(NamedTuple):
    """An iteration's loss, outputs and learning rate. The next step may overwrite the outputs."""

    loss: float
    tops: dict[str, Tensor]
    rate: float


class Solver:
    """Caffe's solver: a train net, test nets and an update rule.

    `seed` is the same for all solvers of a job, and `index` is this one's number in its rank.
    `on_progress` is called while a data layer catches up with a late batch. With
    `mixed_precision`, the train net's matrix products and convolutions are in bfloat16.
    """

    def __init__(
        self,
        config: SolverConfig,
        *,
        device: str | torch.device = "cpu",
        seed: int,
        index: int = 0,
        mixed_precision: bool = False,
        on_progress: Callable[[], None] | None = None,
    ) -> None:
        require_extras(config)
        self.config, self.index = config, index
        param = self._param = config.param
        # Each step frees and allocates the same tensors, and must not fault their pages in anew.
        _compute.keep_freed_memory()
        self.net = Net(
            config.train_net,
            seed=seed,
            device=device,
            runs_ahead=torch.device(device).type == "cuda",
            mixed_precision=mixed_precision,
            debug_info=param.debug_info,
            on_progress=on_progress,
        )
        tested = [
            Net(spec, seed=seed, device=device, on_progress=on_progress)
            for spec in config.test_nets
        ]
        self._nets = [self.net, *tested]
        self._tests = TestNets(tested, self.net)
        self.restored_done: list[range] | None = None
        """The iterations that a restored snapshot had done, unless all those below its own."""
        self._origin = (0, 0)
        """An iteration, and the first batch that it reads."""
        self._share = (0, 1)
        self.interruptible = False
        """True during a pass through a net, when an exception leaves the weights whole."""
        self._own_run: snapshot_order.Run | None = None  # For snapshots that are given none.
        self._agree_clipping: Callable[[float], float] | None = None
        self._restored_histories: list[bytes] = []  # The other solvers', until the first update.
        self._status: StepStatus | None = None  # Of the last step that was only queued.
        self.net.build(weight_copies=2 + history_rows(param.type))
        self.weights, self.gradients = self.net.weights, self.net.gradients
        self.layout = weights.Layout(self.net)
        blobs = self.net.parameters.blobs
        self.statistics = [(b.offset, b.offset + b.size) for b in blobs if b.statistic]
        """The start and stop of each range of `weights` that is a running statistic."""
        spans = [torch.arange(*span) for span in self.statistics]
        self._statistic_indices = torch.cat(spans).to(self.weights.device) if spans else None
        self.batch_size = param.iter_size * self.net.batch_size
        with memory.explaining_exhaustion(config.train_net.path):
            self._updater = Updater(param, blobs, self.weights, self.gradients)
        try:
            require_saveable(config, self.net)
        except InputError:
            self.close()
            raise
        if not index and not any(top.loss_weight for node in self.net.nodes for top in node.tops):
            log.warning("%s has no loss, so training learns nothing", config.train_net.path)

    def describe_blobs(self) -> dict[str, str]:
        return {blob.name: format_shape(blob.shape) for blob in self.net.parameters.blobs}

    def share_data(self, index: int, count: int, first_iteration: int | None = None) -> None:
        """Read share `index` of each iteration's batches, which `count` solvers divide.

        To change the count during a run, give the iteration from which the new one holds.
        """
        if first_iteration is not None:
            self._origin = (first_iteration, self._first_batch(first_iteration))
        self._share = (index, count)

    def repeat_share(self, iteration: int, index: int) -> None:
        """Have the next iteration begin at the first batch of a share that this one has lost."""
        self._origin = (iteration + 1, self._first_batch(iteration) + index)

    def share_clipping(self, agree: Callable[[float], float]) -> None:
        """Pass each clipping factor through `agree`. Its last bits depend on CPU and threads."""
        if self._param.clip_gradients >= 0:
            self._agree_clipping = agree

    def prefetch(self, iterations: Sequence[int]) -> None:
        """Announce iterations that will be run, in order, after those already announced."""
        self.net.prefetch([batch for each in iterations for batch in self._batches(each)])

    def step(self, iteration: int) -> StepResult:
        """Run one iteration."""
        result = self.compute_gradients(iteration)
        rate = self.apply_update(iteration)
        return result._replace(rate=rate)

    def queue_step(self, iteration: int) -> None:
        """Run an iteration, but wait only for the one before, so that a GPU always has work.

        Divergence is therefore raised one step late, or by `settle`.
        """
        losses, _ = self._backpropagate(iteration, None)
        finite = self._update(iteration, self.config.rate(iteration))
        status = StepStatus(iteration, torch.stack(losses).mean(), finite)
        self.settle()
        self._status = status

    def settle(self) -> None:
        """Raise if a step that was queued has diverged."""
        if status := self._status:
            self._status = None
            loss, finite = status.read()
            if not math.isfinite(loss):
                raise self._diverged(status.iteration, f"the loss is {loss}")
            if not finite:
                raise self._diverged(status.iteration, self._first_non_finite())

    def compute_gradients(
        self, iteration: int, on_ready: Callable[[int, int], None] | None = None
    ) -> StepResult:
        """Set `gradients` to their sum over the iteration's `iter_size` batches.

        `on_ready(start, stop)` hears of ranges of `gradients` that are final, while others are
        still being computed. It hears of none twice, and of some not at all.
        """
        with self._restoring_statistics():
            losses, tops = self._backpropagate(iteration, on_ready)
            self.settle()
            loss = sum(float(each) / self._param.iter_size for each in losses)
            return self._result(iteration, loss, tops)

    @contextlib.contextmanager
    def _restoring_statistics(self) -> Iterator[None]:
        """If the block raises, undo what its forward passes did to the running statistics."""
        if (indices := self._statistic_indices) is None:
            yield
            return
        before = self.weights.index_select(0, indices)
        try:
            yield
        except BaseException:
            self.weights.index_copy_(0, indices, before)
            raise

    def _backpropagate(
        self, iteration: int, on_ready: Callable[[int, int], None] | None
    ) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
        losses, batches = [], self._batches(iteration)
        with self.net.computing(), self._passing():
            for batch in batches:
                result = self.net.forward(batch)
                listener = on_ready if batch == batches[-1] else None
                self.net.backward(result.loss, accumulate=batch > batches[0], on_ready=listener)
                losses.append(result.loss.detach())
        return losses, result.tops

    def apply_update(self, iteration: int) -> float:
        """Clip, normalise, decay and apply `gradients`. Return the rate that was used."""
        rate = self.config.rate(iteration)
        if not self._update(iteration, rate):
            raise self._diverged(iteration, self._first_non_finite())
        return rate

    def _update(self, iteration: int, rate: float) -> bool | torch.Tensor:
        self._restored_histories = []
        with self.net.computing():
            before = self.weights.clone() if self._param.snapshot_diff else None
            native = self.net.context.native
            finite = self._updater.apply(iteration, rate, native=native, agree=self._agree_clipping)
            if before is not None:  # What Caffe saves as `diff` is the update.
                torch.sub(before, self.weights, out=self.gradients)
        return finite

    def forward(self, iteration: int) -> StepResult:
        """Run Caffe's closing pass: no update, but running statistics do move."""
        with self.net.computing(), torch.no_grad():
            result = self.net.forward(self._batches(iteration)[0])
        return self._result(iteration, float(result.loss), result.tops)

    def prepare_tests(self) -> None:
        """Open the test nets' data now, so that a fault in it shows before training."""
        self._tests.build()

    def test(self, before_batch: Callable[[], None] = lambda: None) -> list[TestResult]:
        """Run each test net for its `test_iter` batches, from where its last test stopped.

        `before_batch` may raise, to cut the test short. It then counts as not begun.
        """
        self.prepare_tests()

        def between_batches() -> None:
            with self._passing(False):
                before_batch()

        with self._passing():
            return self._tests.run(self._param.test_iter, between_batches)

    def close(self) -> None:
        for net in self._nets:
            net.close()

    def load_weights(self, paths: Sequence[str | Path]) -> None:
        """Copy in the layers of these files that match by name. Each may be a list with commas."""
        if found := weights.find(paths, self.config.path.parent):
            self.prepare_tests()
            weights.load(self.net, found, self._tests.nets)

    def digest(self) -> str:
        return self.layout.digest(self.weights)

    def snapshot(
        self,
        iteration: int,
        other_histories: Sequence[bytes] = (),
        *,
        run: snapshot_order.Run | None = None,
        done: Sequence[range] | None = None,
        emergency_prefix: str = "",
    ) -> snapshot.Paths:
        """Write the weights, and the state from which `iteration` is the next to run.

        Without a `run`, this solver's snapshots make a run of their own.
        If solvers finish iterations out of order, `done` lists those that a resume leaves out.
        """
        contents = self.snapshot_contents(iteration)
        contents.resume.other_histories.extend(other_histories)
        if run is None:
            run = self._own_run = self._own_run or snapshot.begin_run(self.config.snapshot_prefix)
        return contents.write(run, done, emergency_prefix)

    def snapshot_contents(self, iteration: int) -> SnapshotContents:
        """Return what `snapshot` would write, with no copy of it. Raise unless it is finite."""
        if not (self.weights.isfinite().all() and self._updater.history.isfinite().all()):
            raise self._diverged(iteration, self._first_non_finite())
        tensors = self.weights, self.gradients, self._updater.history
        resume = self._resume_state(iteration)
        return SnapshotContents(self.config, self.layout, iteration, *tensors, resume, self.index)

    def restore(self, path: str | Path) -> int:
        """Load a .solverstate and its weights. Return the iteration to run next."""
        path = Path(path)
        snapshot.mend(path.parent)
        state = saved_files.read_state(path)
        log.info("Restoring previous solver status from %s", path)
        self._set_state(state, str(path))
        if state.resume is None:
            log.info("%s holds no data position, so as in Caffe the data starts anew", path)
        elif state.resume.other_histories:
            self._restored_histories = list(state.resume.other_histories)
            log.info("It holds the histories of %d solvers", 1 + len(self._restored_histories))
        self.restored_done = None
        if state.resume and state.resume.done.iter_size == self._param.iter_size:
            edges = state.resume.done.edges
            self.restored_done = list(map(range, edges[::2], edges[1::2]))
        if state.learned_net:
            # The pair may have been moved, and another run may have taken its old place.
            model = path.with_name(Path(state.learned_net).name or path.name)
            if not model.exists():
                model = files.find(state.learned_net, path.parent, f"{path} needs the weights")
            fresh = weights.load(self.net, [model])
            if state.resume is not None and state.resume.weights_digest != self.digest():
                raise InputError(
                    f"{model} does not give this net the weights that {path} was saved with. "
                    "The file is corrupt or from another run, or the net was changed. To start "
                    "from it anyway, use --weights."
                )
            if fresh:
                raise InputError(
                    f'{model} has no layer "{fresh[0]}". The file is cut short, or the net was '
                    "changed. To start from it anyway, use --weights."
                )
        return state.iteration

    def export_position(self) -> bytes:
        """Return the seed and the data's position, as a state with no history."""
        iteration = self._origin[0]
        return SolverState(iter=iteration, ibsync=self._resume_state(iteration)).SerializeToString()

    def export_state(self) -> bytes:
        """Return what another solver needs, besides the weights, to go on as this one would."""
        message = SolverState.FromString(self.export_position())
        message.ibsync.other_histories.extend(self._restored_histories)
        if self._updater.history.any():
            for values in self._history():
                blobproto.encode(values, message.history.add())
        return message.SerializeToString()

    def import_state(self, exported: bytes, number: int = 0) -> None:
        """Take an exported state as solver `number`, with the saved history of that turn."""
        name = "The state from another solver"
        state = saved_files.decode_state(SolverState.FromString(exported), name)
        state.history = state.history or [np.zeros_like(each) for each in self._history()]
        others = state.resume.other_histories[:] if state.resume else []
        if turn := number % (1 + len(others)):
            blobs = ResumeState.History.FromString(others[turn - 1]).blobs
            state.history = [blobproto.decode(blob, name) for blob in blobs]
        self._set_state(state, name)
        self._restored_histories = []

    @property
    def history_bytes(self) -> int:
        return self._updater.history.nbytes

    def export_history(self) -> bytes:
        """Return the history for another solver's snapshot, or nothing if it is not finite."""
        message = ResumeState.History()
        if self._updater.history.isfinite().all():
            for values in self._history():
                blobproto.encode(values, message.blobs.add())
        return message.SerializeToString()

    @contextlib.contextmanager
    def _passing(self, interruptible: bool = True) -> Iterator[None]:
        before, self.interruptible = self.interruptible, interruptible
        try:
            yield
        finally:
            self.interruptible = before

    def _history(self) -> list[blobproto.Array]:
        return self.layout.split(self._updater.history)

    def _resume_state(self, iteration: int) -> ResumeState:
        state = ResumeState(
            version=saved_files.RESUME_VERSION,
            seed=self.net.context.seed,
            next_batch=self._first_batch(iteration),
        )
        self._tests.export_to(state)
        for (net, name), layer in self._named_layers().items():
            for key, value in layer.state.items():
                carried = state.carried.add(net=net, layer=name, key=key)
                blobproto.encode(to_numpy(value.float()), carried.value)
        return state

    def _named_layers(self) -> dict[tuple[int, str], Layer]:
        nets = enumerate(self._nets)
        return {(index, layer.name): layer for index, net in nets for layer in net.layers}

    def _set_state(self, state: saved_files.State, name: str) -> None:
        places = [(row, b) for row in self._updater.history for b in self.net.parameters.blobs]
        way_out = "To start from its weights alone, give its .caffemodel to --weights."
        if len(state.history) != len(places):
            raise InputError(
                f"{name} has {len(state.history)} history blobs, but {self._param.type} on this "
                f"net has {len(places)}. It is cut short, or from another net or type. {way_out}"
            )
        for values, (row, blob) in zip(state.history, places, strict=True):
            if not blobproto.fits(values.shape, blob.shape):
                raise InputError(
                    f"{name} has a history of {format_shape(values.shape)} for {blob.name}, which "
                    f"is {format_shape(blob.shape)}. It is from another net. {way_out}"
                )
            if not np.isfinite(values).all():
                raise InputError(f"{name} holds a history that is not finite. {way_out}")
            blob.view(row).copy_(torch.from_numpy(values).reshape(blob.shape))
        # Caffe's own snapshots hold no position, and Caffe starts again at the first record.
        resume = state.resume or ResumeState(seed=self.net.context.seed)
        self._origin = (state.iteration, resume.next_batch)
        self._tests.import_from(resume)
        for net in self._nets:
            net.context.seed = resume.seed
        layers = self._named_layers()
        for each in resume.carried:
            if layer := layers.get((each.net, each.layer)):
                value = torch.from_numpy(blobproto.decode(each.value, name))
                layer.state[each.key] = value.to(self.weights.device)

    def _first_batch(self, iteration: int) -> int:
        start, batch = self._origin
        return batch + (iteration - start) * self._param.iter_size * self._share[1]

    def _batches(self, iteration: int) -> range:
        index, count = self._share
        return range(self._first_batch(iteration) + index, self._first_batch(iteration + 1), count)

    def _result(self, iteration: int, loss: float, tops: dict[str, torch.Tensor]) -> StepResult:
        if not math.isfinite(loss):
            raise self._diverged(iteration, f"the loss is {loss}")
        return StepResult(loss, tops, self.config.rate(iteration))

    def _first_non_finite(self) -> str:
        bad = (blob.name for blob in self.net.parameters.blobs if not blob.data.isfinite().all())
        return f"{next(bad, 'the history')} is no longer finite"

    def _diverged(self, iteration: int, what: str) -> DivergedError:
        for layer in self.net.layers:
            if isinstance(layer, BatchNorm) and layer.uses_sums and not layer.blobs[2].data.any():
                return DivergedError(
                    f"Training diverged at iteration {iteration}: {what}. {layer.spec.label} has "
                    "use_global_stats, but no statistics yet. Load some with --weights, or remove "
                    "use_global_stats."
                )
        return DivergedError(
            f"Training diverged at iteration {iteration}: {what}. Lower base_lr (now "
            f"{self._param.base_lr:g}), set clip_gradients, or check the data and its scale."
        )


class StepStatus:
    """The loss of a queued step and whether it stayed finite, on their way from the device."""

    def __init__(self, iteration: int, loss: Tensor, finite: bool | Tensor) -> None:
        self.iteration = iteration
        flag = finite if isinstance(finite, Tensor) else torch.full_like(loss, finite)
        pair = torch.stack([loss.reshape(()), flag.reshape(()).to(loss.dtype)])
        self._pair = torch.empty(2, dtype=loss.dtype, pin_memory=loss.is_cuda)
        self._pair.copy_(pair, non_blocking=True)
        self._copied = (
            torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        )

    def read(self) -> tuple[float, bool]:
        """Wait for that step alone, and return its loss and whether the weights were finite."""
        if self._copied:
            self._copied.synchronize()
        loss, finite = self._pair.numpy()
        return float(loss), bool(finite)
