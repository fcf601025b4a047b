"""Runs each of adapter_scenarios.py in a process of its own, on the stand-in provider."""

import sys

import pytest
from channels import adapter_scenarios

from harness import Process, stand_in

pytestmark = pytest.mark.stand_in


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("provider"))


@pytest.mark.parametrize("name", adapter_scenarios.SCENARIOS)
def test_scenario(library, tmp_path, name):
    Process([sys.executable, adapter_scenarios.__file__, library, tmp_path, name]).finish()
