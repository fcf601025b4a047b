"""The StatefulSet's and the systemd unit's commands, with the test as the one who restarts them."""

import re
import shlex
import signal
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from train.counting import more_steps, stop

from harness import Hosts, jobs

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVICE, STATEFUL_SET = yaml.safe_load_all((EXAMPLES / "kubernetes/statefulset.yaml").read_text())


def from_kubernetes():
    """Return the machines' names, the command, its variables, and its data's and own folders."""
    (container,) = STATEFUL_SET["spec"]["template"]["spec"]["containers"]
    name, service = STATEFUL_SET["metadata"]["name"], SERVICE["metadata"]["name"]
    names = [f"{name}-{n}.{service}" for n in range(STATEFUL_SET["spec"]["replicas"])]
    env = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    return names, container["command"], env, *(m["mountPath"] for m in container["volumeMounts"])


def from_systemd():
    text = (EXAMPLES / "systemd/ibsync.service").read_text().replace("\\\n", " ")
    env = dict(re.findall(r"\nEnvironment=(\w+)=(\S+)", text))
    program, *arguments = shlex.split(re.search(r"\nExecStart=(.*)", text)[1])
    own = "/var/lib/" + re.search(r"\nStateDirectory=(\S+)", text)[1]
    return env["IBSYNC_PEERS"].split(","), [Path(program).name, *arguments], env, "/srv/ibsync", own


def test_the_stateful_set_is_valid_and_its_pods_can_find_each_other():
    for resource in (SERVICE, STATEFUL_SET):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    service, spec = SERVICE["spec"], STATEFUL_SET["spec"]
    assert service["clusterIP"] == "None" and spec["serviceName"] == SERVICE["metadata"]["name"]
    assert service["selector"] == spec["template"]["metadata"]["labels"]
    assert spec["podManagementPolicy"] == "Parallel"


@pytest.mark.hosts
@pytest.mark.parametrize(
    ("example", "new_host"),
    [(from_kubernetes, 3), (from_systemd, 0)],
    ids=["Kubernetes", "systemd"],
)
def test_a_killed_rank_is_restarted_and_rejoins(tmp_path, example, new_host):
    """A pod comes back with another address, and a service on its own machine."""
    names, command, env, data, own = example()
    solver = jobs.write_job(tmp_path, paced=True)
    solver.write_text(solver.read_text().replace("max_iter: 600", "max_iter: 100000000"))
    mount = f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'

    def publish(places):
        lines = [
            f"{Hosts.address(host)} {name}\n" for host, name in zip(places, names, strict=True)
        ]
        (tmp_path / "hosts").write_text("".join(lines))

    def start(index, host):
        def here(word):
            return word.replace(own, str(tmp_path / names[index])).replace(data, str(tmp_path))

        variables = {"OMP_NUM_THREADS": 1, **{name: here(value) for name, value in env.items()}}
        return hosts.start(host, ["sh", "-c", mount, "sh", *map(here, command)], env=variables)

    with Hosts(4) as hosts:
        publish([0, 1, 2])
        job = [start(index, index) for index in range(3)]
        more_steps(*job)
        job[0].signal(signal.SIGKILL)
        job[1].wait_for("is gone")
        publish([new_host, 1, 2])
        job[0] = start(0, new_host)
        job[0].wait_for("Start training")
        assert job[0].find(r"Rank (\d+) of (\d+)") == [("3", "3")]
        more_steps(*job)
        stop(*job)
    assert list(tmp_path.glob("*/snapshots/net_iter_*.solverstate"))
