"""A Slurm cluster of its own: one node on each test host, and all its files in one folder."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

from harness.processes import wait_until

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
GPUS = 4  # On each node. They are only names: Slurm hands them out, and nothing opens them.

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, hosts, folder):
        self.nodes = [f"gpu{host + 8:02}" for host in range(hosts.count)]
        self._hosts, self._folder = hosts, Path(folder)
        self._write_configuration()
        self._env = {"SLURM_CONF": self._folder / "slurm.conf"}
        files = ("key", "pid", "seed", "log")
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket"]
        self.start([*munged, *(f"--{name}-file={folder}/munge.{name}" for name in files)])
        wait_until((self._folder / "munge.socket").exists)
        daemons = [self.start(["slurmctld", "-D"])]
        for host, node in enumerate(self.nodes):
            daemons.append(self.start(["slurmd", "-D", "-N", node], host))
        wait_until(
            lambda: self.ask("sinfo", "-hNo", "%t").split() == ["idle"] * hosts.count,
            lambda: "".join(daemon.output for daemon in daemons),
        )

    def start(self, command, host=0, env=None, **options):
        # Only inside does the nodes' own hosts file stand in for this machine's.
        script = f'mount --bind {self._folder}/hosts /etc/hosts && exec "$@"'
        env = {**self._env, **(env or {})}
        return self._hosts.start(host, ["sh", "-c", script, "sh", *command], env=env, **options)

    def ask(self, *command):
        env = {**os.environ, **self._env}
        command = [*self._hosts.enter(0), *command]
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout

    def _write_configuration(self):
        folder, address = self._folder, self._hosts.address
        (folder / "state").mkdir(parents=True)
        text = _CONFIGURATION.format(
            folder=folder, hostname=socket.gethostname().partition(".")[0], controller=address(0)
        )
        names = f"127.0.0.1 localhost\n{address(0)} {socket.gethostname()}\n"
        for host, node in enumerate(self.nodes):
            text += f"NodeName={node} NodeAddr={address(host)} CPUs=8 Gres=gpu:{GPUS}\n"
            names += f"{address(host)} {node}\n"
            (folder / f"spool-{node}").mkdir()
        for gpu in range(GPUS):
            os.mknod(folder / f"gpu{gpu}", 0o20600, Path("/dev/null").stat().st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        # Nothing here uses control groups, but without this slurmd looks for them.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "slurm.conf").write_text(text)
        (folder / "hosts").write_text(names)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)


def is_installed():
    return all(map(shutil.which, PROGRAMS))
