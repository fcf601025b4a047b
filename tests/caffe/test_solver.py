"""What the trainer relies on when several solvers share one job."""

import functools
from unittest.mock import Mock

import pytest
import torch

from ibsync.errors import DivergedError


def watch_steps(net, after_step):
    net.forward = functools.partial(net.forward, after_step=after_step)


def labels_read(solver, iterations):
    seen = []
    watch_steps(solver.net, lambda node, tops: node.bottoms or seen.extend(tops[1].int().tolist()))
    for iteration in iterations:
        solver.compute_gradients(iteration)
    return seen


@pytest.fixture
def single_records(project):
    project.edit("batch_size: 3", "batch_size: 1")


def test_any_solver_can_run_any_iteration(project, single_records):
    solver = project.solver("iter_size=2")
    solver.prefetch([2, 0])
    assert labels_read(solver, [2, 0, 5]) == [4, 5, 0, 1, 2, 3]


def test_solvers_in_step_read_disjoint_shares(project, single_records):
    for index, expected in enumerate([[0, 2, 4, 6], [1, 3, 5, 7]]):
        solver = project.solver("iter_size=2")
        solver.share_data(index, 2)
        assert labels_read(solver, [0, 1]) == expected


def test_the_data_goes_on_where_it_was_with_another_number_of_solvers(project, single_records):
    first, second, third = (project.solver() for _ in range(3))
    first.share_data(1, 3)
    assert second.restore(first.snapshot(1).state) == 1
    second.share_data(0, 2)
    third.import_state(second.export_state())
    third.share_data(1, 2)
    assert (labels_read(second, [1, 2]), labels_read(third, [1, 2])) == ([3, 5], [4, 6])
    third.share_data(0, 1, first_iteration=3)
    assert labels_read(third, [3, 4]) == [7, 0]


def test_an_exported_state_carries_the_history_and_the_seed(project):
    project.insert("Dropout")
    first, second = project.solver("type=Adam"), project.solver("type=Adam", seed=2)
    project.train(first, 0, 3)
    second.import_state(first.export_state())
    second.weights.copy_(first.weights)
    assert project.train(second, 3, 6) == project.train(first, 3, 6)
    assert second.digest() == first.digest()


@pytest.mark.parametrize("iter_size", [1, 3])
def test_gradients_are_reported_once_when_final_and_last_layers_first(project, iter_size):
    shared = 'param { name: "w" } convolution_param { num_output: 3 kernel_size: 1 '
    for name in ("first", "second"):
        project.insert("Convolution", shared + 'weight_filler { type: "xavier" } }', name)
    plain, watched = (project.solver(f"iter_size={iter_size}") for _ in range(2))
    reports, steps = [], []
    first_layer = watched.net.layers[1]

    def watch(node, tops):
        if node.layer is first_layer:
            tops[0].register_hook(lambda _: steps.append(len(reports)))

    watch_steps(watched.net, watch)
    plain.compute_gradients(0)
    watched.compute_gradients(0, lambda a, b: reports.append((a, watched.gradients[a:b].clone())))
    assert torch.equal(watched.gradients, plain.gradients)
    blobs = watched.net.parameters.blobs
    assert sorted(start for start, _ in reports) == [blob.offset for blob in blobs]
    for start, values in reports:
        assert torch.equal(values, plain.gradients[start : start + len(values)])
    assert steps[-1] == 3  # "fc" and the bias of "second" came before the pass reached "first".


def test_a_test_that_is_cut_short_counts_as_not_begun(project):
    cut, whole = (project.solver("test_iter=2", "test_interval=1") for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        cut.test(Mock(side_effect=[None, KeyboardInterrupt]))
    assert cut.test() == whole.test() != whole.test()


def test_clipping_tames_gradients_whose_squares_overflow(project):
    solver = project.solver("clip_gradients=1", "momentum=0")
    before = solver.weights.clone()
    solver.gradients[:100] = 1e30
    solver.apply_update(0)
    assert (solver.weights - before).norm() == pytest.approx(0.01, rel=1e-3)


def test_a_gradient_that_is_not_finite_stops_training(project):
    solver = project.solver()
    solver.gradients[0] = torch.nan
    with pytest.raises(DivergedError, match='iteration 4: blob 0 of layer "fc" is no longer'):
        solver.apply_update(4)


def test_frozen_statistics_that_were_never_loaded_are_blamed_for_the_overflow(project):
    for index in range(20):
        project.insert("BatchNorm", "batch_norm_param { use_global_stats: true }", f"norm{index}")
    with pytest.raises(DivergedError, match='"norm0" has use_global_stats, but no statistics'):
        project.solver().step(0)
