"""Stock scripts for Lightning's Trainer and Fabric, with "ibsync" as their strategy."""

import contextlib
import csv
import itertools
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

from harness.processes import free_port, wait_until

SCRIPT = Path(__file__).with_name("lightning_ranks.py")
SAMPLES, BATCH = 120, 4
WHOLE_VALIDATION = [276, 11.5, 23, list(range(24))]
MODES = pytest.mark.parametrize("mode", ["async", "sync"])


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SCRIPT], **pipes) as process:
        yield process


class Ranks:
    """Starts the ranks of one test, which share a folder."""

    def __init__(self, server, folder):
        self.server, self.folder, self.pids = server, folder, {}

    def start(self, name, env=(), **rank):
        env = {"IBSYNC_PEER_TIMEOUT": 60, "XDG_STATE_HOME": self.folder / "state", **dict(env)}
        rank |= {"name": name, "folder": str(self.folder), "env": {k: str(env[k]) for k in env}}
        print(json.dumps(rank), file=self.server.stdin, flush=True)
        self.pids[name] = int(self.server.stdout.readline())
        return name

    def start_peers(self, *ranks, mode="async", **common):
        """The ranks are named a, b and so on."""
        ports = [free_port() for _ in ranks]
        env = {"IBSYNC_PEERS": ",".join(f"127.0.0.1:{p}" for p in ports), "IBSYNC_MODE": mode}
        self.envs = [env | {"IBSYNC_PORT": port} for port in ports]
        return [self.start("abc"[n], self.envs[n], **common | own) for n, own in enumerate(ranks)]

    def output(self, name):
        wait_until(lambda: not psutil.pid_exists(self.pids[name]), lambda: f"{name} still runs.")
        return (self.folder / f"{name}.log").read_text()

    def result(self, name):
        output = self.output(name)
        assert "Traceback" not in output, output
        return json.loads((self.folder / f"{name}.json").read_text())

    def run_peers(self, *ranks, **common):
        return [self.result(each) for each in self.start_peers(*ranks, **common)]


@pytest.fixture
def ranks(server, tmp_path):
    yield (ranks := Ranks(server, tmp_path))
    for process in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for name in ranks.pids:
        print(f"--- {name}\n{ranks.output(name)}")


def count_samples(results):
    batches = (batch for each in results for epoch in each["epochs"].values() for batch in epoch)
    return Counter(itertools.chain.from_iterable(batches))


def assert_one_job(results, epochs):
    assert count_samples(results) == dict.fromkeys(range(SAMPLES), epochs)
    assert all(each["weights"] == results[0]["weights"] for each in results)
    assert sum(each["leads"] for each in results) == 1


def logged_steps(folder, column):
    (path,) = folder.glob("**/metrics.csv")
    return [int(row["step"]) for row in csv.DictReader(path.open()) if row[column]]


@pytest.mark.parametrize(
    "rank",
    [
        {"trainer": {"accumulate_grad_batches": 4, "val_check_interval": 7}},
        {"trainer": {"max_steps": 41}, "schedule": "epoch"},
        {"trainer": {"limit_train_batches": 7, "max_epochs": 9}, "schedule": "plateau"}
        | {"patience": 2},
        {"manual": True},
        {"schedule": "continued"},
        {"schedule": "epoch", "swa": True, "trainer": {"max_epochs": 4}},
        {"streams": True, "schedule": "epoch"},
    ],
)
def test_alone_it_does_what_lightning_does(ranks, tmp_path, rank):
    rank = rank | {"loader": {}, "saver": {"every_n_train_steps": 6, "save_top_k": -1}}
    ranks.start("ours", disk="ours", **rank)
    ranks.start("theirs", strategy="auto", disk="theirs", **rank)
    ours, theirs = ranks.result("ours"), ranks.result("theirs")
    for key in ("step", "ends", "rate", "validations"):
        assert ours[key] == theirs[key], key
    files = [sorted(f.name for f in tmp_path.glob(f"{d}/**/*.ckpt")) for d in ("ours", "theirs")]
    assert files[0] == files[1] != []
    for column in ("loss_step", "loss_epoch", "score"):
        assert logged_steps(tmp_path / "ours", column) == logged_steps(tmp_path / "theirs", column)


def test_a_fast_rank_takes_more_and_all_else_is_as_with_ddp(ranks, tmp_path):
    # Only a rank's first leases are sure to be small. Later it may hold half an epoch as it waits.
    slow = {"waits": {"0.0": "a@0.20"}, "disk": "other"}
    fast = {"waits": {f"{epoch}.0": f"b@{epoch}.0" for epoch in range(3)}}
    trainer = {"accumulate_grad_batches": 2}
    results = ranks.run_peers(fast, slow, trainer=trainer, tests=True)
    assert_one_job(results, 3)
    assert len(results[0]["epochs"]["0"]) > 20
    for each in results:
        assert [end[:2] for end in each["ends"]] == [[0, 8], [1, 16], [2, 24]]
        assert each["ends"] == results[0]["ends"]
        assert each["rate"] < 1e-3
        assert each["validations"] == [WHOLE_VALIDATION] * 3
        assert each["best"].endswith("epoch=1-step=16.ckpt")
        assert each["best_weights"] == results[0]["best_weights"] != each["weights"]
        assert each["test"] == {"total": 276}
    assert logged_steps(tmp_path, "score") == [7, 15, 23]


@pytest.mark.parametrize("has_old_files", [False, True])
def test_the_best_model_reaches_a_host_that_cannot_see_its_file(ranks, tmp_path, has_old_files):
    for disk in "ab" if has_old_files else "":
        (tmp_path / disk / "saved").mkdir(parents=True)
        (tmp_path / disk / "saved/epoch=1-step=4.ckpt").write_text("Of an earlier job.")
    saver = {"monitor": "score", "enable_version_counter": False}
    trainer = {"limit_train_batches": 2}  # So few that a rank may get none.
    results = ranks.run_peers({"cwd": "a"}, {"cwd": "b"}, tests=True, trainer=trainer, saver=saver)
    assert results[0]["best_weights"] == results[1]["best_weights"] != results[1]["weights"]
    assert len([*tmp_path.glob("?/**/epoch=1-step=4.ckpt")]) == 2


def test_peers_know_their_places_before_the_job_starts(ranks):
    results = ranks.run_peers({}, {}, reads_place=True, trainer={"max_epochs": 1})
    assert [each["places"] for each in results] == [[[0, 2]] * 2, [[1, 2]] * 2]


def test_a_place_that_cannot_be_told_is_refused_only_before_the_job_starts(ranks):
    env = {"IBSYNC_PEERS": f"127.0.0.1:{free_port()},127.0.0.1:{free_port()}"}
    assert "global_rank is not known" in ranks.output(ranks.start("early", env, reads_place=True))
    names = [ranks.start(name, env, trainer={"max_epochs": 1}) for name in "ab"]
    assert sorted(ranks.result(each)["places"] for each in names) == [[[0, 2]], [[1, 2]]]


@pytest.mark.parametrize("fabric", [False, True])
def test_ranks_whose_generators_differ_share_a_random_sampler(ranks, fabric):
    common = {"loader": {"own_sampler": True}, "trainer": {"devices": 1}, "fabric": fabric}
    results = ranks.run_peers({"own_seed": 1}, {"own_seed": 2}, epochs=3, **common)
    assert_one_job(results, 3)
    assert results[0]["validations"] == [276 if fabric else WHOLE_VALIDATION] * 3


@MODES
def test_validations_early_stopping_and_plateaus_are_decided_once(ranks, mode):
    trainer = {"max_epochs": 9, "val_check_interval": 5}
    results = ranks.run_peers({}, {}, mode=mode, trainer=trainer, schedule="plateau", patience=7)
    assert results[0]["weights"] == results[1]["weights"]
    for each in results:
        assert each["validations"] == [WHOLE_VALIDATION] * 11
        assert each["ends"][-1][0] == 3
        assert each["rate"] == 0.01


@pytest.mark.parametrize(
    ("schedule", "trainer", "stops"),
    [
        ("plateau", {"max_steps": 13}, None),
        ("epoch", {"max_steps": 13}, None),
        ("plateau", {"val_check_interval": 13}, "validation"),
        ("epoch", {"val_check_interval": 13}, "validation"),
        ("plateau", {}, [0, 0]),
    ],
)
def test_an_epoch_that_is_cut_short_is_over_on_no_rank(ranks, schedule, trainer, stops):
    # The slow rank's loader holds a third of the 30 batches while the fast one ends its pass.
    loader = {"num_workers": 1, "prefetch_factor": 9}
    fast = {"waits": {"0.0": "b@0.0"}}
    slow = {"waits": {"0.0": "a@last"}, "stops": stops}
    results = ranks.run_peers(fast, slow, loader=loader, trainer=trainer, schedule=schedule)
    assert results[0]["weights"] == results[1]["weights"]
    for each in results:
        assert [end[0] for end in each["ends"]] == [0]
        assert each["scheduler_steps"] == [0]


@MODES
def test_manual_optimization_with_two_optimizers_ends_at_max_steps(ranks, mode):
    trainer = {"max_steps": 70, "max_epochs": -1}
    first = [{"waits": {f"{e}.0": f"{other}@{e}.0" for e in range(2)}} for other in "ba"]
    results = ranks.run_peers(*first, mode=mode, manual=True, trainer=trainer)
    assert results[0]["weights"] == results[1]["weights"]
    for each in results:
        assert each["ends"][:2] == [[0, 30, 0.01, 0.02], [1, 60, 0.005, 0.02]]
        assert each["step"] >= 70


@MODES
def test_one_rank_stops_all(ranks, mode):
    other = {"waits": {"1.0": "b@1.0"}}
    results = ranks.run_peers(
        other, {"stops": [1, 0]}, mode=mode, trainer={"max_epochs": -1}, schedule="epoch"
    )
    assert results[0]["weights"] == results[1]["weights"]


@MODES
def test_a_job_resumes_in_the_middle_of_an_epoch(ranks, tmp_path, mode):
    saver = {"every_n_train_steps": 20, "save_top_k": -1, "filename": "{step}", "dirpath": "saved"}
    loader = {"shuffle": True} | ({"num_workers": 1} if mode == "async" else {})
    whole = ranks.run_peers({}, {}, mode=mode, saver=saver, loader=loader)
    assert_one_job(whole, 3)
    assert {each.name for each in tmp_path.glob("saved/*")} == {"step=20.ckpt", "step=40.ckpt"}
    # Only one rank has the file.
    rest = ranks.run_peers({}, {"resumes": "saved/step=20.ckpt"}, mode=mode, saver=saver)
    counts = count_samples(rest)
    assert len(counts) == SAMPLES
    assert set(counts.values()) <= {1, 2}
    assert all(each["ends"][-1] == whole[0]["ends"][-1] for each in rest)
    if mode == "sync":
        assert counts.total() == (45 - 20) * 2 * BATCH
        assert rest[0]["weights"] == pytest.approx(whole[0]["weights"], abs=1e-5)


@MODES
def test_the_leader_dies_and_rejoins_from_an_old_checkpoint(ranks, tmp_path, mode):
    common = {"trainer": {"max_epochs": 6}, "saver": {"save_last": True, "monitor": "score"}}
    common["schedule"] = "step" if mode == "async" else "continued"
    waits = {"1.0": "a@1.0"}
    others = [{"dawdles": "again@*", "waits": waits}] * 2
    names = ranks.start_peers({"dies": "1.0"}, *others, mode=mode, **common)
    ranks.output("a")
    (last,) = tmp_path.glob("**/last.ckpt")
    names.append(ranks.start("again", ranks.envs[0], resumes=str(last), **common))
    results = {name: ranks.result(name) for name in names}
    counts = count_samples(results.values())
    assert len(counts) == SAMPLES
    assert min(counts.values()) >= 6
    del results["a"]
    for each in results.values():
        assert each["weights"] == results["again"]["weights"]
        assert each["ends"][-1] == results["again"]["ends"][-1]
        assert each["step"] == 60
        assert Path(each["best"]).name == "epoch=1-step=20.ckpt"
    for place, name in enumerate(["again", "b", "c"]):
        assert {*map(tuple, results[name]["places"])} == {(place, 3)}
    assert "0" not in results["again"]["epochs"]
    assert logged_steps(tmp_path, "score") == [9, 19, 29, 39, 49, 59]


def launcher_env(kind, rank, size, port):
    if kind == "torchrun":
        own = {"RANK": rank, "LOCAL_RANK": rank % 2, "GROUP_RANK": rank // 2}
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
    else:
        own = {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": 0}
        shared = {"SLURM_NTASKS": size, "SLURM_JOB_ID": 1, "SLURM_JOB_NAME": "job"}
        shared["SLURM_NTASKS_PER_NODE"] = 1
    return own | shared | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


@pytest.mark.parametrize("fabric", [False, True])
@pytest.mark.parametrize(
    ("kind", "devices", "mode"),
    [("srun", 1, "async"), ("torchrun", 2, "async"), ("torchrun", 2, "sync")],
)
def test_two_hosts_under_a_launcher(ranks, kind, devices, mode, fabric):
    port, server = free_port(), {"IBSYNC_SERVER": f"127.0.0.1:{free_port()}", "IBSYNC_MODE": mode}
    options = {"trainer": {"devices": devices, "num_nodes": 2}, "fabric": fabric, "epochs": 3}
    names = [
        ranks.start(f"r{rank}", launcher_env(kind, rank, 2 * devices, port) | server, **options)
        for rank in range(2 * devices)
    ]
    results = [ranks.result(each) for each in names]
    assert_one_job(results, 3)
    assert all(each["validations"] == [276 if fabric else WHOLE_VALIDATION] * 3 for each in results)


def test_a_host_of_two_processes_outlives_another_and_stops_as_one(ranks):
    ports, options = [free_port(), free_port()], {"trainer": {"devices": 2, "max_epochs": -1}}
    for name, port in zip("ab", ports, strict=True):
        env = {"IBSYNC_PEERS": ",".join(f"127.0.0.1:{each}" for each in ports), "IBSYNC_PORT": port}
        store = free_port()
        for rank in (0, 1):
            own = {"waits": {"1.0": "b?@1.0"}, "stops": [2, 1] if rank else None}
            own = own if name == "a" else {"dies": "1.0"}
            launch = env | launcher_env("torchrun", rank, 2, store)
            ranks.start(f"{name}{rank}", launch, schedule="epoch", **options, **own)
    first, second = ranks.result("a0"), ranks.result("a1")
    assert first["weights"] == second["weights"]
    assert first["ends"] == second["ends"]
    assert first["ends"][-1][0] == 2
    assert first["validations"] == [WHOLE_VALIDATION] * 3


def test_lightning_starts_the_processes_of_devices(ranks, tmp_path):
    env = {"IBSYNC_HOST_SIZE": 1, "IBSYNC_SERVER": f"127.0.0.1:{free_port()}"}
    first = ranks.result(ranks.start("a", env, trainer={"devices": 2, "max_epochs": 1}))
    wait_until((second := tmp_path / "a1.json").exists)
    assert_one_job([first, json.loads(second.read_text())], 1)


@MODES
def test_fabric_shares_the_data_and_resumes(ranks, mode):
    slow = {"waits": {"0.0": "a@0.20"}} if mode == "async" else {}
    first = ranks.run_peers({}, slow, mode=mode, fabric=True, options={})
    assert_one_job(first, 2)
    place = torch.load(ranks.folder / "last.ckpt")["ibsync"]["samplers"][0]
    assert place["done"] == [[0, 2 * SAMPLES]]
    rest = ranks.run_peers({}, {}, mode=mode, fabric=True, epochs=3)
    assert_one_job(rest, 1)
    assert [each["validations"] for each in first + rest] == [[276] * 2] * 2 + [[276]] * 2
    assert rest[0]["weights"] == pytest.approx([1, -2, 3, 0], abs=0.5)


@MODES
def test_fabric_pads_the_shares_of_a_validation(ranks, mode):
    for place, each in enumerate(ranks.run_peers({}, {}, mode=mode, fabric=True, gathers=True)):
        assert each["places"] == [[place, 2]]
        assert each["gathered"] == [[0, *range(17)], [0, *range(23)]] * 2


@pytest.mark.parametrize(
    ("mode", "loader"),
    [("async", {"shuffle": True}), ("sync", {"shuffle": True}), ("async", {"stream": "plain"})],
)
def test_under_fabric_the_leader_dies_and_rejoins(ranks, mode, loader):
    common = {"fabric": True, "epochs": 6, "loader": loader}
    other = {"dawdles": "again@*", "waits": {"1.0": "a@1.0"}}
    names = ranks.start_peers({"dies": "1.0"}, other, mode=mode, **common)
    ranks.output("a")
    names.append(ranks.start("again", ranks.envs[0], **common))
    _, survivor, again = results = [ranks.result(name) for name in names]
    counts = count_samples(results)
    assert len(counts) == SAMPLES and min(counts.values()) >= 6 - ("stream" in loader)
    assert counts.total() < 7 * SAMPLES
    assert survivor["weights"] == again["weights"] == pytest.approx([1, -2, 3, 0], abs=0.5)
    assert survivor["validations"][-1] == again["validations"][-1] == 276
    assert again["epochs"] and "0" not in again["epochs"]


@pytest.mark.parametrize(
    ("kind", "mode", "fabric"),
    [
        ("plain", "async", False),
        ("sized", "async", False),
        ("sized", "sync", False),
        ("plain", "async", True),
    ],
)
def test_a_stream_that_all_ranks_have_is_shared_out(ranks, kind, mode, fabric):
    slow = {"waits": {"0.0": "a@0.20"}} if mode == "async" else {}
    common = {"loader": {"stream": kind}, "fabric": fabric, "epochs": 3}
    schedule = "step" if kind == "sized" else "epoch"
    results = ranks.run_peers({}, slow, mode=mode, schedule=schedule, **common)
    assert_one_job(results, 3)
    for each in [] if fabric else results:
        assert each["validations"] == [WHOLE_VALIDATION] * 3
        assert each["rate"] < 1e-3 if kind == "sized" else each["rate"] == 0.02 / 8


@pytest.mark.parametrize(
    ("loader", "beside"),
    [
        ({"stream": "plain"}, {"samples": 40, "shuffle": True}),
        ({"own_sampler": True}, {"samples": 80, "stream": "sized"}),
    ],
    ids=["the longer", "the shorter"],
)
def test_a_stream_among_several_loaders_is_shared_out(ranks, loader, beside):
    results = ranks.run_peers(
        {"own_seed": 1}, {"own_seed": 2}, loader=loader, beside=beside, schedule="epoch"
    )
    assert_one_job(results, 3)
    others = Counter(itertools.chain.from_iterable(each.get("beside", ()) for each in results))
    assert others == Counter([each % beside["samples"] for each in range(SAMPLES)] * 3)


@pytest.mark.parametrize("fabric", [False, True])
def test_a_stream_that_shuffles_by_a_global_generator_has_each_sample_once(ranks, fabric):
    common = {"loader": {"stream": "shuffled"}, "schedule": "epoch", "own_seed": 0}
    common |= {"fabric": fabric, "epochs": 3, "validation": "shuffled"}
    results = ranks.run_peers({"draws": 1}, {"draws": 700}, mode="sync", **common)
    assert_one_job(results, 3)
    for each in results if fabric else []:
        assert each["validations"] == 3 * [2 * WHOLE_VALIDATION[0]]


def test_streams_that_are_seeded_by_the_rank_are_left_whole(ranks):
    common = {"loader": {"stream": "shuffled"}, "schedule": "epoch"}
    assert_one_job(ranks.run_peers({"own_seed": 1}, {"own_seed": 2}, **common), 2 * 3)


def test_a_rank_with_no_lease_takes_no_batch_of_several_loaders(ranks):
    common = {"beside": {"samples": 8}, "trainer": {"max_epochs": 1}}
    results = ranks.run_peers({}, {"starts_after": "a@0.29"}, **common)
    assert_one_job(results, 1)


def test_a_rank_dies_in_a_stream_and_rejoins(ranks):
    common = {"loader": {"stream": "plain"}, "trainer": {"max_epochs": 6}, "schedule": "epoch"}
    other = {"dawdles": "again@*", "waits": {"1.0": "a@1.0"}}
    names = ranks.start_peers({"dies": "1.0"}, other, **common)
    ranks.output("a")
    names.append(ranks.start("again", ranks.envs[0], **common))
    _, survivor, again = results = [ranks.result(name) for name in names]
    assert 5.5 * SAMPLES < count_samples(results).total() < 7 * SAMPLES
    assert survivor["weights"] == again["weights"] and survivor["rate"] == again["rate"]
    assert again["epochs"] and "0" not in again["epochs"]


@pytest.mark.parametrize(("mode", "late"), [("async", False), ("async", True), ("sync", False)])
def test_under_fabric_a_validation_over_a_stream_is_whole_in_training_mode(ranks, mode, late):
    common = {"fabric": True, "loader": {"stream": "plain"}, "validation": "plain"}
    results = ranks.run_peers({}, {"is_late": late}, mode=mode, **common)
    assert_one_job(results, 2)
    for each in results:
        assert each["tests"] == 2 * [WHOLE_VALIDATION[-1]]
        assert each["validations"] == 2 * [2 * WHOLE_VALIDATION[0]]


def test_batches_that_die_with_a_rank_at_a_streams_end_are_logged(ranks):
    common = {"loader": {"stream": "plain"}, "trainer": {"max_epochs": 1}, "schedule": "epoch"}
    dying = {"waits": {"0.0": "a@end"}, "dies": "0.0"}
    ranks.start_peers({"waits": {"0.0": "b@0.0"}}, dying, **common)
    missing = (SAMPLES - count_samples([ranks.result("a")]).total()) // BATCH
    assert f"ended {missing} batches short" in ranks.output("a")


def test_a_stream_that_splits_itself_by_the_rank_is_left_whole(ranks):
    parts = [{"loader": {"stream": "plain", "part": [rank, None, 2]}} for rank in (0, 1)]
    assert_one_job(ranks.run_peers(*parts, schedule="epoch"), 3)


@pytest.mark.parametrize("saver", [{"every_n_train_steps": 20}, {"every_n_epochs": 1}])
def test_a_job_resumes_in_a_stream(ranks, tmp_path, saver):
    saver = saver | {"save_top_k": -1, "filename": "{step}", "dirpath": "saved"}
    common = {"mode": "sync", "saver": saver, "loader": {"stream": "plain"}, "schedule": "epoch"}
    whole = ranks.run_peers({}, {}, **common)
    step = saver.get("every_n_train_steps", 15)
    rest = ranks.run_peers({}, {"resumes": f"saved/step={step}.ckpt"}, **common)
    assert count_samples(rest).total() == (45 - step) * 2 * BATCH
    assert rest[0]["weights"] == pytest.approx(whole[0]["weights"], abs=1e-5)


FINETUNED = {"finetunes": True, "schedule": "epoch"}


@MODES
def test_a_job_resumes_after_a_callback_has_unfrozen_weights(ranks, mode):
    saver = {"save_top_k": -1, "filename": "{epoch}", "dirpath": "saved"}
    whole = ranks.run_peers({}, {}, mode=mode, saver=saver, **FINETUNED)
    resumed = {"resumes": "saved/epoch=1.ckpt"}
    rest = ranks.run_peers({}, resumed, mode=mode, **FINETUNED)
    assert_one_job(rest, 1)
    assert len(whole[0]["trained"]) == 2
    assert [each["trained"] for each in rest] == 2 * [whole[0]["trained"]]
    assert [each["tracks"] for each in rest] == 2 * [[True, True]]


def test_a_rank_rejoins_after_a_callback_has_unfrozen_weights(ranks):
    common = {"trainer": {"max_epochs": 6}, **FINETUNED}
    other = {"dawdles": "again@*", "waits": {"2.0": "a@2.0"}}
    ranks.start_peers({"dies": "2.0", "waits": {"2.0": "b@2.0"}}, other, **common)
    ranks.output("a")
    ranks.start("again", ranks.envs[0], **common)
    survivor, again = ranks.result("b"), ranks.result("again")
    assert again["epochs"] and survivor["weights"] == again["weights"]
    assert len(again["trained"]) == 2 and survivor["trained"] == again["trained"]
    assert again["tracks"] == [True, True]


def test_a_terminated_rank_leaves_and_the_other_finishes(ranks):
    leaving = {"dies": "1.0", "signal": signal.SIGTERM}
    ranks.start_peers({"waits": {"1.0": "b@1.0"}}, leaving)
    assert ranks.result("a")["step"] == 45
    assert "SystemExit" in ranks.output("b")


def test_an_unknown_option_is_named(ranks):
    assert "has no option peer." in ranks.output(ranks.start("a", options={"peer": "node0"}))


def test_a_missing_lightning_is_named_with_its_install_command():
    script = "import sys; sys.modules['lightning'] = None; import ibsync.integrations.lightning"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "ibsync[lightning]"' in done.stderr
