"""How a process's limit on locked memory is shared among a group's links."""

import math

import pytest

from ibsync.channels import memlock


@pytest.mark.parametrize(
    ("limit_mib", "ranks", "slot_kib"),
    [(None, 1024, 128), (80, 16, 128), (80, 17, 64), (80, 1024, 16), (8, 2, 16), (0, 2, 4)],
)
def test_slots_are_as_large_as_the_processs_own_links_allow(limit_mib, ranks, slot_kib):
    assert memlock.link_slot_bytes(limit_mib and limit_mib << 20, ranks) == slot_kib << 10


@pytest.mark.parametrize("limit_mib", [8, 43, 80, 256, 342])
def test_the_doctors_count_is_that_of_the_largest_group_at_full_size(limit_mib):
    most = memlock.most_ranks_at_full_size(limit := limit_mib << 20)
    full = [n for n in range(2, 100) if memlock.link_slot_bytes(limit, n) == 128 << 10]
    assert most == (math.inf if 99 in full else max(full, default=1))
