"""What the figures are meant to be, and whether those of a run are."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from results import Result

Results = Sequence[Result]
_TESTS = {
    "at least": operator.ge,
    "at most": operator.le,
    "over": operator.gt,
    "under": operator.lt,
}


class Target(NamedTuple):
    benchmark: str
    what: str
    figure: Callable[[Results], float]  # Raises LookupError if a contender did not run.
    side: str
    bound: float


def _ratio(over: str, under: str, index: int = 0) -> Callable[[Results], float]:
    return lambda found: median(found[index].samples[over]) / median(found[index].samples[under])


def _worst(
    pick: Callable[..., float], pattern: str = "", index: int = 0
) -> Callable[[Results], float]:
    """Of the medians of the contenders whose names match."""
    return lambda found: pick(
        median(values) for name, values in found[index].samples.items() if re.search(pattern, name)
    )


def _accuracy_lost(found: Results) -> float:
    alone, *others = map(fmean, found[0].samples.values())
    return alone - min(others)


def _worst_seed(found: Results) -> float:
    return min(min(values) for result in found for values in result.samples.values())


def _longest(index: int) -> Callable[[Results], float]:
    return lambda found: max(max(v) for k, v in found[index].samples.items() if "IBSync" in k)


def _below_unbroken(found: Results) -> float:
    """How far the mean with kills is below that without, in the latter's standard deviations."""
    samples = found[0].samples
    pairs = [
        (samples[f"{each}, with no kill"], samples[f"{each}, with kills"])
        for each in ("IBSync", "IBSync in sync mode")
    ]
    return max((fmean(unbroken) - fmean(killed)) / stdev(unbroken) for unbroken, killed in pairs)


def _most_sent(found: Results) -> float:
    samples = found[0].samples
    return max(samples["sent, fp32"] + samples["sent with step() and flush(), fp32"])


def _most_held(found: Results) -> float:
    return max(found[0].samples["ibsync"])


def _over_tuned(pattern: str) -> Callable[[Results], float]:
    """The worst loss over tuned synchronous training's, in percent, where the work matches."""

    def worst(found: Results) -> float:
        chosen = [each for each in found[::2] if re.search(pattern, each.work)]
        means = [list(map(fmean, each.samples.values())) for each in chosen]
        return 100 * sorted(ours / tuned - 1 for ours, tuned, _ in means)[-1]

    return worst


def _bold_accuracy_lost(found: Results) -> float:
    chosen = [each for each in found[1::2] if re.search("bold|one-cycle", each.work)]
    means = [list(map(fmean, each.samples.values())) for each in chosen]
    return sorted(tuned - ours for ours, tuned, _ in means)[-1]


def _growth(index: int) -> Callable[[Results], float]:
    return lambda found: _ratio(*reversed(found[index].samples), index)(found)


def _share_of_memcpy(found: Results) -> float:
    return 100 * _worst(min, "ibsync")(found) / median(found[0].samples["memcpy"])


def _cost_of_encryption(found: Results) -> float:
    return 100 * (_ratio("--encrypt on", "--encrypt off")(found) - 1)


def _over_links(
    pick: Callable[..., float], pattern: str, figure: Callable[[dict[str, float]], float]
) -> Callable[[Results], float]:
    """Of a figure of the contenders' medians, in each case whose work matches."""

    def worst(found: Results) -> float:
        if not (chosen := [each.samples for each in found if re.search(pattern, each.work)]):
            raise LookupError("No such case has run.")
        return pick(figure({name: median(each[name]) for name in each}) for each in chosen)

    return worst


def _lead_over_peers(times_s: dict[str, float]) -> float:
    return min(each for name, each in times_s.items() if name != "IBSync") / times_s["IBSync"]


_FAR_SPEED = _over_links(min, "all samples.* 20mbit", lambda each: each["DDP"] / each["IBSync"])
_FAR_LOSS = _over_links(max, "test loss.* 20mbit", lambda x: 100 * (x["IBSync"] / x["DDP"] - 1))
_FAR_LEAD = _over_links(min, "^Time to", _lead_over_peers)
_FAR_WAITING = _over_links(max, "^Waiting(?!.* 5mbit)", lambda each: each["IBSync"])
_OURS, _WHOLE, _LOSSLESS = "ib-train", "ibsync with step() and flush()", r"MTU \d+$"
_LIBRARY = "IBSync around DDP's torch loop"
_MANY = "(-cautious)?, (32|64) "
_SGD = f"^(resnet|perceptron|long|embeddings|lenet){_MANY}"
_ADAMW = f"^(transformer|fine-tuning){_MANY}"
_LEAST = [
    ("time_to_accuracy", "Speed to 88% over DDP's", _ratio("DDP", _OURS), 1.5),
    ("throughput", "Images/s over DDP's", _ratio(_OURS, "DDP"), 1.6),
    ("throughput", "With 1% loss", _ratio(_OURS, "DDP", 1), 1.6),
    ("throughput", "With a slow rank", _ratio(_OURS, "DDP", 2), 2.2),
    ("throughput", "IBSync's over DDP's, with a slow rank", _ratio(_LIBRARY, "DDP", 2), 2.7),
    ("time_to_accuracy", "IBSync's speed to 88% over DDP's", _ratio("DDP", _LIBRARY), 1.5),
    ("scaling", "Efficiency, %", _worst(min, _OURS), 85),
    ("accuracy", "The worst seed, %", _worst_seed, 87.5),
    ("settings", "The worst setting, %", _worst_seed, 87.5),
    ("limits", "The worst run, %, which has not diverged", _worst_seed, 50),
    ("cycle", "Speed over Gloo's", _ratio("Gloo", "ibsync"), 1.5),
    ("cycle", "Over Gloo's, with step() and flush()", _ratio("Gloo", _WHOLE), 1.2),
    ("cycle", "The same, encrypted", _ratio("Gloo", f"{_WHOLE}, encrypted"), 1),
    ("link", "The worst case, % of the link", _worst(min, _LOSSLESS), 90),
    ("link", "With 1% loss", _worst(min, "loss"), 80),
    ("core", "The worst case, % of memcpy's rate", _share_of_memcpy, 55),
    ("goodput", "The worse mode's goodput, %", _worst(min, "IBSync"), 95),
    ("caffe_step", "LeNet's speed over Caffe's", _ratio("Caffe", "ibsync"), 2.2),
    ("slow_links", "Speed over DDP's at 20 Mbit/s", _FAR_SPEED, 10),
]
_MOST = [
    ("accuracy", "Points lost against one solver", _accuracy_lost, 1),
    ("convergence", "% of loss over synchronous, up to 8 solvers", _over_tuned(", [48][ -]"), 2),
    ("convergence", "On 32 and 64, SGD", _over_tuned(_SGD), 5),
    ("convergence", "On 32 and 64, AdamW", _over_tuned(_ADAMW), 3),
    ("convergence", "Points of accuracy lost at a bold rate", _bold_accuracy_lost, 1),
    ("bytes", "Models sent by the worst rank", _most_sent, 1.05),
    ("bytes", "With bf16, over fp32", _ratio("sent, bf16", "sent, fp32"), 0.6),
    ("unchanged", "Models sent when no row changes", _worst(max, "^0%"), 0.01),
    ("growth", "Time for each byte, at ten times the size", _growth(0), 1.2),
    ("growth", "Memory for each byte", _growth(1), 1.2),
    ("goodput", "The survivors' longest pause, s", _longest(1), 1),
    ("goodput", "The slowest restart, s", _longest(2), 2),
    ("accuracy_with_kills", "Loss to kills, in the seeds' standard deviations", _below_unbroken, 2),
    ("encryption", "More time for a cycle, %", _cost_of_encryption, 15),
    ("library_step", "A step() in the mean, in memcpys", _worst(max, "no optimizer"), 1.5),
    ("library_step", "The same with an optimizer", _worst(max, "An optimizer"), 1.5),
    ("library_step", "A rank's extra memory, in copies", _worst(max, index=2), 3),
    ("library_frozen", "Extra memory with 99% frozen, in copies", _most_held, 1 / 3),
    ("idle", "% of a core", _worst(max), 2),
    ("slow_links", "% of loss over DDP's at 20 Mbit/s", _FAR_LOSS, 3),
]
_OVER = [
    ("time_to_accuracy", "Speed to 88% over PostLocalSGD's", _ratio("PostLocalSGD", _OURS), 1),
    ("throughput", "IBSync's images/s over PostLocalSGD's", _ratio(_LIBRARY, "PostLocalSGD"), 1),
    ("cycle", "Speed over Open MPI's", _ratio("Open MPI over TCP", "ibsync"), 1),
    ("caffe_step", "Speed over eager torch's", _ratio("torch, channels-last", "ibsync"), 1),
    ("slow_links", "Speed to DDP's loss plus 3%, over the best peer's", _FAR_LEAD, 1),
]
_UNDER = [
    ("link", "Resent without loss, %", _worst(max, _LOSSLESS, 1), 1),
    ("slow_links", "Waiting down to 20 Mbit/s, %", _FAR_WAITING, 10),
]
_ROWS = {"at least": _LEAST, "at most": _MOST, "over": _OVER, "under": _UNDER}
TARGETS = [Target(*row[:3], side, row[3]) for side, rows in _ROWS.items() for row in rows]


def verdicts(names: Iterable[str], results: Mapping[str, Results]) -> str:
    """A table of all the targets of these benchmarks, whether they have results or not."""
    lines = ["| Benchmark | Figure | Measured | Target | |", "|---" * 5 + "|"]
    for name in names:
        for target in (each for each in TARGETS if each.benchmark == name):
            try:
                figure = target.figure(results[name])
                if figure == math.inf and target.side in ("at least", "over"):
                    raise LookupError("The peer never reached the goal.")
            except LookupError:
                shown, verdict = "", "not measured"
            else:
                shown = f"{figure:.4g}"
                verdict = "met" if _TESTS[target.side](figure, target.bound) else "MISSED"
            cells = name, target.what, shown, f"{target.side} {target.bound:g}", verdict
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
