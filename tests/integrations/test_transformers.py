"""`IBSyncTrainer` in a stock script, with the real Transformers."""

import re
from collections import Counter

import pytest
import torch
from integrations.huggingface.forked import Job, assert_same, start_server
from safetensors.torch import load_file

MODES = pytest.mark.parametrize("mode", ["async", "sync"])
IN_ORDER = {"train_sampling_strategy": "sequential"}
EVENTS = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}


@pytest.fixture(scope="module")
def server():
    return start_server("trainer_script.py")


@pytest.fixture
def job(server, tmp_path):
    job = Job(server, tmp_path)
    yield job
    job.kill()


def logs_of(result):
    kept = ("step", "loss", "learning_rate", "grad_norm", "eval_loss", "train_loss")
    return [{key: each[key] for key in kept if key in each} for each in result["logs"]]


def assert_same_logs(result, expected):
    assert logs_of(result) == [pytest.approx(each, rel=1e-3) for each in logs_of(expected)]


def checkpoints(job, name):
    return sorted(int(each.name[11:]) for each in job.folder.glob(f"{name}.out/checkpoint-*"))


def assert_one_model(results):
    first, *others = results
    assert_same(first["weights"], *(each["weights"] for each in others))
    assert_same(first["predicted"], *(each["predicted"] for each in others), tolerance=1e-5)
    assert len(first["predicted"]) == 11
    assert {each["metrics"]["eval_samples"] for each in results} == {11}
    assert sum(each["leads"] for each in results) == 1


@pytest.mark.parametrize(
    "options",
    [
        {**IN_ORDER, **EVENTS},
        {**IN_ORDER, "eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 1.5},
        {"stream": True, "max_steps": 9, "warmup_steps": 2, **EVENTS},
    ],
    ids=["steps", "epochs", "stream"],
)
def test_alone_it_is_the_plain_trainer(job, options):
    options = {"count": 25, "gradient_accumulation_steps": 3, **options}
    job.start("a", **options)
    job.start("plain", plain=True, **options)
    own, plain = job.finish("a", "plain")
    assert job.samples("a") == job.samples("plain")
    assert_same(plain["weights"], own["weights"], tolerance=1e-5)
    assert_same_logs(own, plain)
    assert checkpoints(job, "a") == checkpoints(job, "plain") != []


def test_in_sync_mode_it_is_the_plain_trainer_with_all_the_batches(job):
    size, options = 2, {"gradient_accumulation_steps": 2, **IN_ORDER, **EVENTS}
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        job.start(name, job.as_launched(rank, size), ibsync={"mode": "sync"}, **options)
    job.start("plain", plain=True, per_device_train_batch_size=2 * size, **options)
    *results, plain = job.finish(*names, "plain")
    assert_one_model(results)
    assert_same(plain["weights"], results[0]["weights"], tolerance=1e-3)
    assert_same_logs(results[-1], plain)
    assert checkpoints(job, "rank0") == checkpoints(job, "plain")
    assert not checkpoints(job, "rank1")


@pytest.mark.parametrize("host_size", [1, 2])
def test_under_torchrun_the_hosts_share_each_epoch(job, host_size):
    size, options = 2 * host_size, {"gradient_accumulation_steps": 2, **EVENTS}
    names = [f"rank{rank}" for rank in range(size)]
    for rank, name in enumerate(names):
        job.start(name, job.as_launched(rank, size, host_size), seed=rank, **options)
    results = job.finish(*names)
    assert_one_model(results)
    assert Counter(job.samples(*names)) == dict.fromkeys(range(48), 2)
    steps = 24 // size
    assert {each["output"]["global_step"] for each in results} == {steps}
    assert len({each["output"]["training_loss"] for each in results}) == 1
    assert set(checkpoints(job, "rank0")) <= {4, 8, steps}
    assert checkpoints(job, "rank0")[-1] == steps
    assert [each.name for each in job.folder.glob("*.final")] == ["rank0.final"]


@pytest.mark.parametrize("slow", [0, 1], ids=["the leader", "another"])
def test_a_rank_that_stands_still_holds_up_nobody(job, slow):
    """It goes on only when the other has taken far more than its half of the 48 steps."""
    options = {"max_steps": 24, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 5}
    job.start("slow", job.as_launched(slow, 2), holds={"step 1": "fast step 36"}, **options)
    fast_holds = {"step 1": "slow step 1"}
    job.start("fast", job.as_launched(1 - slow, 2), ["step 36"], fast_holds, **options)
    results = job.finish("slow", "fast")
    assert_one_model(results)
    assert Counter(job.samples("slow", "fast")) == dict.fromkeys(range(48), 2)
    for step, rate in results[1]["rates"][:36]:
        assert rate == pytest.approx(0.01 * (1 - step / 24), abs=0.0005)
    assert checkpoints(job, "fast" if slow else "slow")[-1] == 24
    assert not slow or checkpoints(job, "fast")[:3] == [5, 10, 15]


def test_the_last_checkpoint_is_written_if_the_job_ends_while_the_leader_evaluates(job):
    options = {"max_steps": 24, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 5}
    job.start("a", job.as_launched(0, 2), holds={"evaluated": "b step 24"}, **options)
    job.start("b", job.as_launched(1, 2), ["step 24"], {"job at 0": "a evaluated"}, **options)
    assert_one_model(job.finish("a", "b"))
    assert checkpoints(job, "a")[-1] == 24


@pytest.mark.parametrize(
    ("mode", "lora", "host_size"),
    [
        ("async", False, 1),
        ("sync", False, 1),
        ("async", True, 1),
        ("async", False, 2),
        ("sync", False, 2),
    ],
)
@pytest.mark.parametrize("metric", ["loss", "samples"])
def test_all_stop_early_and_take_the_best_model_from_the_leaders_disk(
    job, mode, lora, host_size, metric
):
    """The count of samples never improves, so by that the best is sure not to be the last."""
    options = {
        "test_stride": 3,
        "patience": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": metric,
        "lora": lora,
        "num_train_epochs": 1000,
        "learning_rate": 0.05,
        "ibsync": {"mode": mode},
        **EVENTS,
    }
    names = "abcd"[: 2 * host_size]
    for rank, name in enumerate(names):
        job.start(name, job.as_launched(rank, len(names), host_size), **options)
    results = job.finish(*names)
    assert_one_model(results)
    value, folder = results[1]["best"]
    evaluations = [each for each in results[1]["logs"] if "eval_loss" in each]
    best = min(evaluations, key=lambda each: each[f"eval_{metric}"])
    assert value == best[f"eval_{metric}"] and folder.endswith(f"checkpoint-{best['step']}")
    assert evaluations[0]["step"] < results[1]["output"]["global_step"] < 12_000
    assert results[1]["metrics"]["eval_loss"] == pytest.approx(best["eval_loss"], rel=1e-6)
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert_same(
        *(load_file(job.folder / each / name) for each in (folder, "a.final")), tolerance=1e-7
    )


@MODES
def test_all_take_one_decision_on_a_plateau(job, mode):
    plateau = {"patience": 0, "factor": 0.5, "threshold": 0.9}
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
    options |= {"eval_strategy": "steps", "eval_steps": 4, "ibsync": {"mode": mode}}
    for rank, name in enumerate("ab"):
        job.start(name, job.as_launched(rank, 2), **options)
    results = job.finish("a", "b")
    assert_one_model(results)
    assert results[0]["last_rate"] == results[1]["last_rate"] < 0.01


@MODES
def test_a_callback_on_any_rank_stops_all(job, mode):
    options = {"num_train_epochs": 1000, "ibsync": {"mode": mode}}
    job.start("a", job.as_launched(0, 2), **options)
    job.start("b", job.as_launched(1, 2), stop_at=3, **options)
    results = job.finish("a", "b")
    assert_one_model(results)
    assert results[0]["output"]["global_step"] == results[1]["output"]["global_step"] < 12_000


def test_a_resumed_run_ends_as_an_unbroken_one(job):
    options = {"count": 25, "gradient_accumulation_steps": 2, "dataloader_num_workers": 2, **EVENTS}
    job.start("whole", **options)
    (whole,) = job.finish("whole")
    job.start("resumed", resume="whole.out/checkpoint-8", **options)
    (resumed,) = job.finish("resumed")
    assert job.samples("resumed") == job.samples("whole")[25 + 4 :]
    assert_same(whole["weights"], resumed["weights"], tolerance=1e-6)
    assert logs_of(resumed)[:-1] == [pytest.approx(each) for each in logs_of(whole)[:-1]]


@MODES
def test_a_job_resumes_in_mid_epoch_from_the_one_host_that_has_a_checkpoint(job, mode):
    options = {"resume": True, "save_strategy": "steps", "save_steps": 4}
    job.start(
        "a", job.as_launched(0, 2), holds={"saved": "never"}, ibsync={"mode": "sync"}, **options
    )
    job.start("b", job.as_launched(1, 2), ["step 4"], ibsync={"mode": "sync"}, **options)
    job.wait_for("a saved")
    job.wait_for("b step 4")
    job.kill()
    job.renew()
    (job.folder / "a.out/checkpoint-99").mkdir()  # As a kill leaves one.
    options["ibsync"] = {"mode": mode}
    job.start("c", job.as_peer(0), seed=1, **options)
    job.start("d", job.as_peer(1), output_dir="a.out", **options)
    results = job.finish("c", "d")
    assert_one_model(results)
    before = [*job.samples("a")[:8], *job.samples("b")[:8]]
    assert Counter([*before, *job.samples("c", "d")]) == dict.fromkeys(range(48), 2)
    assert all(step >= 4 and rate < 0.0085 for each in results for step, rate in each["rates"])
    assert [each["step"] for each in results[0]["logs"]][:2] == [2, 4]


def test_a_run_of_one_host_is_resumed_on_two(job):
    job.start("first", save_strategy="epoch")
    job.finish("first")
    for index, name in enumerate("ab"):
        job.start(name, job.as_peer(index), resume="first.out/checkpoint-24")
    results = job.finish("a", "b")
    assert_one_model(results)
    assert sorted(job.samples("a", "b")) == list(range(48))
    assert min(rate for each in results for rate in each["rates"]) == (12, pytest.approx(0.005))


def test_a_checkpoint_of_the_plain_trainer_is_resumed(job):
    options = {"save_strategy": "epoch", **IN_ORDER}
    job.start("plain", plain=True, **options)
    (plain,) = job.finish("plain")
    job.start("a", resume="plain.out/checkpoint-24", **options)
    (own,) = job.finish("a")
    assert job.samples("a") == list(range(48))
    assert_same(plain["weights"], own["weights"], tolerance=1e-5)


@MODES
def test_the_leader_dies_and_rejoins(job, mode):
    """The run ends when the rank that came back has taken five steps."""
    options = {"num_train_epochs": 10_000, "resume": True, "ibsync": {"mode": mode}, **EVENTS}
    options |= {"output_dir": "all.out", "disable_tqdm": False}
    for index, name in enumerate("ab"):
        job.start(
            name, job.as_peer(index), holds={"saved": "killed"}, marks=["job at 3"], **options
        )
    job.wait_for("a saved")
    (saved_at,) = checkpoints(job, "all")
    job.kill("a")
    job.wait_for("b saved")
    (job.folder / "killed").touch()
    job.wait_for("b job at 3")
    job.start("again", job.as_peer(0), stop_at=5, seed=1, **options)
    results = job.finish("b", "again")
    assert_one_model(results)
    assert "This host leads now" in job.output("b")
    assert min(step for step, _ in results[1]["rates"]) >= 30
    assert next(each["step"] for each in results[0]["logs"] if "eval_loss" in each) == saved_at


@MODES
def test_the_best_model_comes_from_the_disk_of_a_leader_that_has_come_back(job, mode):
    """The highest loss counts as the best, so the first checkpoint is."""
    options = {"num_train_epochs": 10_000, "resume": True, "ibsync": {"mode": mode}, **EVENTS}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    job.start("a", job.as_peer(0), holds={"saved": "never"}, **options)
    holds = {"job at 2": "killed"} | ({"step 1": "a saved"} if mode == "async" else {})
    job.start("b", job.as_peer(1), ["job at 3"], holds, **options)
    job.wait_for("a saved")
    if mode == "async":
        job.wait_for("b job at 2")  # Its loss is then well below the leader's.
    (first,) = job.folder.glob("a.out/checkpoint-*")
    job.kill("a")
    (job.folder / "killed").touch()
    job.wait_for("b job at 3")
    job.start("again", job.as_peer(0), stop_at=5, output_dir="a.out", **options)
    results = job.finish("b", "again")
    assert_one_model(results)
    for each in results:
        assert job.folder / each["best"][1] == first
        assert each["metrics"]["eval_loss"] == pytest.approx(each["best"][0], rel=1e-6)


def test_the_best_model_comes_from_a_leader_that_was_cut_off(job):
    options = {"num_train_epochs": 10_000, "ibsync": {"peer_timeout": 5}, **EVENTS}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    job.start("a", job.as_peer(0, 3), holds={"saved": "b saved"}, stop_at=60, **options)
    for index, name in enumerate("bc", 1):
        marks = ["saved", "job at 2"]
        job.start(name, job.as_peer(index, 3), marks, {"step 1": "a saved"}, **options)
    job.wait_for("a saved")
    job.wait_for("b job at 2")  # Its loss is then well below the leader's.
    (first,) = job.folder.glob("a.out/checkpoint-*")
    with job.frozen("a"):
        job.wait_for("b saved")
    results = job.finish("a", "b", "c")
    assert_one_model(results)
    assert {job.folder / each["best"][1] for each in results} == {first}


def test_a_launchers_other_rank_saves_once_the_first_has_died(job):
    """Torch's process group has both, so any collective over it would fail."""
    job.start("a", job.as_launched(0, 2), holds={"step 1": "never"}, **EVENTS)
    job.start("b", job.as_launched(1, 2), holds={"step 1": "killed"}, **EVENTS)
    job.wait_for("a step 1")
    job.wait_for("b step 1")
    job.kill("a")
    (job.folder / "killed").touch()
    assert_one_model(job.finish("b"))
    assert (job.folder / "b.out/checkpoint-24/model.safetensors").exists()
    assert (job.folder / "b.final/model.safetensors").exists()


def test_a_leading_host_of_two_processes_dies_and_rejoins(job):
    options = {"num_train_epochs": 10_000, "resume": True, "output_dir": "all.out", **EVENTS}
    for process in range(2):
        job.start(f"a{process}", job.as_host(0, process), holds={"saved": "never"}, **options)
        job.start(f"b{process}", job.as_host(1, process), ["saved"], **options)
    job.wait_for("a0 saved")
    job.kill("a0", "a1")
    job.wait_for("b0 saved")
    job.renew(2)
    job.start("again0", job.as_host(0, 0), **options)
    job.start("again1", job.as_host(0, 1), stop_at=3, **options)
    assert_one_model(job.finish("b0", "b1", "again0", "again1"))
    assert [each.parent.name for each in job.folder.glob("*.final/*.safetensors")] == ["b0.final"]


@MODES
def test_a_stream_is_shared_out(job, mode):
    options = {"stream": True, "count": 128, "max_steps": 8, "ibsync": {"mode": mode}}
    options["per_device_train_batch_size"] = 1
    for index, name in enumerate("ab"):
        job.start(name, job.as_peer(index), **options)
    results = job.finish("a", "b")
    assert_one_model(results)
    assert results[0]["output"]["global_step"] == 8
    samples = job.samples("a", "b")
    assert len({*samples}) == len(samples) >= 16
    assert mode == "async" or sorted(samples) == list(range(16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_find_batch_size": True}, "Set per_device_train_batch_size instead"),
        ({"optim": "lomo"}, "Choose another optimizer"),
        ({"env": {"ACCELERATE_USE_FSDP": "true"}}, "shard it by fully_shard"),
        ({"ibsync": {"clients": 1}}, "same peers= list"),
    ],
)
def test_what_cannot_work_is_refused(job, options, message):
    job.start("a", **options)
    assert "InputError" in (line := job.error("a"))
    assert message in line


def test_adapters_on_different_base_models_are_refused(job):
    for rank, name in enumerate("ab"):
        job.start(name, job.as_launched(rank, 2), lora=True, seed=rank)
    assert "call set_seed() before making it" in job.error("b")
    assert torch.isfinite(job.finish("a")[0]["predicted"]).all()


@pytest.mark.parametrize("flags", [[], ["--lora"], ["--ddp"]], ids=["whole", "lora", "ddp"])
def test_the_example_learns_on_two_hosts(job, flags):
    for index, name in enumerate("ab"):
        env = job.as_launched(index, 2) if "--ddp" in flags else job.as_peer(index)
        job.start(name, env, call="run_example", arguments=["--steps", "10", *flags])
    job.finish("a", "b")
    ((before, after),) = re.findall(
        r"loss: (\S+) before, (\S+) after", job.output("a") + job.output("b")
    )
    assert float(after) < float(before)
    assert len(list(job.folder.glob("finetuned/*.safetensors"))) == 1
