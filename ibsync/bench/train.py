"""Measures training speed. Each point is a fresh ib-train, or DDP, on the first ranks."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from ibsync.bench import train_models
from ibsync.collectives.group import Group
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError, InputError
from ibsync.text import say
from ibsync.train import cores

_CPU_WARM_UP_STEPS, _GPU_WARM_UP_STEPS = 3, 20
_GPU_DISPLAY_STEPS = 20  # A loss that is displayed makes the host wait for the GPU.

_JSON_VERSION = 1


@dataclass(frozen=True)
class Sweep:
    """The model, and the batch sizes and numbers of ranks and solvers to measure it with."""

    model: str
    batches: tuple[int, ...]  # Empty, or 0 steps, is the default.
    ranks: tuple[int, ...]
    solvers: tuple[int, ...]
    steps: int
    cpu: bool
    ddp: bool
    precision: str  # Of both systems.


@dataclass(frozen=True)
class Setting:
    """The model and hardware that all rows share."""

    model: str
    device: str
    precision: str
    cores: int  # That rank 0 may use.
    ranks_on_machine: int
    threads: int  # Of each solver, the same at every point.


@dataclass(frozen=True)
class Row:
    """The speed of one system at one point of the sweep."""

    system: str
    batch: int
    ranks: int
    solvers: int  # In each rank.
    images_per_s: float
    speed_up: float  # Over one solver of the same system.
    efficiency: float
    link: str


class Bench:
    """One rank's part in a sweep."""

    def __init__(
        self, group: Group, launch: LaunchConfig, sweep: Sweep, options: Mapping[str, str]
    ) -> None:
        """`options` are passed on to ib-train, by their flags."""
        self._group, self._launch, self._sweep, self._options = group, launch, sweep, options
        tags = group.all_gather(np.frombuffer(cores.machine_tag(), np.int64).copy()).ravel()
        neighbours = np.flatnonzero(tags == tags[group.rank]).tolist()
        self._gpus: list[int] = []
        if visible := 0 if sweep.cpu else torch.cuda.device_count():
            self._gpus = list(range(visible))[neighbours.index(group.rank) :: len(neighbours)]
            if len(self._gpus) < max(sweep.solvers):
                raise InputError(
                    f"--solvers goes up to {max(sweep.solvers)}, but rank {group.rank} has "
                    f"{len(self._gpus)} GPUs to itself. Lower it, or pass --cpu."
                )
        self._steps = sweep.steps or train_models.default_steps(sweep.model, bool(self._gpus))
        self._warm_up_steps = _GPU_WARM_UP_STEPS if self._gpus else _CPU_WARM_UP_STEPS
        threads = cores.threads_for_each(len(neighbours) * max(sweep.solvers))
        device = torch.cuda.get_device_name(self._gpus[0]) if self._gpus else "CPU"
        usable = len(os.sched_getaffinity(0))
        self.setting = Setting(
            sweep.model, device, sweep.precision, usable, len(neighbours), threads
        )

    def rows(self) -> Iterator[Row]:
        """Yield each row as it is measured. All ranks must read them; the figures are rank 0's."""
        sweep, size = self._sweep, self._group.size
        counts = sweep.ranks or {size, *(2**power for power in range(size.bit_length()))}
        points = sorted({(1, 1), *((r, s) for r in counts for s in sweep.solvers)})
        for batch in sweep.batches or (train_models.default_batch(sweep.model),):
            alone: dict[str, float] = {}
            for ranks, solvers in points:
                for system in ("ibsync", "DDP") if sweep.ddp else ("ibsync",):
                    rate, link = self._measure(system, batch, ranks, solvers)
                    speed_up = rate / alone.setdefault(system, rate)
                    efficiency = speed_up / (ranks * solvers)
                    yield Row(system, batch, ranks, solvers, rate, speed_up, efficiency, link)

    def _measure(self, system: str, batch: int, ranks: int, solvers: int) -> tuple[float, str]:
        group, figures, problem = self._group, (math.nan, ""), ""
        port = int(group.broadcast(np.array([self._choose_port()]))[0])
        if group.rank < ranks:
            with tempfile.TemporaryDirectory(prefix="ibsync-bench-") as scratch:
                net = train_models.write_net(self._sweep.model, batch, Path(scratch))
                run = self._run_ibsync if system == "ibsync" else self._run_ddp
                try:
                    figures = run(net, port, batch, ranks, solvers)
                except ClusterError as error:
                    problem = str(error)
        failed = np.flatnonzero(group.all_gather(np.array([int(bool(problem))])))
        if failed.size:
            raise ClusterError(
                f"{system} failed with {ranks} x {solvers} solvers at a batch of {batch}. "
                + (problem or f"Rank {failed[0]} has the reason.")
            )
        return figures

    def _choose_port(self) -> int:
        if (
            self._launch.rank is None and self._launch.port
        ):  # A firewall may have been opened for it.
            return self._launch.port % 65535 + 1
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return int(probe.getsockname()[1])

    def _run_ibsync(
        self, net: Path, port: int, batch: int, ranks: int, solvers: int
    ) -> tuple[float, str]:
        """The rate is taken from the log's events once every solver has warmed up."""
        is_sync = self._options.get("--mode") == "sync"
        each_round = 1 if is_sync else ranks * solvers  # Iterations in which all take one step.
        total = (self._warm_up_steps + self._steps) * each_round + 1
        display = min(_GPU_DISPLAY_STEPS, self._steps // 4) if self._gpus else 1
        solver, metrics = train_models.write_solver(net, total, display), net.with_name("metrics")
        first = str(ranks - 1) if self._group.rank == 0 else self._launch.server or "127.0.0.1"
        devices = ":".join(map(str, [*self._gpus[:solvers], 0] if self._gpus else [solvers]))
        words = [*([first, str(port)] if ranks > 1 else []), str(solver), devices]
        if ranks > 1 and self._launch.loopback_only:
            words.append("--interface=lo")
        words.append(f"--precision={self._sweep.precision}")
        words += [f"{flag}={value}" for flag, value in self._options.items()]
        output = self._run([["ibsync.cli.train", *words, f"--metrics={metrics}"]])
        if self._group.rank:
            return math.nan, ""
        events = map(json.loads, metrics.read_text().splitlines())
        times_s = [each["time"] for each in events if each["event"] == "train" and "rate" in each]
        timed = sorted(times_s)[self._warm_up_steps * each_round // display :]
        images = (len(timed) - 1) * display * batch * ranks * solvers / each_round
        link = re.findall(
            r"Gradients are averaged: (.*)" if is_sync else r"Channel 0: (.*)", output
        )
        return images / max(timed[-1] - timed[0], 1e-3), "".join(link[:1])

    def _run_ddp(
        self, net: Path, port: int, batch: int, ranks: int, solvers: int
    ) -> tuple[float, str]:
        host, size = self._launch.server or "127.0.0.1", ranks * solvers
        commands = []
        for index in range(solvers):
            device = f"cuda:{self._gpus[index]}" if self._gpus else "cpu"
            rank = self._group.rank * solvers + index
            wire = self._options.get("--wire", "fp32")
            words = net, host, port, rank, size, device, self._warm_up_steps, self._steps, wire
            commands.append(["ibsync.bench.train_ddp", *map(str, words), self._sweep.precision])
        took_s = float(re.findall(r"Took (\S+) s", self._run(commands))[0])
        link = "" if size == 1 else "NCCL" if self._gpus else "Gloo"
        return self._steps * batch * size / took_s, link

    def _run(self, commands: list[list[str]]) -> str:
        """Run each module's `main`, outside any launcher, and return what they wrote."""
        launchers = ("OMPI_", "PMI", "SLURM_", "RANK", "WORLD_SIZE", "LOCAL_", "TORCHELASTIC_")
        env = {name: text for name, text in os.environ.items() if not name.startswith(launchers)}
        if interface := self._options.get("--interface"):
            env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        env["OMP_NUM_THREADS"] = str(self.setting.threads)
        with tempfile.TemporaryFile("a+") as output:
            children = []
            for module, *words in commands:
                script = _CHILD.format(module=module, parent=os.getpid())
                command = [sys.executable, "-c", script, *words]
                children.append(subprocess.Popen(command, env=env, stdout=output, stderr=output))
            statuses = [child.wait() for child in children]
            output.seek(0)
            text = output.read()
        if any(statuses):
            raise ClusterError("\n".join(["Its last words:", *text.splitlines()[-3:]]))
        return text


_CHILD = (
    "import sys; from ibsync.train.worker.processes import die_with_parent; "
    "die_with_parent({parent}); from {module} import main; sys.exit(main())"
)


def print_table(setting: Setting, rows: Iterable[Row]) -> None:
    """Print each row as it is measured."""
    say(f"# {setting.model} on synthetic data; device: {setting.device}; {setting.precision}")
    say(
        f"# Rank 0's machine: cores {setting.cores}, ranks {setting.ranks_on_machine}, "
        f"threads for each solver {setting.threads}"
    )
    say("system  batch  ranks  solvers    images/s  speed-up  efficiency  link")
    for row in rows:
        say(
            f"{row.system:6} {row.batch:6} {row.ranks:6} {row.solvers:8} {row.images_per_s:11.1f} "
            f"{row.speed_up:9.2f} {row.efficiency:11.0%}  {row.link or '-'}"
        )


def print_json(setting: Setting, rows: Iterable[Row]) -> None:
    """Print the rows as one JSON object."""
    results = [asdict(row) for row in rows]
    print(json.dumps({"version": _JSON_VERSION, **asdict(setting), "results": results}))
