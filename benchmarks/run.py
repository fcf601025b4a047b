"""Runs ibsync and its peers in turns, and writes a table, a JSON file and plots.

The test hosts need root. Beside .ci/packages, the peers need Debian's libopenmpi-dev, and Caffe in
$IBSYNC_CAFFE (tests/tools/real-caffe installs it). All of it takes about two hours on two cores.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from harness import processes  # noqa: E402

import accuracy  # noqa: E402
import engine  # noqa: E402
import model  # noqa: E402
import recovery  # noqa: E402
import training  # noqa: E402
from results import Result, save, table  # noqa: E402


def script(name: str) -> Iterable[Result]:
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run([sys.executable, HERE / f"{name}.py", "--json", output.name], check=True)
        return [Result(**each) for each in json.loads(Path(output.name).read_text())]


SCRIPTS = (
    "caffe_step",
    "net_building",
    "library_step",
    "library_contexts",
    "allreduce",
    "sync_mode",
    "monitor_cost",
)
BENCHMARKS: dict[str, Callable[[], Iterable[Result]]] = {
    "cycle": engine.cycle,
    "link": engine.link,
    "bytes": engine.bytes_sent,
    "unchanged": engine.unchanged,
    "rails": engine.rails,
    "core": engine.core,
    "growth": engine.growth,
    "idle": engine.idle,
    "model": model.model,
    "throughput": training.throughput,
    "scaling": training.scaling,
    "time_to_accuracy": training.time_to_accuracy,
    "accuracy": accuracy.many_ranks,
    "settings": accuracy.settings,
    "limits": accuracy.limits,
    "recovery": recovery.recovery,
    **{name: functools.partial(script, name) for name in SCRIPTS},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if os.geteuid():
        parser.error("the test hosts need root")
    folder = arguments.out.resolve()
    os.chdir(HERE.parent)
    os.environ["IBSYNC_KEY"] = "the benchmarks' key"
    os.environ["PATH"] += f":{Path(sys.executable).parent}:/usr/sbin:/sbin"
    failed = []
    for name in arguments.names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        try:
            results = list(BENCHMARKS[name]())
        except (AssertionError, OSError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        else:
            save(name, results, folder)
            print(table(results), flush=True)
        finally:
            while processes.started:
                processes.started.pop().end()
    print(f"\nThe results are in {folder}." + f" These failed: {', '.join(failed)}." * bool(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
