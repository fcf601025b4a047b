"""Turns all ranks' outcomes of a trial into findings. It does no I/O."""

import re
import signal
from collections.abc import Iterator, Sequence

from ibsync.doctor.findings import Finding, Level
from ibsync.trials.process import Outcome
from ibsync.trials.work import Figures, Trial

# A trial computes nothing, so its solvers do little but wait.
_EXPECTED = "waiting for their changes to be merged"
_WRONG_FIX = "Please report this, with the file. Check the machines' memory too."
_FAILED_FIX = "Mend what the other findings name. The file has the ranks' logs."


def judge(trial: Trial, outcomes: Sequence[Outcome], names: Sequence[str]) -> list[Finding]:
    """`outcomes` and `names` are by rank."""
    found = _judge_results(trial, outcomes, names)
    # Such as that a pair fell back to TCP, so that the trial tried less than its name says.
    warnings = (
        (rank, line)
        for rank, each in enumerate(outcomes)
        for line in each.warnings
        if _EXPECTED not in line
    )
    if trial.kind != "kill" and (first := next(warnings, None)):
        text = f"{describe(trial)}: rank {first[0]} warned: {first[1].rstrip('.')}."
        found.append(Finding("note", trial.kind, text))
    return found


def _judge_results(
    trial: Trial, outcomes: Sequence[Outcome], names: Sequence[str]
) -> list[Finding]:
    if trial.kind == "kill" and outcomes[-1].signal == signal.SIGKILL:
        outcomes = outcomes[:-1]
    failed = [rank for rank, each in enumerate(outcomes) if each.error]
    if failed:
        # A process that has crashed is the cause of the others' errors.
        rank = min(failed, key=lambda rank: outcomes[rank].signal in (0, signal.SIGALRM))
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        text = f"{describe(trial)} failed on rank {rank} ({names[rank]}){others}: "
        level: Level = "problem" if trial.is_needed else "warning"
        return [Finding(level, trial.kind, text + outcomes[rank].error, _FAILED_FIX)]
    figures = [each.figures for each in outcomes]
    if trial.kind == "collectives":
        return list(_judge_collectives(trial, figures))
    if fault := _find_fault(figures):
        return [Finding("problem", trial.kind, f"{describe(trial)}: {fault}", _WRONG_FIX)]
    if trial.kind == "sums":
        return list(_describe_sums(trial, figures, outcomes))
    pause_s = max(each["pause_s"] for each in figures)
    text = (
        f"{_over(trial)}, rank {len(names) - 1} was killed. The rest went on after "
        f"{_time(pause_s)}, with exact sums."
    )
    return [Finding("ok", "kill", text)]


def describe(trial: Trial) -> str:
    """Return the trial's name, to begin a sentence."""
    subject = {"sums": "Sums", "kill": "A kill", "collectives": "Collectives"}[trial.kind]
    way = " by unicast" if trial.kind == "sums" and trial.multicast == "off" else ""
    return f"{subject} over {_transport(trial)}{way}"


def _transport(trial: Trial) -> str:
    return trial.transport if "verbs" in trial.transport else trial.transport.upper()


def _over(trial: Trial) -> str:
    return f"Over {_transport(trial)}"


def _find_fault(figures: Sequence[Figures]) -> str:
    if len({each["digest"] for each in figures}) > 1:
        return "the ranks ended with different weights."
    for rank, each in enumerate(figures):
        if each["own_lane"] != [each["steps"]] * 2:
            low, high = each["own_lane"]
            return f"rank {rank} added {each['steps']}, and the weights have {low:g} to {high:g}."
    total, (low, high) = sum(each["steps"] for each in figures), figures[0]["shared_lane"]
    # What a rank had flushed before it was killed may have died with it, in the chunks it owned.
    if not total <= low <= high <= total + figures[0].get("dead_steps", 0):
        return f"the ranks added {total} together, and the weights have {low:g} to {high:g}."
    return ""


def _describe_sums(
    trial: Trial, figures: Sequence[Figures], outcomes: Sequence[Outcome]
) -> Iterator[Finding]:
    round_s = max(each["round_s"] for each in figures)
    text = (
        f"{describe(trial)} are exact. A step and a flush of {_size(trial)} take "
        f"{_time(round_s)}: {_gbit_per_s(trial, round_s):.3g} Gbit/s for each rank."
    )
    yield Finding("ok", "sums", text)
    if trial.multicast != "off":
        # The tests of the links have judged multicast, and say what to do about it.
        reached = sum(bool(each["stats"].get("mcast_received")) for each in figures)
        text = f"{_over(trial)}, a job's multicasts reached {reached} of {len(figures)} ranks."
        logs = "\n".join(line for each in outcomes for line in each.log)
        if reached < len(figures) and (why := re.search("Positions go by unicast.*", logs)):
            text += f" {why[0]}."
        yield Finding("ok" if reached == len(figures) else "note", "multicast", text)


def _judge_collectives(trial: Trial, figures: Sequence[Figures]) -> Iterator[Finding]:
    subject = f"Collectives by {figures[0]['transport']}"
    if wrong := sorted({name for each in figures for name in each["wrong"]}):
        text = f"{subject} give wrong results: {', '.join(wrong)}."
        yield Finding("problem", "collectives", text, _WRONG_FIX)
        return
    small_s, large_s = (max(each[name] for each in figures) for name in ("small_s", "large_s"))
    bus_rate = _gbit_per_s(trial, large_s) * 2 * (len(figures) - 1) / len(figures)
    text = (
        f"{subject} are exact. An all-reduce takes {_time(small_s)} for 4 bytes, and "
        f"{_time(large_s)} for {_size(trial)}: a bus bandwidth of {bus_rate:.3g} Gbit/s."
    )
    yield Finding("ok", "collectives", text)


def _time(time_s: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if time_s < 999 * size:
            return f"{time_s / size:.3g} {unit}"
    return f"{time_s:.3g} s"


def _size(trial: Trial) -> str:
    return f"{trial.floats * 4 / 2**20:g} MiB"


def _gbit_per_s(trial: Trial, time_s: float) -> float:
    return trial.floats * 32 / time_s / 1e9
