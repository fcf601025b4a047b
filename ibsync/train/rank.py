"""One rank of `ib-train`, from starting its solvers to its exit status."""

import asyncio
import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable

import torch

from ibsync.caffe import snapshot
from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.cluster.place import Place
from ibsync.errors import ClusterError, IBSyncError, InputError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import FORMAT_VERSION, describe_rank, make_event
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.outlets import Outlets
from ibsync.monitor.sample import Sample
from ibsync.sync.advice import StalenessAdvice
from ibsync.sync.job import Job, Model
from ibsync.sync.merging import FREE_LAG_STEPS, LOOK_AHEAD_STEPS, RAMP_STEPS, SAFE_LAG_STEPS
from ibsync.train import cores, worker
from ibsync.train.coordinator import Coordinator, Schedule
from ibsync.train.course import Course
from ibsync.train.crew import Crew
from ibsync.train.devices import choose_devices
from ibsync.train.lockstep import GIVE_UP_SIGNAL
from ibsync.train.lockstep_coordinator import LockstepCoordinator
from ibsync.train.messages import Built, Hurry, Threads
from ibsync.train.processes import JOB_SIGNALS
from ibsync.train.request import Request
from ibsync.train.train_pb2 import Ending, Ledger, Note, Outcome

log = logging.getLogger("ibsync")

# A terminal and a launcher may each pass the same Ctrl-C on.
_SAME_SIGNAL_S = 1.0
_STUCK_S = 10.0  # Schedulers commonly allow 30 s between SIGTERM and SIGKILL.


def run_rank(request: Request, place: Place, on_start: Callable[[], None] = lambda: None) -> int:
    """Train, and return the exit status. The process must have no other thread yet."""
    wants_gpu = request.config.param.solver_mode == SolverParameter.GPU
    devices = choose_devices(request.devices, wants_gpu, torch.cuda.device_count(), place)
    _check_snapshot_folder(request, place)
    log.info("Solvers: %s", ", ".join(f"{index} on {name}" for index, name in enumerate(devices)))
    crew = Crew(
        len(devices),
        lambda index, *sockets: worker.serve(request, devices[index], index, *sockets),
        [place.listener] if place.listener else [],
    )
    return asyncio.run(_run(request, place, crew, on_start))


def _check_snapshot_folder(request: Request, place: Place) -> None:
    param = request.config.param
    if param.snapshot or param.snapshot_after_train:
        try:
            snapshot.check_writable(request.config.snapshot_prefix)
        except InputError as error:
            if place.server is None:
                raise
            log.warning("This rank could not take over from rank 0. %s", error)


async def _run(request: Request, place: Place, crew: Crew, on_start: Callable[[], None]) -> int:
    try:
        job = Job(place, request.settings)
        with contextlib.closing(Outlets(request.outlets)) as outlets:
            return await Rank(request, place, crew, job, outlets, on_start).run()
    finally:
        await crew.close()


class Rank:
    def __init__(
        self,
        request: Request,
        place: Place,
        crew: Crew,
        job: Job,
        outlets: Outlets,
        on_start: Callable[[], None],
    ) -> None:
        self._request, self._param = request, request.config.param
        self._place, self._crew, self._job, self._on_start = place, crew, job, on_start
        caffe_log = CaffeLog(self._param.display)
        self._course = job.program = Course(job, crew, outlets, caffe_log, self._make_coordinator)
        job.count_steps = lambda: self._course.totals.steps
        self._lockstep = request.settings.mode == "sync"
        self._batch_size = 0  # Of one solver.
        self._iteration_size = 0
        self._monitor: Monitor | None = None
        self._advice = StalenessAdvice()
        self._living: asyncio.Task[int]
        self._signal, self._signalled_at = 0, 0.0

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        await self._crew.open(self._course)
        self._living = asyncio.create_task(self._live())
        ticker = asyncio.create_task(self._course.tick_forever())
        for number in JOB_SIGNALS:
            loop.add_signal_handler(number, self._on_signal, number)
        farewell = "it left."
        try:
            return await self._living
        except asyncio.CancelledError:
            farewell = "it was stopped."
            return 128 + self._signal
        except IBSyncError as error:
            farewell = f"it failed: {error}"
            raise
        finally:
            ticker.cancel()
            self._stop_monitor()
            await self._job.close(farewell)
            for number in JOB_SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    def _make_coordinator(self, rank: int) -> Coordinator:
        param, request = self._param, self._request
        tests = param.test_interval if request.config.test_nets else 0
        schedule = Schedule(param.max_iter, tests, param.snapshot, request.min_ranks)
        kind = LockstepCoordinator if self._lockstep else Coordinator
        return kind(schedule, rank, time.monotonic())

    def _on_signal(self, number: int) -> None:
        standing, now = self._course.standing, time.monotonic()
        effect = self._request.signal_effects.get(number, "leave")
        if effect in ("snapshot", "none"):
            if standing.ready and effect == "snapshot":
                log.info("%s: asking for a snapshot", signal.Signals(number).name)
                self._course.tell(Note(snapshot=True))
            return
        first, again = not self._signal, now > self._signalled_at + _SAME_SIGNAL_S
        if first:
            self._signal, self._signalled_at = number, now
        if not standing.ready or (not first and again and number == signal.SIGINT):
            self._living.cancel()
        elif first and self._course.ending is not None:
            log.info("The job is ending already. A second SIGINT stops this rank at once")
            self._crew.tell_all(Hurry(drop_steps=False))
        elif first:
            if effect == "stop" or self._lockstep:
                log.info("Writing a snapshot and stopping. A second SIGINT stops at once")
                self._course.wish_end(Ending(signal=number))
            else:
                log.info("SIGTERM: leaving the job")
                standing.leaving = True
                self._course.tell_standing()
            self._job.notify()

    async def _live(self) -> int:
        job, course = self._job, self._course
        await self._start()
        await job.until(lambda: course.ending is not None or course.standing.leaving)
        await job.guard(self._finish_solvers())
        log.info("This rank took %d of the job's steps", course.totals.steps)
        await job.until(lambda: course.ending is not None or course.dismissed)
        if course.ending is None:
            await job.hand_over()
            log.info("This rank has handed over its work, and the job goes on")
            return 128 + signal.SIGTERM
        await job.converge()
        self._stop_monitor()
        digest = await job.guard(self._crew.call_first("digest"))
        outcome = Outcome.FromString(await job.conclude(lambda: self._close_run(digest)))
        stopped = outcome.ending != Ending()
        log.info("Optimization %s", "stopped early." if stopped else "Done.")
        log.info("Throughput: %.1f images/s", outcome.images_per_s)
        if outcome.ending.failure:
            raise ClusterError(
                f"{outcome.ending.failure} A snapshot has been written; "
                "resume with --snapshot latest."
            )
        log.info("Weights digest: %s", digest)
        return 128 + outcome.ending.signal if stopped else 0

    async def _start(self) -> None:
        job, course, crew = self._job, self._course, self._crew
        founder = self._place.server is None
        await job.start(await job.guard(self._build(founder)))
        state = None
        if not founder:
            await job.until(lambda: course.state is not None)
            state, course.state = course.state, None
        crew.share_fds(job.buffer.fds)
        await job.guard(self._attach(state))
        self._monitor = Monitor(
            lambda: job.rails.sample(course.totals),
            functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._on_sample),  # type: ignore[arg-type]
        )
        self._log_start()
        self._on_start()
        course.standing.ready = True
        course.standing.solvers.extend(solver.index for solver in crew.alive)
        course.tell_standing()

    async def _build(self, founder: bool) -> Model:
        request, param, solvers = self._request, self._param, self._crew.solvers
        self._crew.tell_all(Threads(cores.threads_for_each(len(solvers) * self._place.local_size)))
        calls = [solver.call("build", founder and not solver.index) for solver in solvers]
        built: Built = (await asyncio.gather(*calls))[0]
        self._batch_size = built.batch_size
        if founder:
            first = built.first_iteration
            next_test = first if first or param.test_initialization else 1
            self._course.found(
                Ledger(first=first, done_below=first, next_test=next_test, next_snapshot=first + 1)
            )
        description = request.config.describe()
        description |= {f"the shape of {name}": shape for name, shape in built.blobs.items()}
        description["--min-ranks"] = str(request.min_ranks)
        return Model(built.floats, len(solvers), description, built.weights, cores.machine_tag())

    async def _attach(self, state: bytes | None) -> None:
        job, course, solvers = self._job, self._course, self._crew.solvers
        states = [state] * len(solvers)
        if state is None and len(solvers) > 1:
            states[1:] = [await solvers[0].call("export_state")] * (len(solvers) - 1)
        joinable, host, of_rank = not self._place.alone, job.member.host, f"of rank {job.rank}"
        before = sum(member.solvers for member in job.view.members if member.rank < job.rank)
        calls = [
            solver.call("attach", states[n], before + n, joinable, host, f"solver {n} {of_rank}")
            for n, solver in enumerate(solvers)
        ]
        addresses = await asyncio.gather(*calls)
        self._iteration_size = self._batch_size
        if self._lockstep:
            course.standing.addresses.extend(addresses)
            course.tell_standing()
            await job.until(lambda: course.group or course.ending)
            if course.group is None:
                raise ClusterError("A rank was lost before the job had started.")
            index, everyone = course.group.first_index, list(course.group.addresses)
            calls = [
                s.call("meet", index + s.index, everyone, course.ledger.first) for s in solvers
            ]
            log.info("Gradients are averaged: %s", (await asyncio.gather(*calls))[0])
            self._iteration_size *= len(everyone)

    def _log_start(self) -> None:
        config, settings, job = self._request.config, self._request.settings, self._job
        solvers = sum(member.solvers for member in job.view.members)
        log.info("Solving %s", config.name)
        log.info("Learning Rate Policy: %s", self._param.lr_policy)
        log.info(
            "The job has %d solver%s. An iteration is one step of %s of them, on a batch of %d",
            *(solvers, "s" * (solvers > 1), "all" if self._lockstep else "any"),
            self._iteration_size,
        )
        may_ramp = not self._lockstep and not (self._place.alone and solvers == 1)
        if settings.merge == "adaptive" and may_ramp:
            momentum = self._param.type == "SGD" and self._param.momentum
            log.info(
                "While N solvers train, N > 1, --merge adaptive ramps the rate from 1/N up to "
                "iteration %d, holds it below %d / (N x (1 + staleness) - %d), and looks %d "
                "steps ahead%s",
                *(RAMP_STEPS, SAFE_LAG_STEPS, FREE_LAG_STEPS, LOOK_AHEAD_STEPS),
                ". It makes the momentum Nesterov's" if momentum else "",
            )
        log.info("Start training")
        if job.rank == 0:
            event = make_event(
                "start",
                version=FORMAT_VERSION,
                name=config.name,
                iteration=self._course.ledger.first,
                max_iter=self._param.max_iter,
                batch_size=self._iteration_size,
                mode=settings.mode,
                ranks=len(job.view.members),
                solvers=solvers,
            )
            self._course.tell_event(event)

    def _on_sample(self, last: Sample, now: Sample) -> None:
        job, course = self._job, self._course
        if self._monitor and job.error is None:
            host = job.member.host
            course.tell_event(describe_rank(job.rank, host, self._batch_size, last, now))
            if course.leader:
                iteration = course.leader.coordinator.iteration
                course.tell_event(make_event("progress", iteration=iteration))
            if self._request.settings.merge == "adaptive" and not self._lockstep:
                self._advice.consider(job.buffer.solvers, last, now)

    def _stop_monitor(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            monitor.stop()

    async def _finish_solvers(self) -> None:
        course, crew = self._course, self._crew
        if course.ending != Ending():
            crew.tell_all(Hurry(drop_steps=True))
        if self._lockstep and course.ending and course.ending.failure:
            crew.signal_all(GIVE_UP_SIGNAL)
        del course.standing.solvers[:]
        alive = 0
        watchdog = asyncio.create_task(self._end_stuck_solvers())
        try:
            while alive != len(crew.alive):  # One that died in mid-merge has told no engine of it.
                alive = len(crew.alive)
                await crew.call_all("finish")
        finally:
            watchdog.cancel()
        if course.leader:
            course.leader.coordinator.on_chief_lost()
        course.tell_standing()

    async def _end_stuck_solvers(self) -> None:
        """One that hangs must not cost the job its last snapshot, if another can write that."""
        crew = self._crew
        slowest_s = max((self._course.step_s(each.index) for each in crew.alive), default=0)
        await asyncio.sleep(_STUCK_S + 3 * slowest_s)
        stuck = [solver for solver in crew.alive if solver.owes_answer]
        needed = len(stuck) == len(crew.alive) and len(self._job.view.members) == 1
        for solver in stuck:
            if needed or self._lockstep:
                log.warning("Waiting for solver %d (process %d) to stop", solver.index, solver.pid)
            else:
                log.warning("Solver %d has not stopped in time, and is killed", solver.index)
                solver.signal(signal.SIGKILL)

    async def _close_run(self, digest: str) -> bytes:
        job, course = self._job, self._course
        assert course.leader and course.ending is not None
        coordinator = course.leader.coordinator
        await job.until(lambda: coordinator.informed)
        iteration, ledger = coordinator.iteration, coordinator.ledger
        await job.guard(self._crew.call_first("close_run", iteration, course.ending != Ending()))
        images = (iteration - ledger.first) * self._iteration_size
        rate = images / max(ledger.training_s - ledger.testing_s, 1e-9)
        event = make_event("end", iteration=iteration, images_per_s=round(rate, 2), digest=digest)
        course.tell_event(event)
        outcome = Outcome(ending=course.ending, images_per_s=rate)
        return outcome.SerializeToString()
