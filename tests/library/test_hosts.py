import json
import sys
from pathlib import Path

import pytest

from harness import run_on_hosts

pytestmark = pytest.mark.hosts


def test_sums_through_hooks_are_exact_with_two_ranks_on_each_of_two_lossy_hosts():
    command = [sys.executable, Path(__file__).with_name("hooked_adder.py")]
    hosts = run_on_hosts(2, command, env={"OMP_NUM_THREADS": 1}, loss=2)
    assert [each.status for each in hosts] == [0, 0], hosts
    lines = [line for each in hosts for line in each.output.splitlines()]
    results = [json.loads(line) for line in lines if line.startswith("{")]
    assert len(results) == 4 and len({each["digest"] for each in results}) == 1
    assert results[0]["lanes"] == [[[20], [30], [40], [50]]] * 2
    assert results[0]["all"] == [[140]] * 2
    assert {each["steps"] for each in results} == {140}
    assert sum(each["resent"] for each in results) > 0
