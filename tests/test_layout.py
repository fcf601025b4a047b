"""Imports go one way, as docs/architecture.md says."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "ibsync"
SHARED = {"errors", "extras", "forks", "machine", "text", "__version__"}
NETWORK = {"engine", "channels", "cluster"}
MAY_IMPORT = {
    "engine": set(),
    "cluster": set(),
    "monitor": set(),
    "channels": {"engine"},
    "caffe": {"engine"},
    "collectives": NETWORK,
    "sync": NETWORK | {"collectives", "monitor"},
    "doctor": NETWORK | {"collectives", "monitor", "sync"},
    "train": NETWORK | {"collectives", "monitor", "sync", "caffe"},
    "bench": NETWORK | {"collectives", "monitor", "sync", "caffe", "train"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    wrong = [
        (str(path.relative_to(PACKAGE)), name)
        for path in (PACKAGE / part).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("ibsync.")
        and name.split(".")[1] not in {part, *SHARED, *MAY_IMPORT[part]}
    ]
    assert not wrong


def test_an_array_is_synced_without_torch():
    script = (
        "import sys, numpy, ibsync; ibsync.IBSync(numpy.zeros(3, 'f')).close(); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
