"""`IBSyncAccelerator` in a stock script, with the real Accelerate."""

import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from integrations.huggingface.forked import Job, assert_same, start_server
from safetensors.torch import load_file

from ibsync.integrations import streams

MODES = pytest.mark.parametrize("mode", ["async", "sync"])
WHOLE_SET = list(range(11))


@pytest.fixture(scope="module")
def server():
    return start_server("accelerate_script.py")


@pytest.fixture
def job(server, tmp_path):
    job = Job(server, tmp_path)
    yield job
    job.kill()


def in_mode(mode):
    return {"keywords": {"ibsync": {"mode": mode}}}


def assert_one_model(results):
    assert_same(*(each["weights"] for each in results))
    assert all(tested == WHOLE_SET for each in results for tested in each["tested"])
    assert sum(each["leads"] for each in results) == 1


def assert_three_epochs(trained, samples):
    assert Counter(trained) == dict.fromkeys(samples, 3)


@pytest.mark.parametrize("kind", ["in order", "drop_last", "batches", "stream"])
def test_alone_it_is_the_plain_accelerator(job, kind):
    options = {"kind": kind, "count": 25, "window": 3}
    job.start("a", **options)
    job.start("plain", plain=True, **options)
    own, plain = job.finish("a", "plain")
    assert job.samples("a") == job.samples("plain")
    assert_same(plain.pop("weights"), own.pop("weights"), tolerance=1e-6)
    assert own == plain


@pytest.mark.parametrize(
    ("mode", "size", "host_size"),
    [("sync", 2, 1), ("sync", 4, 2), ("async", 2, 2)],
    ids=["in sync mode", "hosts in sync mode", "on one host"],
)
def test_processes_that_step_together_do_as_ddp(job, mode, size, host_size):
    """Accelerate deals batches out and the sampler samples, so only whole steps are alike."""
    options = {"kind": "in order", "count": 48, "window": 3, "reduces": True}
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        job.start(name, job.as_launched(rank, size, host_size), **options, **in_mode(mode))
    results = job.finish(*names)
    job.renew()
    for rank in range(size):
        job.start(f"ddp{rank}", job.as_launched(rank, size), plain=True, **options)
    ddp = job.finish(*(f"ddp{rank}" for rank in range(size)))
    assert_one_model(results)
    for own, theirs in zip(results, ddp, strict=True):
        assert_same(theirs.pop("weights"), own.pop("weights"), tolerance=1e-5)
        assert own == theirs


@pytest.mark.parametrize(
    ("kind", "host_size"),
    [
        *((kind, 1) for kind in ("shuffled", "workers", "subset", "batches", "distributed")),
        *(("stream", 1), ("stream", 2), ("shuffled", 2)),
    ],
)
def test_the_hosts_share_each_epoch(job, kind, host_size):
    size = 2 * host_size
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        env = job.as_launched(rank, size, host_size)
        job.start(name, env, kind=kind, count=48, seed=rank, reduces=True)
    results = job.finish(*names)
    assert_one_model(results)
    assert not any("short of" in job.output(name) for name in names)
    samples = range(1, 48, 2) if kind == "subset" else range(48)
    assert_three_epochs(job.samples(*names), samples)
    for each in results:
        assert sum(each["counts"]) == len(job.samples(*names))
        assert each["length"] == (None if kind == "stream" else len(samples) // 2 // size)
        assert each["gathered"] <= {size}
        assert len(each["logged"]) == 3 * each["leads"]
    assert [each.parent.name for each in job.folder.glob("*.final/*")] == ["rank0.final"]


def test_in_sync_mode_the_ranks_end_a_streams_epoch_together(job):
    for index, name in enumerate("ab"):
        job.start(name, job.as_peer(index), kind="stream", **in_mode("sync"))
    assert_one_model(job.finish("a", "b"))
    assert Counter(job.samples("a", "b")) == Counter([*range(50)] * 3 + [0, 1])


def test_a_host_that_joins_between_a_streams_epochs_holds_up_no_call(job):
    """The joiner is in epoch 2 before the other has made the call that follows epoch 1."""
    options = {"kind": "stream", "count": 48, "reduces": True, "epochs": 4, "starts_early": True}
    holds = {"started": "killed", "pass 1": "again leased 2"}
    job.start("a", job.as_peer(0), ["epoch 2"], holds, **options)
    job.start("b", job.as_peer(1), holds={"started": "never"}, **options)
    job.wait_for("a started")
    job.wait_for("b started")
    job.kill("b")
    (job.folder / "killed").touch()
    job.wait_for("a pass 1")
    job.start("again", job.as_peer(1), ["leased 2"], {"step 1": "a epoch 2"}, **options)
    assert_one_model(job.finish("a", "again"))
    assert Counter(job.samples("a", "again")) == dict.fromkeys(range(48), 4)


@pytest.mark.parametrize("kind", ["in order", "stream"])
def test_a_loop_that_skips_its_first_batch_repeats_none(job, kind):
    for index, (name, other) in enumerate(["ab", "ba"]):
        holds = {"skipped": f"{other} skipped"}
        job.start(name, job.as_peer(index), (), holds, call="skip_first_batch", kind=kind)
    skipped = [each for result in job.finish("a", "b") for each in result]
    assert_three_epochs([*job.samples("a", "b"), *skipped], range(48))


@pytest.mark.parametrize("kind", ["in order", "stream"])
@pytest.mark.parametrize(("skipped", "hosts"), [(1, 1), (5, 1), (24, 1), (5, 2)])
def test_a_resumed_loop_that_skips_batches_loses_and_repeats_none(job, kind, skipped, hosts):
    options = {"call": "resume_by_hand", "kind": kind}
    job.start("first", save_at=[1, skipped], **options)
    job.finish("first")
    names = "ab"[:hosts]
    for index, name in enumerate(names):
        job.start(name, job.as_peer(index) if hosts > 1 else {}, resume="saved", **options)
    job.finish(*names)
    assert_three_epochs(
        [*job.samples("first")[: 48 + 2 * skipped], *job.samples(*names)], range(48)
    )


@pytest.mark.parametrize(
    ("kind", "at_first_too"), [("stream", True), ("stream", False), ("in order", False)]
)
def test_a_validation_in_training_mode_keeps_a_resumed_jobs_place(job, kind, at_first_too):
    options = {"call": "resume_by_hand", "kind": kind}
    job.start("first", save_at=[1, 5], val_first=at_first_too, **options)
    job.finish("first")
    job.start("resumed", resume="saved", val_first=True, **options)
    assert job.finish("resumed") == [WHOLE_SET]
    assert job.samples("resumed") == job.samples("first")[58:]


@pytest.mark.parametrize(
    ("size", "host_size", "count"),
    [(2, 1, 11), (2, 2, 11), (4, 2, 26), (2, 2, 1), (2, 2, 5), (2, 2, 7), (4, 2, 3)],
)
def test_a_validation_over_a_stream_has_each_sample_once(job, size, host_size, count):
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        env = job.as_launched(rank, size, host_size)
        job.start(name, env, call="validate_on_streams", count=count)
    assert job.finish(*names) == size * [2 * [[*range(count)]]]
    assert Counter(job.samples(*names)) == dict.fromkeys(range(48), 2)
    assert not any("short of" in job.output(name) for name in names)


@pytest.mark.parametrize(
    ("kind", "size", "host_size"),
    [("shuffled stream", 2, 1), ("shuffled stream", 2, 2), ("stream with a worker", 2, 1)],
)
def test_a_stream_that_shuffles_by_global_generators_has_each_sample_once(
    job, kind, size, host_size
):
    """No process seeds its generators, so they all differ."""
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        env = job.as_launched(rank, size, host_size)
        job.start(name, env, call="validate_on_streams", count=11, kind=kind)
    assert job.finish(*names) == size * [2 * [WHOLE_SET]]
    assert Counter(job.samples(*names)) == dict.fromkeys(range(48), 2)


@pytest.mark.parametrize("kind", ["in order", "stream", "shuffled stream"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_first_pass_that_another_host_holds_is_empty_only_if_it_trains(job, kind, trains):
    options = {"call": "begin_with_a_short_pass", "kind": kind, "trains": trains}
    job.start("a", job.as_peer(0), holds={"batch": "b passed"}, **options)
    job.start("b", job.as_peer(1), ["passed"], {"started": "a batch"}, **options)
    assert job.finish("a", "b") == [[0], [] if trains else [0]]
    assert sorted(job.samples("a", "b")) == [*range(48)]


@pytest.mark.parametrize("kind", ["shuffled stream", "stream with a worker"])
def test_a_resumed_stream_has_the_order_of_an_unbroken_one(job, kind):
    job.start("first", call="resume_by_hand", kind=kind, save_at=[1, 5])
    job.finish("first")
    job.start("resumed", call="resume_by_hand", kind=kind, resume="saved")
    job.finish("resumed")
    whole = job.samples("first")
    assert job.samples("resumed") == whole[58:]
    assert whole[:48] != whole[48:96]


def test_a_streams_generators_leave_the_loops_as_they_were():
    def draw():
        return random.gauss(0, 1), np.random.normal(), torch.rand(()).item()

    def run(private):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        for _ in range(4):
            yield draw()
            if private:
                with private.in_use():
                    draw()

    assert list(run(streams.PrivateGenerators(0))) == list(run(None))


def save_on_a_fast_leader(job):
    """Return the samples in step_30, which one host has trained on. The job is at step 15."""
    options = {"call": "resume_by_count", "breaks": False}
    job.start("fast", job.as_peer(0), (), {"saved": "never"}, save_after=30, **options)
    job.start("idle", job.as_peer(1), (), {"started": "never"}, **options)
    job.wait_for("fast saved")
    job.kill("fast", "idle")
    job.renew()
    assert json.loads((job.folder / "step_30/ibsync_state.json").read_text())["epoch"] == 1
    return job.samples("fast")


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("step_30", {"breaks": False}),
        ("step_3", {}),  # As a slow leader would have named it.
        ("step_30", {"breaks": False, "asks_job": True}),
    ],
    ids=["ahead", "behind", "by the job's count"],
)
@pytest.mark.parametrize("other", ["", "elsewhere/"], ids=["on both hosts", "on one"])
def test_a_loop_that_finds_its_epoch_from_a_count_has_the_rest_of_the_job(
    job, folder, options, other
):
    before = save_on_a_fast_leader(job)
    (job.folder / "step_30").rename(job.folder / folder)
    # They take turns at the last two epochs, or a host that ran far ahead would reach its `break`.
    turns = {"epoch 3": "b looped"}, {"epoch 2": "a epoch 3"}
    first, second = turns if options.get("breaks", True) else ((), ())
    options = options | {"call": "resume_by_count"}
    job.start("a", job.as_peer(0), (), first, resume=folder, **options)
    job.start("b", job.as_peer(1), ["looped"], second, resume=other + folder, **options)
    assert max(job.finish("a", "b")) == 48
    assert Counter([*before, *job.samples("a", "b")]) == dict.fromkeys(range(48), 4)


@pytest.mark.parametrize(
    "folders", [("", "elsewhere/"), ("elsewhere/", "")], ids=["own", "other's"]
)
def test_a_count_by_sync_gradients_is_held_back_to_the_jobs(job, folders):
    save_on_a_fast_leader(job)
    own, other = (each + "step_30" for each in folders)
    options = {"call": "resume_by_count", "accumulates": True}
    job.start("a", job.as_peer(0), ["looped"], resume=own, **options)
    job.start("b", job.as_peer(1), (), {"started": "a looped"}, resume=other, **options)
    job.finish("a", "b")
    assert len(job.samples("a")) == 2 * (48 - 15 + 1)  # The last epoch breaks after one step.


def outlive_a_host(job, **options):
    """Return the samples of a job of 48 steps, whose other host has died before its first."""
    options |= {"call": "resume_by_count", "outlives": True}
    job.start("a", job.as_peer(0), (), {"started": "b killed"}, **options)
    job.start("b", job.as_peer(1), ["started"], {"started": "never"}, **options)
    job.wait_for("b started")
    job.kill("b")
    (job.folder / "b killed").touch()
    job.finish("a")
    return job.samples("a")


@MODES
def test_a_count_by_sync_gradients_waits_for_a_dead_hosts_samples(job, mode):
    samples = outlive_a_host(job, accumulates=True, **in_mode(mode))
    assert Counter(samples) == dict.fromkeys(range(48), 4)
    assert "its own count" not in job.output("a")


@pytest.mark.parametrize("options", [{}, {"accumulates": True, "clears_after": True}])
def test_a_count_that_cannot_be_held_back_is_named_if_it_ends_the_job_short(job, options):
    assert len(outlive_a_host(job, **options)) < 3 * 48
    assert "its own count of 48 steps, but the job has taken only" in job.output("a")


def test_a_loop_that_ends_at_a_count_ahead_of_the_jobs_is_an_error(job):
    save_on_a_fast_leader(job)
    for index, name in enumerate("ab"):
        job.start(name, job.as_peer(index), call="resume_by_count", resume="step_30")
    for line in map(job.error, "ab"):
        assert "InputError" in line and "take the count from accelerator.steps" in line


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_batches_that_die_with_a_rank_at_the_end_are_logged(job, kind):
    options = {"kind": kind, "count": 48, "epochs": 1, "window": 1}
    job.start("a", job.as_peer(0), ["the end"], {"step 1": "b leased 0"}, **options)
    job.start("b", job.as_peer(1), holds={"leased 0": "never"}, **options)
    job.wait_for("a the end")
    job.kill("b")
    job.finish("a")
    assert f"ended {24 - len(job.samples('a')) // 2} batches short" in job.output("a")


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_rank_that_stands_still_holds_up_nobody(job, kind):
    job.start("slow", job.as_peer(0), holds={"step 1": "fast the end"}, kind=kind, count=96)
    job.start("fast", job.as_peer(1), ["the end"], {"step 1": "slow step 1"}, kind=kind, count=96)
    results = job.finish("slow", "fast")
    assert_one_model(results)
    assert_three_epochs(job.samples("slow", "fast"), range(96))
    rates = results[1]["rates"]
    assert rates == sorted(rates, reverse=True)
    assert 0.015 < rates[len(rates) // 2] < 0.035
    assert 0 < rates[-1] < 0.015


@MODES
def test_a_trigger_on_any_rank_stops_all(job, mode):
    job.start("a", job.as_peer(0), epochs=10**6, **in_mode(mode))
    job.start("b", job.as_peer(1), epochs=10**6, trigger_at=3, **in_mode(mode))
    results = job.finish("a", "b")
    assert_one_model(results)
    assert all(each["triggered"] for each in results)


@pytest.mark.parametrize("holds", [{}, {"started": "b epoch 3"}], ids=["busy", "with no batch"])
def test_a_rank_that_leaves_epochs_out_stops_all(job, holds):
    options = {"epochs": 10**6, "starts_early": True}
    job.start("a", job.as_peer(0), (), holds, break_after=1, **options)
    job.start("b", job.as_peer(1), ["epoch 3"], **options)
    assert_same(*(each["weights"] for each in job.finish("a", "b")))


@pytest.mark.parametrize(("habit", "steps"), [("peek", 30), ("accuracy", 30), ("cycle", 20)])
def test_only_batches_that_are_trained_on_move_the_schedule(job, habit, steps):
    options = {"call": "count_steps", "habit": habit}
    job.start("alone", **options)
    job.start("idle", job.as_peer(0), (), {"started": "busy the end"}, **options)
    job.start("busy", job.as_peer(1), ["the end"], **options)
    alone, _, busy = job.finish("alone", "idle", "busy")
    assert alone == steps
    assert steps - 4 <= busy <= steps  # It moves by 2, and the last samples are counted late.


@pytest.mark.parametrize(
    ("kind", "when", "size", "host_size"),
    [
        ("shuffled", "after", 2, 1),
        ("workers", "before", 4, 2),
        ("batches", "inside", 1, 1),
        ("stream", "before", 2, 1),
    ],
)
def test_a_pass_with_no_training_has_the_whole_set_and_uses_no_epoch(
    job, kind, when, size, host_size
):
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        env = job.as_launched(rank, size, host_size)
        job.start(name, env, call="measure_training_set", kind=kind, when=when)
    assert job.finish(*names) == size * [3 * [[*range(48)]]]
    assert_three_epochs(job.samples(*names), range(48))


@pytest.mark.parametrize("kind", ["workers", "stream"])
@pytest.mark.parametrize("save_at", [15, 26], ids=["in an epoch", "at its end"])
def test_a_resumed_run_ends_as_an_unbroken_one(job, kind, save_at):
    job.start("whole", kind=kind, save_at=save_at)
    (whole,) = job.finish("whole")
    if save_at == 26:
        (job.folder / "whole.saved/place").write_text("2 0")
    job.start("resumed", kind=kind, resume="whole.saved", seed=1)
    (resumed,) = job.finish("resumed")
    assert job.samples("resumed") == job.samples("whole")[58 if save_at == 15 else 100 :]
    assert resumed["rates"] == whole["rates"][save_at:]
    assert_same(whole["weights"], resumed["weights"], tolerance=1e-6)


@MODES
def test_a_job_resumes_from_the_one_host_that_has_the_checkpoint(job, mode):
    job.start("first", count=48, save_at=15)
    job.finish("first")
    job.start("a", job.as_peer(0), count=48, resume="elsewhere", **in_mode(mode))
    job.start("b", job.as_peer(1), count=48, resume="first.saved", **in_mode(mode))
    results = job.finish("a", "b")
    assert_one_model(results)
    samples = [*job.samples("first")[:60], *job.samples("a", "b")]
    assert Counter(samples) == dict.fromkeys(range(48), 3)
    assert all(rate < 0.03 for each in results for rate in each["rates"])


@pytest.mark.parametrize("by_all", [True, False])
def test_a_host_saves_in_all_its_processes_or_in_the_main_one(job, by_all):
    for host, name in enumerate("ab"):
        for process in range(2):
            holds = {} if host else {"step 5": "b0 step 5"}
            options = {"call": "save_counts", "by_all": by_all}
            job.start(f"{name}{process}", job.as_host(host, process), ["step 5"], holds, **options)
    noise, *_ = job.finish("a0", "a1", "b0", "b1")
    [place] = json.loads((job.folder / "saved/ibsync_state.json").read_text())["sync"]["samplers"]
    done = [number for span in place["done"] for number in range(*span)]
    assert len(done) > 40 if by_all else len(done) >= 40  # So many are the leader's own.
    weights = load_file(job.folder / "saved/model.safetensors")["weight"]
    assert_same(noise[done], weights[done], tolerance=1e-5)


@MODES
def test_all_take_the_best_checkpoint_from_the_leaders_disk(job, mode):
    holds = {"step 1": "a step 2"} if mode == "async" else {}
    job.start("a", job.as_launched(0, 2), ["step 2"], save_at=2, best="a.saved", **in_mode(mode))
    job.start("b", job.as_launched(1, 2), (), holds, save_at=2, best="b.saved", **in_mode(mode))
    results = job.finish("a", "b")
    assert_one_model(results)
    best = load_file(job.folder / "a.saved/model.safetensors")
    assert_same(best, dict(results[1]["weights"]), tolerance=1e-6)


@MODES
def test_the_leader_dies_and_rejoins_with_an_old_checkpoint(job, mode):
    options = {"epochs": 10**6, **in_mode(mode)}
    job.start("a", job.as_peer(0), holds={"step 3": "never"}, save_at=2, **options)
    job.start("b", job.as_peer(1), ["epoch 4"], {"epoch 1": "killed"}, **options)
    job.wait_for("a step 3")
    job.kill("a")
    (job.folder / "killed").touch()
    job.wait_for("b epoch 4")
    job.start("again", job.as_peer(0), resume="a.saved", trigger_at=5, **options)
    results = job.finish("b", "again")
    assert_one_model(results)
    assert results[0]["leads"]
    assert results[0]["logged"][-1] == {"epoch": len(results[0]["tested"]) - 1}
    assert max(results[1]["rates"]) <= results[0]["rates"][25]
    counts = Counter(job.samples("a", "b", "again"))
    assert min(counts[each] for each in range(50)) >= len(results[0]["tested"]) - 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keywords": {"deepspeed_plugin": "any"}}, "DeepSpeed cannot be used with ibsync"),
        ({"split_batches": True}, "Divide the DataLoader's batch size"),
        ({"keywords": {"ibsync": {"mod": "sync"}}}, "does not take 'mod'"),
        ({"kind": "in order", "forgets_train": True}, "Call model.train() before the loop"),
        ({"resume": "nowhere"}, "No host has the checkpoint nowhere"),
    ],
)
def test_what_cannot_work_is_refused(job, options, message):
    for index, name in enumerate("ab"):
        job.start(name, job.as_peer(index), **options)
    lines = [job.error(name) for name in "ab"]
    assert any("InputError" in line and message in line for line in lines), lines


@pytest.mark.parametrize("package", ["accelerate", "transformers"])
def test_a_missing_framework_is_named(package):
    script = f"import sys; sys.modules['{package}'] = None; import ibsync.integrations.{package}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f'pip install "ibsync[{package}]"' in result.stderr.splitlines()[-1]
