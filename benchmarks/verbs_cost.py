"""What a datagram costs the engines over verbs, against a stand-in provider whose work is left out.

A datagram is 4,096 bytes that one engine sends and another receives, with its share of feedback.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import stand_in

from results import Result

RANKS = Path(__file__).parent / "ranks"
DATAGRAM_BYTES, FRAMING_BYTES = 4096, 90
CALLS = {
    "post_sends": "ibv_post_send",
    "post_receives": "ibv_post_recv",
    "polls": "ibv_poll_cq",
    "notifies": "ibv_req_notify_cq",
    "signalled": "signalled sends",
}


def verbs_cost() -> Iterator[Result]:
    calls = Result("Verbs calls, with encryption", "for 100 datagrams")
    copies = Result("Bytes given to memcpy, over those sent", "copies")
    instructions = Result("Instructions for a datagram, with AVX2", "instructions")
    times = Result("Processor time for a datagram, in cycles of 64 MiB", "ns")
    cores = Result("Model: cores that fill a link both ways", "cores")
    with tempfile.TemporaryDirectory() as scratch:
        provider, counter = stand_in.build(scratch), f"{scratch}/counts.so"
        flags = ["-O2", "-shared", "-fPIC", "-fno-builtin", "-U_FORTIFY_SOURCE"]
        subprocess.run(["cc", *flags, RANKS / "verbs_counts.c", "-o", counter], check=True)

        def run(encrypt: str, mib: int, cycles: int, under: Sequence[str] = ()) -> list[dict]:
            script = [RANKS / "on_stand_in.py", provider, counter, encrypt, str(mib), str(cycles)]
            return json.loads(subprocess.check_output([*under, sys.executable, *script]))

        memcpys_ns = []
        for encrypt in 2 * ("on", "off"):
            for cycle in run(encrypt, 64, 5):
                memcpys_ns.append(DATAGRAM_BYTES * cycle["memcpy_ns_per_byte"])
                datagrams = cycle["sent_bytes"] / DATAGRAM_BYTES
                times.add(f"--encrypt {encrypt}", cycle["engine_ns"] / datagrams)
                for field, name in CALLS.items() if encrypt == "on" else ():
                    calls.add(name, 100 * cycle[field] / datagrams)
        times.add("memcpy", *memcpys_ns)
        for encrypt in ("on", "off"):
            name = f"--encrypt {encrypt}"
            for cycle in run(encrypt, 16, 3, ["env", f"LD_PRELOAD={counter}"]):
                copies.add(name, cycle["copied_bytes"] / cycle["sent_bytes"])
            (profiles := Path(scratch, encrypt)).mkdir()
            cycles = run(encrypt, 8, 2, _callgrind(f"{profiles}/thread"))
            datagrams = sum(cycle["sent_bytes"] for cycle in cycles) / DATAGRAM_BYTES
            counts = (_engine_instructions(each, provider) for each in profiles.iterdir())
            instructions.add(name, sum(counts) / datagrams)
            for gbit in (100, 400):
                datagrams_per_ns = gbit / 8 / (DATAGRAM_BYTES + FRAMING_BYTES)
                needed = (datagrams_per_ns * ns for ns in times.samples[name])
                cores.add(f"{gbit} Gbit/s, {name}", *needed)
    yield from (calls, copies, instructions, times, cores)


def _callgrind(out: str) -> list[str]:
    options = ["instr-atstart=no", "separate-threads=yes", "compress-strings=no", "compress-pos=no"]
    options += ["fair-sched=yes", f"callgrind-out-file={out}"]
    return ["valgrind", "--tool=callgrind", "-q", *(f"--{each}" for each in options)]


def _engine_instructions(profile: Path, provider: Path) -> int:
    """A thread's instructions, less those of its calls into the provider. 0 if it made none."""
    own = in_provider = 0
    caller = callee = ""
    lines = iter(profile.read_text().splitlines())
    for line in lines:
        key, _, value = line.partition("=")
        if key == "ob":
            caller = value
        elif key == "cob":
            callee = value
        elif key == "calls":  # The next line has the cost of the calls, with all that they called.
            cost = int([*next(lines).split(), "0"][1])
            in_provider += cost if callee == str(provider) != caller else 0
            callee = ""
        elif line[:1].isdecimal():
            own += int([*line.split(), "0"][1])
    return own - in_provider if in_provider else 0
