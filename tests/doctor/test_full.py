"""`ibsync doctor --full`: its trials, its verdicts and its file. tests/verbs runs it on verbs."""

import base64
import json
import re
import signal

import pytest

from harness import Hosts, Process, free_port
from ibsync.config.settings import Settings
from ibsync.doctor.findings import LinkResult, Report
from ibsync.trials.process import Outcome
from ibsync.trials.series import choose_trials
from ibsync.trials.verdicts import judge
from ibsync.trials.work import Trial

KEY = "not-for-a-report"


def start(hosts, folder, *options, envs=None):
    firsts = [hosts.count - 1] + [hosts.address(0)] * (hosts.count - 1)
    envs = envs or [None] * hosts.count
    return [
        hosts.start(n, ["ibsync", "doctor", "--full", first, 7000, *options], env, cwd=folder)
        for n, (first, env) in enumerate(zip(firsts, envs, strict=True))
    ]


def levels(record):
    return [(each["level"], each["check"]) for each in record["doctor"]["findings"]]


@pytest.mark.hosts
def test_three_machines_pass_and_the_one_file_holds_no_key(tmp_path):
    (work := tmp_path / "work").mkdir()
    env = {"IBSYNC_KEY": KEY, "XDG_STATE_HOME": tmp_path / "state", "NCCL_IB_TOKEN": KEY}
    with Hosts(3, rate="100mbit") as hosts:
        runs = start(hosts, work, envs=[env] * 2 + [env | {"NCCL_IB_SL": 3}])
        outputs = [run.finish() for run in runs]
    (path,) = work.iterdir()
    assert f"The report is in {path.name}." in outputs[0]
    for output in outputs:
        assert re.search(r"ok +sums +Sums over UDP are exact.* [\d.]+ Gbit/s", output)
        assert re.search(r"ok +sums +Sums over UDP by unicast are exact", output)
        assert "a job's multicasts reached 3 of 3 ranks" in output
        assert re.search(r"ok +kill +Over UDP, rank 2 was killed", output)
        assert re.search(r"ok +collectives +Collectives by TCP are exact", output)
    text = path.read_text()
    record = json.loads(text)
    assert record["version"] == 1 and record["doctor"]["ok"] and len(record["doctor"]["links"]) == 6
    assert {"NCCL_IB_SL": "3"} in [machine["variables"] for machine in record["machines"]]
    (kill,) = (trial["ranks"] for trial in record["trials"] if trial["kind"] == "kill")
    assert kill[2]["signal"] == signal.SIGKILL and "is gone" in "".join(kill[0]["log"])
    for form in (KEY, KEY.encode().hex(), base64.b64encode(KEY.encode())[:20].decode()):
        assert form not in text + "".join(outputs)
    assert not re.search(r"[0-9a-f]{32}|\\\\x", text)  # As a channel's keys would look.
    assert not (tmp_path / "state").exists()


@pytest.mark.hosts
def test_the_trials_need_only_the_jobs_port_and_a_failure_is_in_the_file(tmp_path):
    with Hosts(2, rate="100mbit") as hosts:
        for host in range(2):
            rule = "iifname eth0 tcp flags == syn tcp dport != 7000 reject with tcp reset"
            chain = f"chain arrival {{ type filter hook input priority 0; {rule}; }}; "
            hosts.run(host, "nft", "-f", "-", stdin=f"table inet cut {{ {chain}}}\n")
        runs = start(hosts, tmp_path, "--json", "--output=found.json", "--multicast=off")
        printed = [json.loads(re.search('{"version.*', run.finish(1))[0]) for run in runs]
    record = json.loads((tmp_path / "found.json").read_text())
    assert record["doctor"] == printed[0] and printed[1]["findings"] == printed[0]["findings"]
    assert levels(record)[-3:] == [("ok", "sums"), ("ok", "kill"), ("problem", "collectives")]
    assert "a firewall is in the way" in printed[0]["findings"][-1]["text"]


@pytest.mark.hosts
def test_a_machine_that_dies_meanwhile_is_in_the_file(tmp_path):
    with Hosts(2, rate="100mbit") as hosts:
        server, client = start(hosts, tmp_path, "--output=found.json", "--peer-timeout=1")
        client.wait_for("Trial 2 of")
        client.signal(signal.SIGKILL)  # Its trial's process goes on to that trial's end.
        assert "The checks broke off. The rank on 10.78.0.2 left" in server.finish(1)
    record = json.loads((tmp_path / "found.json").read_text())
    assert ("ok", "sums") in levels(record) and len(record["machines"]) == 2


def test_a_rank_that_never_comes_is_in_the_file(tmp_path):
    command = ["ibsync", "doctor", "--full", 1, free_port(), "--join-timeout=0.2", "--output=a"]
    assert "The report is in a." in Process(command, cwd=tmp_path).finish(1)
    record = json.loads((tmp_path / "a").read_text())
    assert "Only 0 of 1 clients" in record["doctor"]["findings"][-1]["text"]
    assert record["machines"][0]["versions"]["ibsync"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--full"], "--full needs two or more ranks"),
        (["--output=a.json"], "Give --full too"),
        (["--full", 1, 7000, "--output=missing/a.json"], "missing/a.json cannot be written"),
    ],
)
def test_bad_arguments(tmp_path, options, words):
    assert words in Process(["ibsync", "doctor", *options], cwd=tmp_path).finish(2)
    assert not list(tmp_path.iterdir())


def test_the_transports_that_all_ranks_have_are_tried_at_sizes_that_suit_the_link():
    usable = [["verbs", "pyverbs", "udp"], ["verbs", "udp"]]

    def choose(gbit_per_s):
        link = LinkResult(0, 0, 1, 4096, True, 5.0, gbit_per_s)
        return choose_trials(usable, Settings(), Report([], links=[link]))

    assert [(each.kind, each.transport, each.is_needed) for each in choose(400)] == [
        *(("sums", "verbs", True), ("sums", "udp", False), ("sums", "verbs", True)),
        *(("kill", "verbs", True), ("collectives", "verbs", True), ("collectives", "tcp", False)),
    ]
    assert [choose(rate)[0].floats for rate in (400, 1, 0.001)] == [1 << 24, 1 << 21, 1 << 16]


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("sums", {"digest": "other"}, "different weights"),
        ("sums", {"own_lane": [7, 8]}, "rank 0 added 8, and the weights have 7 to 8"),
        ("sums", {"shared_lane": [16, 17]}, "added 16 together, and the weights have 16 to 17"),
        ("kill", {"shared_lane": [15, 19], "dead_steps": 3}, "have 15 to 19"),
        ("kill", {"shared_lane": [16, 20], "dead_steps": 3}, "have 16 to 20"),
        ("collectives", {"wrong": ["broadcast"]}, "wrong results: broadcast"),
    ],
)
def test_a_wrong_result_is_a_problem_on_any_transport(kind, change, words):
    good = {"steps": 8, "own_lane": [8, 8], "shared_lane": [16, 16], "digest": "same"}
    good |= {"transport": "TCP", "wrong": []}
    outcomes = [Outcome(good | change), Outcome(good)]
    outcomes += [Outcome(error="Killed.", signal=signal.SIGKILL)] * (kind == "kill")
    (found,) = judge(Trial(kind, "udp", 1, is_needed=False), outcomes, "abc")
    assert found.level == "problem" and words in found.text


def test_a_crash_is_named_before_the_errors_that_it_caused():
    outcomes = [Outcome(error="Rank 1 left."), Outcome(error="Crashed.", signal=signal.SIGSEGV)]
    (found,) = judge(Trial("sums", "verbs", 1, "auto"), outcomes, "ab")
    assert found.text == "Sums over verbs failed on rank 1 (b) and 1 more: Crashed."


@pytest.mark.hosts
def test_sums_that_fell_back_to_tcp_say_so(tmp_path):
    with Hosts(2) as hosts:
        hosts.drop(1, "meta l4proto udp")
        server, _ = start(hosts, tmp_path, "--multicast=off", "--peer-timeout=2")
        assert re.search(r"note +sums +Sums over UDP.* warned: .* go by TCP", server.finish())
