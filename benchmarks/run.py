"""Runs ibsync and its peers in turns, and writes tables, a JSON file and plots.

The test hosts need root. Beside .ci/packages, the peers need Debian's libopenmpi-dev, and Caffe in
$IBSYNC_CAFFE (tests/tools/real-caffe installs it). All of it takes about four hours on two cores.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

import goodput  # noqa: E402
import hosts  # noqa: E402
import slow_links  # noqa: E402
import verbs_cost  # noqa: E402

from harness import processes  # noqa: E402

import accuracy  # noqa: E402
import engine  # noqa: E402
import model  # noqa: E402
import recovery  # noqa: E402
import training  # noqa: E402
from results import Result, load, save, table  # noqa: E402
from targets import verdicts  # noqa: E402


def script(name: str) -> Iterable[Result]:
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run([sys.executable, HERE / f"{name}.py", "--json", output.name], check=True)
        return [Result(**each) for each in json.loads(Path(output.name).read_text())]


SCRIPTS = (
    "caffe_step",
    "net_building",
    "library_step",
    "library_frozen",
    "library_contexts",
    "allreduce",
    "sync_mode",
    "monitor_cost",
    "convergence",
)
BENCHMARKS: dict[str, Callable[[], Iterable[Result]]] = {
    "cycle": engine.cycle,
    "link": engine.link,
    "bytes": engine.bytes_sent,
    "unchanged": engine.unchanged,
    "rails": engine.rails,
    "encryption": engine.encryption,
    "core": engine.core,
    "verbs_cost": verbs_cost.verbs_cost,
    "growth": engine.growth,
    "idle": engine.idle,
    "model": model.model,
    "throughput": training.throughput,
    "scaling": training.scaling,
    "time_to_accuracy": training.time_to_accuracy,
    "transformer": training.transformer,
    "accuracy": accuracy.many_ranks,
    "settings": accuracy.settings,
    "limits": accuracy.limits,
    "recovery": recovery.recovery,
    "goodput": goodput.goodput,
    "accuracy_with_kills": goodput.accuracy_with_kills,
    "hosts": hosts.hosts,
    "slow_links": slow_links.slow_links,
    **{name: functools.partial(script, name) for name in SCRIPTS},
}


def leave_out_absent_peers(names: list[str]) -> list[str]:
    if "cycle" in names and not engine.can_build_for_mpi():
        print("cycle goes without Open MPI. For that, install Debian's libopenmpi-dev.")
    absent = {}
    if not shutil.which("mpirun"):
        absent["allreduce"] = "install Debian's openmpi-bin"
    if not shutil.which("valgrind"):
        absent["verbs_cost"] = "install Debian's valgrind"
    if "IBSYNC_CAFFE" not in os.environ:
        absent["caffe_step"] = "run tests/tools/real-caffe FOLDER, and set IBSYNC_CAFFE=FOLDER"
    for name in absent.keys() & set(names):
        print(f"{name} is left out, as a program is missing. For that, {absent[name]}.")
    return [name for name in names if name not in absent]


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
    asked = arguments.names or list(BENCHMARKS)
    names, failed = leave_out_absent_peers(asked), []
    for name in names:
        print(f"\n{name}", flush=True)
        try:
            results = list(BENCHMARKS[name]())
        except (AssertionError, OSError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
            save(name, [], folder)  # An earlier run's figures must not pass for this one's.
        else:
            save(name, results, folder)
            print(table(results), flush=True)
        finally:
            while processes.started:
                processes.started.pop().end()
    if names:
        stored = load(folder)
        (folder / "targets.md").write_text(verdicts(BENCHMARKS, stored) + "\n")
        print("\n" + verdicts(asked, {name: stored[name] for name in names if name in stored}))
    print(f"\nThe results are in {folder}." + f" These failed: {', '.join(failed)}." * bool(failed))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
