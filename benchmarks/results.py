"""What a benchmark yields, and the table, JSON file and plots made of it."""

import json
import math
import os
import re
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def repeats(usual: int) -> range:
    """The training benchmarks' runs or seeds. REPEATS sets another number."""
    return range(int(os.environ.get("REPEATS", usual)))


@dataclass
class Result:
    work: str
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)  # ibsync's come first.

    def add(self, contender: str, *values: float) -> None:
        self.samples.setdefault(contender, []).extend(values)
        print(f"  {contender}: {' '.join(map(_number, values))} {self.unit}", file=sys.stderr)


def describe_machine() -> str:
    """With the family and model, as a virtual machine may give one name to all of a maker's."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = facts.get("model name", os.uname().machine)
    numbers = [f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    return ", ".join([f"{len(os.sched_getaffinity(0))} CPUs", name, *numbers])


def table(results: Sequence[Result]) -> str:
    lines = [
        "| Work | Contender | Median | Mean | Least to most | Samples | Over the first |",
        "|---" * 7 + "|",
    ]
    for result in results:
        first = statistics.median(next(iter(result.samples.values())))
        for index, (contender, values) in enumerate(result.samples.items()):
            median = statistics.median(values)
            cells = [
                "" if index else result.work,
                contender,
                f"{_number(median)} {result.unit}",
                _number(statistics.fmean(values)),
                f"{_number(min(values))} to {_number(max(values))}",
                str(len(values)),
                f"{median / first:.2f}" if index and first else "",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def read(path: Path) -> tuple[str, dict[str, list[Result]]]:
    """The machine and the results in a JSON file."""
    whole = json.loads(path.read_text())
    stored = whole["benchmarks"]
    return whole["machine"], {name: list(map(_from_json, group)) for name, group in stored.items()}


def load(folder: Path) -> dict[str, list[Result]]:
    """The folder's results, unless they are another machine's."""
    path = folder / "results.json"
    machine, stored = read(path) if path.exists() else ("", {})
    return stored if machine == describe_machine() else {}


def save(name: str, results: Sequence[Result], folder: Path) -> None:
    """Add to the folder's results, in place of any earlier ones of this name."""
    folder.mkdir(parents=True, exist_ok=True)
    stored, machine = load(folder) | {name: list(results)}, describe_machine()
    if not results:
        del stored[name]
    whole = {"version": FORMAT_VERSION, "machine": machine, "benchmarks": stored}
    (folder / "results.json").write_text(json.dumps(whole, indent=1, default=_to_json))
    everything = [each for group in stored.values() for each in group]
    (folder / "results.md").write_text(f"{machine}\n\n{table(everything)}\n")
    (plot := folder / f"{name}.png").unlink(missing_ok=True)
    if results:
        _plot(results, plot)


def _to_json(result: Result) -> dict[str, object]:
    """A goal that was never reached took an infinite time, for which JSON has only null."""
    samples = {
        name: [None if each == math.inf else each for each in values]
        for name, values in result.samples.items()
    }
    return vars(result) | {"samples": samples}


def _from_json(stored: dict[str, Any]) -> Result:
    samples = {
        name: [math.inf if each is None else each for each in values]
        for name, values in stored["samples"].items()
    }
    return Result(stored["work"], stored["unit"], samples)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [0.9 + 0.25 * len(result.samples) for result in results]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        for row, (contender, values) in enumerate(result.samples.items()):
            median = statistics.median(values)
            panel.barh(
                contender, median if median < math.inf else 0, color="silver" if row else "C0"
            )
            panel.plot(values, [row] * len(values), "k|")
        panel.invert_yaxis()
        panel.set_title(f"{result.work} ({result.unit})", loc="left", fontsize=10)
    figure.savefig(path)
