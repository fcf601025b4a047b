"""The benchmarks' results become the tables of a page."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FIGURES = Path(__file__).parent.parent / "benchmarks" / "figures.py"
SAMPLES = {
    "cycle": {"ibsync": [9, 10, 14], "ibsync with step() and flush()": [40], "Gloo": [20]},
    "rails": {"2 rails": [7]},
}
RESULTS = {
    "version": 1,
    "machine": "a made-up machine",
    "benchmarks": {
        name: [{"work": f"Some {name}", "unit": "ms", "samples": samples}]
        for name, samples in SAMPLES.items()
    },
}
PAGE = """Before.
<!-- figures: cycle -->
| An old figure |
<!-- end of figures -->
Between.
<!-- figures: rails -->
<!-- end of figures -->
After.
"""


def write_figures(folder, page, results):
    (folder / "page.md").write_text(page)
    (folder / "results.json").write_text(json.dumps(results))
    command = [sys.executable, FIGURES, "results.json", "--page", "page.md"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done, (folder / "page.md").read_text()


def test_a_page_gets_one_runs_figures_and_its_missed_targets(tmp_path):
    done, page = write_figures(tmp_path, PAGE, RESULTS)
    assert done.returncode == 0, done.stderr
    cycle, rails = page.split("Between.")
    assert "| Some cycle | ibsync | 10 ms | 11 | 9 to 14 | 3 |" in cycle
    assert "| 2 | at least 1.5 | met |" in cycle and "| 0.5 | at least 1.2 | MISSED |" in cycle
    assert "Open MPI's |  | over 1 | not measured |" in cycle
    assert "| 7 ms |" in rails and "Target" not in rails and "a made-up machine" in rails
    assert page.startswith("Before.") and page.endswith("After.\n") and "old figure" not in page
    assert write_figures(tmp_path, page, RESULTS)[1] == page


@pytest.mark.parametrize(
    ("page", "results", "message"),
    [
        (PAGE.replace("rails", "rails link"), RESULTS, 'make bench ONLY="link"'),
        (PAGE.replace("<!-- end of figures -->", "", 1), RESULTS, "around each table"),
        ("No tables.", RESULTS, "around each table"),
        (PAGE, [], "is not a results.json"),
    ],
)
def test_a_page_that_cannot_be_filled_is_left_alone(tmp_path, page, results, message):
    done, after = write_figures(tmp_path, page, results)
    assert done.returncode == 2 and message in done.stderr and after == page


def test_a_slow_links_case_is_one_row_with_the_quickest_peer(tmp_path):
    figures = {
        "Time for all samples": {"IBSync": [10], "DDP": [120]},
        "Final test loss": {"IBSync": [2.1], "DDP": [2]},
        "Time to DDP's final loss plus 3%": {"IBSync": [None], "DDP": [90], "Local": [12]},
        "Waiting": {"IBSync": [4]},
        "Time without a core": {"IBSync": [7]},
    }
    case = [{"work": f"{k}: cnn, 20mbit", "unit": "", "samples": v} for k, v in figures.items()]
    results = RESULTS | {"benchmarks": {"slow_links": case}}
    _, page = write_figures(
        tmp_path, "<!-- figures: slow_links --><!-- end of figures -->", results
    )
    assert "| cnn, 20mbit | 10.0 s | 120.0 s | +5.0% | Never | Local 12.0 s | 4% | 7% |" in page
    assert "| 12 | at least 10 | met |" in page and "| 0 | over 1 | MISSED |" in page
