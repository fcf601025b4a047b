"""Imports go one way, as docs/architecture.md says, and each part keeps its private names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import ibsync

PACKAGE = Path(__file__).parent.parent / "ibsync"
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if "_pb2" not in path.name)
NETWORK = {"config", "engine", "channels", "cluster"}
SYNC = NETWORK | {"collectives", "monitor", "sync"}
# For each folder, the folders beside it that it may import. Those above it allow the rest.
MAY_IMPORT = {
    "config": set(),
    "engine": set(),
    "engine/cuda": set(),
    "monitor": set(),
    "monitor/report": set(),
    "cluster": {"config", "engine"},
    "cluster/tcp": set(),
    "cluster/membership": {"tcp"},
    "cluster/rendezvous": {"tcp", "membership"},
    "cluster/relay": {"tcp", "membership", "rendezvous"},
    "channels": {"config", "engine"},
    "collectives": NETWORK,
    "collectives/ir": set(),
    "collectives/topologies": set(),
    "collectives/transport": set(),
    "collectives/schedule": {"ir", "topologies"},
    "collectives/language": {"ir", "topologies", "schedule"},
    "collectives/backend": {"transport"},
    "sync": SYNC,
    "sync/job": set(),
    "sync/merge": set(),
    "sync/tensors": {"merge"},
    "sync/engines": {"job", "merge"},
    "sync/allreduce": {"job", "tensors"},
    "library": SYNC,
    "library/model": set(),
    "library/coordination": {"model"},
    "library/data": {"coordination"},
    "library/async_mode": {"model"},
    "library/sync_mode": {"model"},
    "library/host": {"model", "coordination", "data", "async_mode", "sync_mode"},
    "integrations": set(),
    "integrations/huggingface": set(),
    "integrations/lightning": set(),
    "caffe": {"engine"},
    "caffe/formats": set(),
    "caffe/ops": set(),
    "caffe/readers": {"formats"},
    "caffe/datasets": {"formats", "readers"},
    "caffe/layers": {"formats", "ops", "readers"},
    "caffe/net": {"formats", "ops", "layers"},
    "caffe/solver": {"formats", "ops", "layers", "net"},
    "caffe/tools": {"formats", "ops", "net", "solver"},
    "doctor": NETWORK,
    "trials": NETWORK | {"doctor"},
    "train": SYNC | {"caffe"},
    "train/protocol": set(),
    "train/scheduler": {"protocol"},
    "train/worker": {"protocol"},
    "bench": SYNC | {"caffe", "train"},
    "cli": SYNC | {"caffe", "train", "bench", "doctor", "trials"},
}


def imports_of(path):
    """Yield the project's modules that a module imports, also in functions and for types alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if name.startswith("ibsync."):
                    found = PACKAGE.parent.joinpath(*name.split("."))
                    files = (
                        each
                        for stem in (found, found.parent)
                        for each in (*map(stem.with_suffix, (".py", ".pyi")), stem / "__init__.py")
                    )
                    yield next(each for each in files if each.exists())


def folders_of(path):
    return path.relative_to(PACKAGE).parent.parts


def test_every_folder_has_a_rule_and_says_what_it_holds():
    folders = {"/".join(folders_of(path)) for path in MODULES} - {""}
    assert folders == set(MAY_IMPORT)
    for folder in folders:
        assert ast.get_docstring(ast.parse((PACKAGE / folder / "__init__.py").read_text())), folder


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    *above, own = folder.split("/")
    wrong = [
        (path.name, "/".join(theirs))
        for path in (PACKAGE / folder).rglob("*.py")
        for theirs in map(folders_of, imports_of(path))
        if list(theirs[: len(above)]) == above and len(theirs) > len(above)
        if theirs[len(above)] not in {own, *MAY_IMPORT[folder]}
    ]
    assert not wrong


def test_integrations_import_only_public_names():
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for path in (PACKAGE / "integrations").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    used = {name.split(".")[1] for name in imported if name.startswith("ibsync.")}
    assert used <= {*ibsync.__all__, "extras", "integrations"}


def test_no_imports_go_in_a_circle():
    top = PACKAGE / "__init__.py"  # It imports the public names only when they are first used.
    graphlib.TopologicalSorter({path: set(imports_of(path)) - {top} for path in MODULES}).prepare()


def test_no_part_uses_the_private_members_of_another():
    defined, used = {("library", "_schedulers")}, set()  # Torch's, and Accelerate has one too.
    for path in MODULES:
        part = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined.add((part, node.name))
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add((part, node.id))
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (defined if is_own else used).add((part, node.attr))
    private = {name for _, name in defined if name.startswith("_") and not name.endswith("__")}
    private -= {"_version"}  # Tensors have one too.
    used -= {("integrations", "_iterator")}  # So has Lightning's CombinedLoader.
    assert not {(part, name) for part, name in used - defined if name in private}


def test_an_array_is_synced_without_torch():
    script = (
        "import sys, numpy, ibsync; ibsync.IBSync(numpy.zeros(3, 'f')).close(); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
