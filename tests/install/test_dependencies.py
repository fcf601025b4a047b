"""pyproject.toml declares what the source imports, and nothing else."""

import ast
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ibsync import extras

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
FROM_THE_SYSTEM = {"pyverbs"}  # It is a part of rdma-core, and must match the system's libibverbs.
FRAMEWORKS = {"accelerate", "lightning", "transformers"}  # Extras that `all` leaves out.
NOT_LOCKED = {"cupy": {"cupy-cuda12x", "cupy-cuda13x"}}


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def imported_modules():
    for path in (ROOT / "ibsync").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module=name, level=0):
                    yield name
                case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name)]):
                    yield name


@pytest.fixture(scope="module")
def providers():
    """The distributions that provide each top-level module."""
    found = metadata.packages_distributions()
    return {module: names(each) for module, each in found.items()} | NOT_LOCKED


def test_every_import_is_declared_and_every_dependency_is_imported(providers):
    modules = {name.partition(".")[0] for name in imported_modules()}
    modules -= {"ibsync", *sys.stdlib_module_names, *FROM_THE_SYSTEM}
    declared = names(PROJECT["dependencies"]).union(*map(names, EXTRAS.values()))
    assert not {module for module in modules if not providers.get(module, set()) & declared}
    assert not declared.difference(*(providers[module] for module in modules))


def test_the_extras_hold_the_modules_that_are_asked_for(providers):
    for extra, modules in extras.MODULES.items():
        assert names(EXTRAS[extra]) == set().union(*(providers[name] for name in modules))
    features = extras.MODULES.keys() - FRAMEWORKS
    assert set(EXTRAS["all"]) == {each for extra in features for each in EXTRAS[extra]}
    assert not names(EXTRAS["all"]) & names(PROJECT["dependencies"])


def test_only_the_report_and_the_integrations_import_an_extra_as_they_load():
    script = """
import importlib, pkgutil, sys
import ibsync, ibsync.extras
for modules in ibsync.extras.MODULES.values():
    sys.modules.update(dict.fromkeys(modules))
optional = "ibsync.monitor.report.", "ibsync.integrations."
for module in pkgutil.walk_packages(ibsync.__path__, "ibsync.", onerror=str):
    if "verbs" not in module.name and not module.name.startswith(optional):
        importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
