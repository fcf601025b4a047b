"""The sync engine without training: its cycle, its use of a link, and its cost."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from harness import Hosts

from results import Result, repeats

RANKS = Path(__file__).parent / "ranks"
ENGINE = Path(__file__).parents[1] / "ibsync/engine"
MIB = 1 << 20
VGG_16_FLOATS = 138_357_544
PEERS_ENVIRONMENT = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0"}
FULL_LINK = {"multicast": "on", "wire": "fp32", "max_staleness": 99}


def run(hosts: Hosts, work: str, floats: int, **options: object) -> list[dict[str, list[float]]]:
    command = [sys.executable, RANKS / "arrays.py", work, floats, json.dumps(options)]
    ranks = [hosts.start(host, command, env=PEERS_ENVIRONMENT) for host in range(hosts.count)]
    return [json.loads(rank.finish().splitlines()[-1]) for rank in ranks]


def can_build_for_mpi() -> bool:
    """Debian's openmpi-bin has the compiler's wrapper, but not the headers."""
    if not shutil.which("mpicc"):
        return False
    check = ["mpicc", "-fsyntax-only", RANKS / "mpi_cycle.c"]
    return subprocess.run(check, stderr=subprocess.DEVNULL).returncode == 0


def cycle() -> Iterator[Result]:
    result = Result("One cycle of 64 MiB, all changed, 2 hosts, MTU 9000", "ms")
    names = {"engine": "ibsync", "whole": "ibsync with step() and flush()", "gloo": "Gloo"}
    names["flush"] = "ibsync with flush() alone"
    with Hosts(2) as hosts, tempfile.TemporaryDirectory() as scratch:
        if has_mpi := can_build_for_mpi():
            subprocess.run(
                ["mpicc", "-O2", RANKS / "mpi_cycle.c", "-o", f"{scratch}/mpi"], check=True
            )
        for _ in range(2):
            for encrypt in ("off", "on"):
                for name, times_s in run(hosts, "cycle", 16 * MIB, encrypt=encrypt)[0].items():
                    suffix = ", encrypted" * (encrypt == "on" and name != "gloo")
                    result.add(names[name] + suffix, *(1000 * each for each in times_s))
            if has_mpi:
                result.add("Open MPI over TCP", *_mpi_ms(hosts, Path(scratch)))
    yield result


def _mpi_ms(hosts: Hosts, scratch: Path) -> list[float]:
    agent = scratch / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(hosts.enter(1))} sh -c "$*"\n')
    agent.chmod(0o755)
    options = {"plm_rsh_agent": agent, "btl": "tcp,self", "pml": "ob1", "rtc": "^hwloc"}
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", scratch / "mpi"]
    mpirun[1:1] = ["--host", f"{hosts.address(0)},{hosts.address(1)}"]
    job = hosts.start(0, mpirun, env={f"OMPI_MCA_{name}": each for name, each in options.items()})
    job.finish()
    return [1000 * float(each) for each in job.find(r"took (\S+)")]


def link() -> Iterator[Result]:
    payload = Result("Payload that the worst host receives at 1 Gbit/s", "% of the link")
    resent = Result("Datagrams that the worst host resends at 1 Gbit/s", "%")
    bare = Result("Payload that the worst host receives from bare UDP", "% of the link")
    with tempfile.TemporaryDirectory() as scratch:
        flood = f"{scratch}/udp_flood"
        subprocess.run(["gcc", "-O2", RANKS / "udp_flood.c", "-o", flood], check=True)
        for loss, count, mtu in itertools.product(("", "1"), (2, 4), (1500, 9000)):
            name = f"{count} hosts, MTU {mtu}" + f", {loss}% loss" * bool(loss)
            floats = 16 * MIB // count  # Ten steps a second then offer twice what it carries.
            with Hosts(count, rate="1gbit", loss=loss, mtu=mtu) as hosts:
                for _ in repeats(3):
                    ranks = run(hosts, "link", floats, **FULL_LINK)
                    payload.add(name, min(each["bits"][0] for each in ranks) / 1e7)
                    resent.add(name, 100 * max(each["resent"][0] for each in ranks))
                    if loss and (count, mtu) == (4, 1500):
                        floods = [hosts.start(host, [flood]) for host in range(count)]
                        bare.add(name, min(float(each.finish()) for each in floods) / 1e7)
    yield from (payload, resent, bare)


def bytes_sent() -> Iterator[Result]:
    result = Result("Bytes in a cycle of 16 MiB, for each of 8 ranks, MTU 9000", "models")
    with Hosts(8) as hosts:
        for wire in ("fp32", "bf16"):
            for figures in run(hosts, "bytes_sent", 4 * MIB, multicast="on", wire=wire):
                for way, values in figures.items():
                    result.add(f"{way}, {wire}", *values)
    yield result


def unchanged() -> Iterator[Result]:
    result = Result("Bytes sent in a cycle of a 64 MiB table with rows of 4 KiB, 2 hosts", "models")
    with Hosts(2) as hosts:
        for figures in run(hosts, "unchanged", 16 * MIB, merge="sum"):
            for name, values in figures.items():
                result.add(name, *values)
    yield result


def encryption() -> Iterator[Result]:
    wall = Result("One cycle of 64 MiB with and without encryption, 2 hosts, MTU 9000", "ms")
    cpu = Result("Processor time of that cycle, on both hosts together", "ms")
    with Hosts(2) as hosts:
        for encrypt in 3 * ("on", "off"):
            ranks = run(hosts, "engine_costs", 16 * MIB, encrypt=encrypt)
            wall.add(f"--encrypt {encrypt}", *(1000 * each for each in ranks[0]["wall"]))
            both = zip(*(each["cpu"] for each in ranks), strict=True)
            cpu.add(f"--encrypt {encrypt}", *(1000 * sum(each) for each in both))
    yield from (wall, cpu)


def rails() -> Iterator[Result]:
    result = Result("One cycle of 64 MiB on several rails, 2 hosts, MTU 9000", "ms")
    with Hosts(2) as hosts:
        for count in 2 * (1, 2, 4):
            times_s = run(hosts, "engine_only", 16 * MIB, rails=count)[0]["engine"]
            result.add(f"--rails {count}", *(1000 * each for each in times_s))
    yield result


def core() -> Iterator[Result]:
    result = Result("Payload through two cores on one thread, in memory, 256 MiB", "GB/s")
    sources = [each for each in ENGINE.glob("async/*/*.cpp") if "pybind11" not in each.read_text()]
    flags = ["-std=c++20", "-O3", "-fopenmp-simd", "-ffp-contract=off", f"-I{ENGINE}"]
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/core_rate"
        subprocess.run(
            ["g++", *flags, RANKS / "core_rate.cpp", *sources, "-o", program], check=True
        )
        copies = []
        for datagram_bytes in (8972, 4096):
            output = subprocess.check_output([program, str(256 * MIB), str(datagram_bytes)])
            rates = [float(word) for word in output.split()]
            result.add(f"ibsync, datagrams of {datagram_bytes} bytes", *rates[::2])
            copies += rates[1::2]
    result.add("memcpy", *copies)
    yield result


def growth() -> Iterator[Result]:
    figures = defaultdict(list)
    with Hosts(2) as hosts:
        for floats in 2 * (16, VGG_16_FLOATS // 10, VGG_16_FLOATS):
            figures[floats].append(run(hosts, "growth", floats)[0])
    program_bytes = figures.pop(16)[0]["peak"][0]
    times = Result("A cycle with step() and flush(), 2 hosts, as the model grows", "ns a byte")
    memory = Result("A rank's peak memory, with its array and without Python's", "times the model")
    for floats, runs in figures.items():
        for each in runs:
            times.add(f"{floats:,} parameters", *(1e9 * s / (4 * floats) for s in each["whole"]))
            memory.add(f"{floats:,} parameters", (each["peak"][0] - program_bytes) / (4 * floats))
    yield from (times, memory)


def idle() -> Iterator[Result]:
    result = Result("An idle rank of 2 with 64 MiB", "% of a core")
    with Hosts(2) as hosts:
        for figures in run(hosts, "idle", 16 * MIB):
            result.add("ibsync", 100 * figures["share"][0])
    yield result
