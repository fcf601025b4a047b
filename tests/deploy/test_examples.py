"""The Kubernetes manifests and the Dockerfile, as far as they can be tried without containers."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness import Hosts, jobs

ROOT = Path(__file__).parents[2]
MANIFESTS = [
    path
    for path in sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
    if path.stem.startswith(("train", "allreduce"))
]
KUBERNETES = "1.33"

# Stands in for ssh. It drops the options, enters the worker's test host, and gives it the names.
# Open MPI's daemons would race to make the same folder in a shared /tmp.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=${{1#*-worker-}}; shift
export TMPDIR=$(mktemp -d -p {folder})
exec {enter}${{host%%.*}} sh -c "mount --bind {folder}/hosts /etc/hosts; $*"
"""


def pod(manifest, role):
    return manifest["spec"]["mpiReplicaSpecs"][role]["template"]


def command_of(manifest):
    return pod(manifest, "Launcher")["spec"]["containers"][0]["command"]


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)
def test_the_pods_are_valid_and_have_what_rdma_needs(path):
    manifest = yaml.safe_load(path.read_text())
    assert (manifest["apiVersion"], manifest["kind"]) == ("kubeflow.org/v2beta1", "MPIJob")
    for role in ("Launcher", "Worker"):
        resource = {"apiVersion": "v1", "kind": "Pod", **pod(manifest, role)}
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)
    spec = pod(manifest, "Worker")["spec"]
    (worker,) = spec["containers"]
    assert "IPC_LOCK" in worker["securityContext"]["capabilities"]["add"]
    assert [m["name"] for m in worker["volumeMounts"]] == [v["name"] for v in spec["volumes"]]
    on_efa = {"vpc.amazonaws.com/efa", "hugepages-2Mi"} <= worker["resources"]["limits"].keys()
    assert on_efa == path.stem.endswith("efa")


@pytest.mark.hosts
@pytest.mark.launchers
@pytest.mark.parametrize("job", ["train", "allreduce"])
def test_the_launchers_command_runs_across_two_machines(tmp_path, job):
    manifest, other = (
        yaml.safe_load(path.read_text()) for path in MANIFESTS if path.stem.startswith(job)
    )
    assert command_of(manifest) == command_of(other)
    name = manifest["metadata"]["name"]
    workers = [f"{name}-worker-{n}.{name}" for n in range(2)]
    jobs.write_job(tmp_path)
    command = [word.replace("/shared", str(tmp_path)) for word in command_of(manifest)]
    # Test hosts have no RDMA, and less room.
    command += {"train": ["--transport=udp"], "allreduce": ["--transport=tcp", "-e1K", "-g1"]}[job]
    with Hosts(3) as hosts:
        (tmp_path / "hostfile").write_text("".join(f"{each} slots=1\n" for each in workers))
        names = [f"{hosts.address(n)} {each}\n" for n, each in enumerate(workers)]
        (tmp_path / "hosts").write_text("".join(names))
        shell = tmp_path / "remote"
        enter = " ".join(hosts.enter(0)).removesuffix("0")
        shell.write_text(REMOTE_SHELL.format(enter=enter, folder=tmp_path))
        shell.chmod(0o755)
        settings = {  # The first two are the MPI Operator's.
            "orte_default_hostfile": tmp_path / "hostfile",
            "orte_keep_fqdn_hostnames": "true",
            "plm_rsh_agent": shell,
            "plm_rsh_no_tree_spawn": 1,
            "rtc": "^hwloc",  # Its shared memory clashes between hosts that share /tmp.
        }
        env = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        env["OMP_NUM_THREADS"] = 1
        output = hosts.start(2, command, env=env).finish()
    if job == "train":
        digests = jobs.digests(output)
        assert len(digests) == 2 and len(set(digests)) == 1 and "UDP on eth0" in output
    else:
        assert re.search(r"\n +1024 +256 +float +sum", output), output


def test_the_image_pins_what_it_installs_and_copies_what_exists():
    text = (ROOT / "examples/docker/Dockerfile").read_text().replace("\\\n", " ")
    assert all(re.search(r":\d+\.\d+", image) for image in re.findall(r"\nFROM (\S+)", text))
    for packages in re.findall(r"--no-install-recommends (.*?)&&", text):
        assert all("=" in package for package in packages.split())
    assert re.search(r"torch==\S+", text)[0] in (ROOT / "requirements-dev.txt").read_text().split()
    allowed = (ROOT / "examples/docker/Dockerfile.dockerignore").read_text().split()
    for sources in re.findall(r"\nCOPY ([^-].*) \S+", text):
        assert all((ROOT / name).exists() and f"!{name}" in allowed for name in sources.split())


def test_the_image_gets_what_the_packages_links_lead_to():
    text = (ROOT / "examples/docker/Dockerfile").read_text()
    links = [path for path in (ROOT / "ibsync").rglob("*") if path.is_symlink()]
    targets = {str(link.resolve().relative_to(ROOT.resolve())) for link in links}
    assert targets and all(f"\nCOPY {name} /src/{name}\n" in text for name in targets)
