"""Signals, joiners and forward passes that come at awkward points of a host's loop."""

import contextlib
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from library.wrapped import Net, Processes, loss_of, start_hosts, take_step, whole, wrap
from torch.utils.data import DataLoader

from harness.processes import PATIENCE_S, wait_until
from ibsync import IBSync
from ibsync.library import termination
from ibsync.library.host.recent_samples import RecentSamples
from ibsync.library.host.sharded_state import ShardedUserState
from ibsync.library.host.wrap import find_wrap
from ibsync.sync.job.spans import Spans


class Interrupted(torch.optim.SGD):
    """Counts each parameter's updates, and gets SIGTERM in the middle of the one it is told."""

    signal_at = None

    def step(self):
        for index, each in enumerate(self.param_groups[0]["params"]):
            count = self.state[each]["count"] = self.state[each].get("count", 0) + 1
            if (count, index) == (self.signal_at, 2):
                signal.raise_signal(signal.SIGTERM)


def counts_of(optimizer):
    return {each["count"] for each in optimizer.state.values()}


def train_until_sigterm(host, mode, folder, signalled):
    """Host 0's `signalled` processes get it in their third update."""
    termination._STEP_WAIT_S = PATIENCE_S
    net = wrap(Net(0), "fsdp") if dist.get_world_size() > 1 else Net(0)
    optimizer = Interrupted(net.parameters())
    optimizer.signal_at = 3 if host == 0 and dist.get_rank() in signalled else None
    try:
        with IBSync(net, optimizer, mode=mode, checkpoint=folder / f"{host}/last.pt") as sync:
            for row in range(6):
                take_step(net, optimizer, [row])
    except SystemExit as error:
        return error.code, counts_of(optimizer), sync.steps
    return None


def resume(path):
    net = wrap(Net(1), "fsdp") if dist.get_world_size() > 1 else Net(1)
    optimizer = Interrupted(net.parameters())
    with IBSync(net, optimizer, checkpoint=path) as sync:
        return counts_of(optimizer), sync.steps


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize(("size", "signalled"), [(1, [0]), (2, [1]), (2, [0, 1])])
def test_sigterm_in_an_update_ends_all_processes_after_one_whole_step(
    mode, size, signalled, tmp_path
):
    ended, other = start_hosts([size, size], train_until_sigterm, mode, tmp_path, signalled)[1]
    (code, counts, steps), *rest = ended.results()
    assert code == 143 and rest == (size - 1) * [(code, counts, steps)]
    assert counts == {3} or (size, mode, counts) == (2, "sync", {4})  # It meets before an update.
    assert other.results() == size * [None]
    if size > 1:
        assert Processes(2, resume, tmp_path / "0/last.pt").results() == 2 * [(counts, steps)]


def idle_at_sigterm(host, folder, closes):
    termination._STEP_WAIT_S = PATIENCE_S if closes else 0.0
    net = wrap(Net(0), "fsdp")
    optimizer = Interrupted(net.parameters())
    with IBSync(net, optimizer, mode="sync", checkpoint=folder / "last.pt"):
        take_step(net, optimizer, [0])
        dist.barrier()
        signal.raise_signal(signal.SIGTERM)
        if not closes:
            threading.Event().wait()


@pytest.mark.parametrize("closes", [False, True])
def test_sigterm_ends_a_host_that_takes_no_more_steps(closes, tmp_path):
    for host in start_hosts([2, 2], idle_at_sigterm, tmp_path, closes)[1]:
        assert [each["error"] for each in host.outcomes()] == 2 * ["SystemExit: 143"]
    assert (tmp_path / "last.pt").exists() == closes
    assert Processes(2, resume, tmp_path / "last.pt").results() == 2 * [({1}, 1)]


@pytest.mark.parametrize(("step_s", "wait_s"), [(0.1, 3), (5, 10), (600, 20)])
def test_the_wait_for_a_step_grows_with_the_steps(step_s, wait_s, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=1.0)
    monkeypatch.setattr(termination, "time", clock)
    with contextlib.closing(termination.Termination(always_waits=True)) as own:
        for _ in range(2):
            own.note_step()
            clock.now += step_s
        signalled_at = clock.now
        signal.raise_signal(signal.SIGTERM)
        clock.now = signalled_at + wait_s - 0.01
        assert own.is_pending and not own._is_overdue
        with pytest.raises(SystemExit):
            clock.now += 0.02
            threading.Event().wait(PATIENCE_S)


def leave_after_a_step(path):
    net = wrap(Net(0), "fsdp")
    optimizer = Interrupted(net.parameters())
    with pytest.raises(KeyboardInterrupt), IBSync(net, optimizer, checkpoint=path):
        take_step(net, optimizer, [0])
        dist.barrier()
        raise KeyboardInterrupt


def test_the_cut_off_files_of_two_hosts_are_not_mixed(tmp_path):
    for name in "ab":
        Processes(2, leave_after_a_step, tmp_path / name / "last.pt").results()
    part = "last.shard-1.cut-off-0.pt"
    (tmp_path / "b" / part).replace(tmp_path / "a" / part)
    outcomes = Processes(2, resume, tmp_path / "a/last.pt").outcomes()
    assert [each["result"] for each in outcomes] == 2 * [(set(), 0)]
    assert "are not used, since not all processes" in outcomes[0]["log"]


def export_in_a_forward_pass():
    """As for a joiner: on another thread, and in each process at a time of its own."""
    net, average = wrap(Net(0), "fsdp"), wrap(Net(1).eval(), "fsdp")
    state = ShardedUserState(find_wrap(net), None, {"average": average})
    exports = [state.export_objects()]

    def export(*_):
        thread = threading.Thread(target=lambda: exports.append(state.export_objects()))
        thread.start()
        thread.join()

    with torch.no_grad():
        expected = loss_of(average, [1])
        if dist.get_rank() == 0:
            average.one.register_forward_hook(export)
        assert loss_of(average, [1]) == loss_of(average, [1]) == expected
    assert len(exports) == (1 if dist.get_rank() else 3)
    assert all(whole(each) == whole(exports[0]) for each in exports)
    return whole(average) == whole(Net(1))


def test_an_export_leaves_a_sharded_model_in_the_state_to_its_forward_pass():
    assert Processes(2, export_in_a_forward_pass).results() == [True, True]


def gradients_with_a_teacher(host):
    net = wrap(Net(0).eval(), "ddp")
    optimizer, found = torch.optim.SGD(net.parameters(), 0.1), []
    with IBSync(net, optimizer, mode="sync"):
        for second_pass in (torch.no_grad, net.no_sync):
            optimizer.zero_grad()
            with net.no_sync():
                loss_of(net, [host]).backward()
            own = net.module.last.weight.grad.tolist()
            loss = loss_of(net, [host])
            with second_pass():
                loss_of(net, [2])
            loss.backward()
            found.append((own, net.module.last.weight.grad.tolist()))
            optimizer.step()
    return found


def test_a_second_forward_pass_does_not_delay_ddps_mean_over_the_hosts():
    one, other = (each.results()[0] for each in start_hosts([2, 2], gradients_with_a_teacher)[1])
    for (own, mean), (others, others_mean) in zip(one, other, strict=True):
        assert own != others and mean == others_mean


def stop_on_the_leader(host, mode):
    """With `drop_last`, the epoch is short of samples."""
    net = wrap(Net(0), "ddp")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with IBSync(net, optimizer, mode=mode) as sync:
        for rows in DataLoader(range(46), 4, sampler=sync.sampler(46), drop_last=True):
            take_step(net, optimizer, rows)
        sync.barrier()
        if sync.is_leader:
            sync.stop()


def test_a_job_that_one_process_has_stopped_is_not_said_to_be_short_of_samples():
    for host in start_hosts([2, 2], stop_on_the_leader, "async")[1]:
        for each in host.outcomes():
            assert "result" in each and "samples short" not in each["log"]


def generate(host):
    """Host 0 trains the generator. Host 1 only runs it, and steps the critic."""
    models = torch.nn.ModuleList([wrap(torch.nn.Linear(6, 6), "fsdp") for _ in range(2)])
    generator, critic = models
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]
    ones = torch.ones(1, 6)

    def step_critic():
        with torch.no_grad():
            made = generator(ones)
        critic(made).sum().mul(0).backward()
        optimizers[1].step()
        return made

    with IBSync(models, optimizers, merge="sum") as sync:
        sync.barrier()
        if host == 0:
            generator(ones).sum().backward()
            optimizers[0].step()
        first = step_critic()
        if host == 1:
            generator.reshard()
            weight = next(generator.parameters())
            with torch.no_grad():
                first, before = generator(ones), weight.full_tensor()
        sync.broadcast(None)
        if host == 0:
            generator(ones).sum().backward()
            optimizers[0].step()
            step_critic()
            sync.flush()
        else:

            def has_merged():
                step_critic()
                return not torch.equal(weight.full_tensor(), before)

            wait_until(has_merged)
            assert not torch.equal(step_critic(), first)
        sync.barrier()


def test_a_forward_pass_after_a_step_has_the_merged_weights_of_a_root_without_gradients():
    for host in start_hosts([2, 2], generate)[1]:
        host.results()


def take_states_in_the_leader(host):
    """Each sample changes a row of its own. Return what each state counts, and lacks of that."""
    net = wrap(bare := torch.nn.Embedding.from_pretrained(torch.zeros(2000, 16), False), "ddp")
    optimizer, counts = torch.optim.SGD(net.parameters(), 1), []

    def count():
        done = [n for span in sync.state_dict()["samplers"][0]["done"] for n in range(*span)]
        counts.append((len(done), int((bare.weight[done] == 0).any(1).sum())))

    with IBSync(net, optimizer) as sync:
        for rows in DataLoader(range(2000), 2, sampler=sync.sampler(2000, shuffle=False)):
            optimizer.zero_grad()
            (net(rows) - 1).square().sum().backward()
            optimizer.step()
            count() if sync.is_leader else None
        sync.flush()
        sync.barrier(last=True)
        count() if sync.is_leader else None
        sync.flush()
        after_barrier = sync.state_dict()["samplers"][0]["done"]
    return counts, after_barrier


def test_a_state_that_one_process_takes_counts_no_sample_that_its_weights_lack():
    _, hosts = start_hosts([2, 2], take_states_in_the_leader)
    (counts, after_barrier), *_ = *hosts[0].results(), *hosts[1].results()
    assert counts and not any(lacking for _, lacking in counts)
    assert after_barrier == [[0, 2000]]


def test_other_hosts_samples_are_recent_until_two_later_steps_have_settled_in_turn():
    recent, done = RecentSamples([range(2)]), Spans([range(10)])
    recent.add_own([2, 3])
    seen = []
    for steps, settled_steps in ((5, 4), (6, 5), (7, 6), (8, 7), (9, 8)):
        recent.update(done, steps, settled_steps)
        seen.append(recent.spans)
    assert seen == [[range(4, 10)]] * 4 + [[]]
