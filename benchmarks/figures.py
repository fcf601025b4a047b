"""Writes one run's results into a page's tables, with the targets that it met and missed.

A page names the benchmarks of each table. All between these two lines is replaced:

    <!-- figures: cycle link -->
    <!-- end of figures -->
"""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from results import read, table
from targets import TARGETS, Results, verdicts

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
_START, _END = "<!-- figures:", "<!-- end of figures -->"
_BLOCK = re.compile(rf"({_START}([\w ]+)-->).*?{_END}", re.DOTALL)


def slow_links_table(results: Results) -> str:
    """One row for each case, where `table` would have a dozen."""
    cases: dict[str, dict[str, dict[str, float]]] = {}
    for result in results:
        figure, case = result.work.split(": ")
        cases.setdefault(case, {})[figure] = {k: median(v) for k, v in result.samples.items()}
    heads = "Case", "All samples", "DDP's", "Loss over DDP's", "To the goal", "The best peer's"
    rows = [[*heads, "Waiting", "Without a core"], 8 * ["---"]]
    for case, figures in cases.items():
        whole, losses, to_goal, waiting, queued = figures.values()
        peer = min(to_goal.keys() - {"IBSync"}, key=to_goal.__getitem__)
        excess = losses["IBSync"] / losses["DDP"] - 1
        times = [_seconds(whole["IBSync"]), _seconds(whole["DDP"]) if "DDP" in whole else ""]
        name = "Over" if peer.endswith("at least") else peer  # Others may have been stopped too.
        race = [_seconds(to_goal["IBSync"]), f"{name} {_seconds(to_goal[peer])}"]
        shares = [f"{each['IBSync']:.0f}%" for each in (waiting, queued)]
        rows.append([case, *times, f"{excess:+.1%}", *race, *shares])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _seconds(time_s: float) -> str:
    return f"{time_s:.1f} s" if time_s < math.inf else "Never"


def tables(names: Sequence[str], machine: str, results: Mapping[str, Results]) -> str:
    """Return the figures of these benchmarks, their targets, and the machine that gave them."""
    write = slow_links_table if names == ["slow_links"] else table
    parts = [write([each for name in names for each in results[name]])]
    if any(target.benchmark in names for target in TARGETS):
        parts.append(verdicts(names, results))
    return "\n\n".join([*parts, f"Measured on {machine}."])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="the results.json that `make bench` wrote")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/performance.md")
    arguments = parser.parse_args()
    try:
        page = arguments.page.read_text(encoding="utf-8")
        machine, results = read(arguments.results)
    except OSError as error:
        parser.error(f"{error.filename} cannot be read: {error.strerror}")
    except (ValueError, LookupError, TypeError, AttributeError):
        parser.error(f"{arguments.results} is not a results.json of `make bench`")
    blocks = [found[2].split() for found in _BLOCK.finditer(page)]
    if not 0 < len(blocks) == page.count(_START):
        parser.error(f'{arguments.page} needs "{_START} NAMES -->" and "{_END}" around each table')
    # A page must not mix two runs, so it gets all of its figures or none.
    if lacking := [name for names in blocks for name in names if not results.get(name)]:
        parser.error(
            f'{arguments.results} lacks results. Run: make bench ONLY="{" ".join(lacking)}"'
        )
    page = _BLOCK.sub(
        lambda found: f"{found[1]}\n\n{tables(found[2].split(), machine, results)}\n\n{_END}", page
    )
    arguments.page.write_text(page, encoding="utf-8")
    print(f"{arguments.page} has the new tables. Check the sentences around them.")


if __name__ == "__main__":
    main()
