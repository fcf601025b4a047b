"""How a rank was started: alone, among peers, as the server, as a client, or by a launcher."""

import os
import re
import socket
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ibsync.errors import InputError

MAX_RANKS = 4096


@dataclass(frozen=True)
class LaunchConfig:
    """A rank's role and address at its start.

    With no `clients`, `server` or `peers`, the rank runs alone and opens no port.
    """

    clients: int | None = None  # On the server: how many to wait for.
    server: str | None = None  # On a client.
    port: int = 0
    rank: int | None = None  # Set if a launcher chose it.
    local_rank: int = 0  # Among the ranks that a launcher started on this machine.
    local_size: int = 1
    launch_id: str = ""  # Tells apart two launchers' jobs that happen on the same port.
    loopback_only: bool = False
    listener: socket.socket | None = None  # This rank's socket, if it is bound already.
    by_srun: bool = False  # And by no launcher inside it.
    peers: tuple[tuple[str, int], ...] = ()  # The hosts and ports of the ranks that form the job.
    known_as: str = ""  # On a launcher's server: the name by which the clients call it.
    interface_host: str = ""  # The address of --interface.
    advertised_host: str = ""
    advertised_port: int = 0
    suspension: bytes = b""  # What `Job.suspend` has kept of a job that this rank has lost.

    def __post_init__(self) -> None:
        if self.peers and (self.clients is not None or self.server is not None):
            raise InputError("Give peers= alone, without clients= or server=.")
        if self.clients is not None and self.server is not None:
            raise InputError("Give clients= on the server and server= on a client, not both.")
        if self.clients is not None and not _is_int(self.clients, 0, MAX_RANKS - 1):
            raise InputError(
                f"The number of clients is {self.clients!r}; it must be 0 to {MAX_RANKS - 1}."
            )
        if self.server is not None and not _is_host(self.server):
            raise InputError(
                f"{self.server!r} is not a host name or an IP address. "
                "Give the server's name alone, and the port separately."
            )
        if not self.alone and not _is_int(self.port, 1, 65535):
            raise InputError(f"The port is {self.port!r}; it must be a number from 1 to 65535.")

    @property
    def alone(self) -> bool:
        return self.clients is None and self.server is None and not self.peers


@dataclass(frozen=True)
class _Launcher:
    """The names of the variables that one launcher sets."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]


# Launchers nest, and Slurm is always outermost, so it comes last.
_LAUNCHERS = (
    _Launcher(
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        ("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
    ),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_KVSNAME",)),
    _Launcher(
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
)


def launch_from_keywords(
    clients: int | None,
    server: str | None,
    port: int | None,
    peers: str | Iterable[str] | None = None,
) -> LaunchConfig:
    """Return the launch for `IBSync`'s or `Group`'s keywords, or else the environment's."""
    if peers is not None:
        port = _port_variable(os.environ) if port is None else port
        return replace(launch_from_peers(peers, port, "peers"), clients=clients, server=server)
    if clients is None and server is None:
        if port is None:
            return launch_from_environment()
        if not (listed := os.environ.get("IBSYNC_PEERS", "").strip()):
            raise InputError(
                "With port=, give clients= on the server and server= on a client, or peers= on all."
            )
        return launch_from_peers(listed, port, "IBSYNC_PEERS")
    if port is None:
        raise InputError("With clients= or server=, give port= too: the same on every rank.")
    return LaunchConfig(clients=clients, server=server, port=port)


def launch_from_peers(peers: str | Iterable[str], port: int | None, source: str) -> LaunchConfig:
    """Read a list of `host` or `host:port`, or a text with commas between. Errors name `source`."""
    entries = peers.split(",") if isinstance(peers, str) else peers
    if not isinstance(entries, Iterable) or not 1 <= len(entries := list(entries)) <= MAX_RANKS:
        raise InputError(f"{source} is {peers!r}; it must list 1 to {MAX_RANKS} hosts.")
    if port is not None and not _is_int(port, 1, 65535):
        raise InputError(f"The port is {port!r}; it must be a number from 1 to 65535.")
    addresses: dict[tuple[str, int], None] = {}
    for entry in entries:
        host, own_port = _split_address(entry.strip()) if isinstance(entry, str) else ("", None)
        if not _is_host(host) or host.isdecimal() or not (own_port is None or 0 < own_port < 2**16):
            raise InputError(
                f"{source} has the entry {entry!r}. Write each as host or host:port, with commas "
                "between, and an IPv6 address that has a port as [address]:port."
            )
        if not (own_port := own_port or port):
            raise InputError(
                f"{source} has no port for {host}. Give port= or IBSYNC_PORT, or write {host}:port."
            )
        if (host.lower(), own_port) in addresses:
            raise InputError(
                f"{source} lists {host} twice with port {own_port}. Give each rank of one machine "
                "a port of its own, as host:port."
            )
        addresses[host.lower(), own_port] = None
    return LaunchConfig(peers=tuple(addresses), port=port or next(iter(addresses))[1])


def parse_address(text: str) -> tuple[str, int]:
    """Read `host` or `host:port`. A missing port is 0. Raises ValueError."""
    host, port = _split_address(text)
    if not _is_host(host) or host.isdecimal() or not (port is None or 0 < port < 2**16):
        raise ValueError(text)
    return host, port or 0


def _port_variable(environment: Mapping[str, str]) -> int | None:
    text = environment.get("IBSYNC_PORT", "").strip()
    if text and not (re.fullmatch(r"\d{1,5}", text, re.ASCII) and _is_int(int(text), 1, 65535)):
        raise InputError(f"IBSYNC_PORT is {text!r}; it must be a number from 1 to 65535.")
    return int(text) if text else None


def _split_address(text: str) -> tuple[str, int | None]:
    if found := re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::(\d{1,9}))?", text, re.ASCII):
        return found[1] or found[2] or "", int(found[3]) if found[3] else None
    return text, None


def launch_from_environment(environment: Mapping[str, str] = os.environ) -> LaunchConfig:
    """Read IBSYNC_PEERS, or what torchrun, mpirun or srun has set. With none, the rank is alone."""
    if listed := environment.get("IBSYNC_PEERS", "").strip():
        return launch_from_peers(listed, _port_variable(environment), "IBSYNC_PEERS")
    present = [each for each in _LAUNCHERS if {each.rank, each.size} <= environment.keys()]
    if not present:
        return LaunchConfig()
    # srun also sets MPICH's rank and size, but none of its other variables.
    launcher = next((each for each in present if each.local_rank in environment), present[0])
    rank, size = _number(environment, launcher.rank), _number(environment, launcher.size)
    if rank >= size:
        raise InputError(f"{launcher.rank} is {rank}, but {launcher.size} is only {size}.")
    if size == 1:
        return LaunchConfig()
    # A wrapper may export RANK and WORLD_SIZE, and leave out how the tasks share their machine.
    whole = [each for each in present if {each.local_rank, each.local_size} <= environment.keys()]
    layout = next((each for each in whole if _same_task(environment, each, launcher)), launcher)
    local_size = _local_size(environment, layout)
    launch = "/".join(environment.get(name, "") for name in launcher.job)
    host, port = _server_address(environment, launcher, launch, one_machine=local_size == size)
    return LaunchConfig(
        clients=None if rank else size - 1,
        server=host if rank else None,
        port=port,
        rank=rank,
        known_as="" if rank else host,
        local_rank=_number(environment, layout.local_rank, 0),
        local_size=local_size,
        launch_id=launch,
        loopback_only=host == "127.0.0.1" and local_size == size,
        by_srun=layout.rank == "SLURM_PROCID",
    )


def _same_task(environment: Mapping[str, str], one: _Launcher, other: _Launcher) -> bool:
    pairs = (one.rank, other.rank), (one.size, other.size)
    return all(environment[ours] == environment[theirs] for ours, theirs in pairs)


def _server_address(
    environment: Mapping[str, str], launcher: _Launcher, launch: str, one_machine: bool
) -> tuple[str, int]:
    if address := environment.get("IBSYNC_SERVER", "").strip():
        host, _, port = address.rpartition(":")
        host = host.strip("[]")
        is_port = re.fullmatch(r"\d{1,5}", port, re.ASCII) and _is_int(int(port), 1, 65535)
        if not _is_host(host) or not is_port:
            raise InputError(f"IBSYNC_SERVER is {address!r}; write it as host:port.")
        return host, int(port)
    if launcher.rank == "RANK" and "MASTER_ADDR" in environment:
        host = "127.0.0.1" if one_machine else environment["MASTER_ADDR"]
        return host, _port_for(launch)  # torchrun's own store has MASTER_PORT.
    if one_machine:
        # MPICH names no job, but its ranks on one machine have one parent.
        return "127.0.0.1", _port_for(launch or str(os.getppid()))
    if launcher.rank == "SLURM_PROCID" and "SLURM_STEP_NODELIST" in environment:
        return first_slurm_host(environment["SLURM_STEP_NODELIST"]), _port_for(launch)
    raise InputError(
        f"The launcher that set {launcher.rank} does not say where rank 0 runs. Set "
        "IBSYNC_SERVER=host:port on every rank (with Open MPI: mpirun -x IBSYNC_SERVER=...)."
    )


def first_slurm_host(node_list: str) -> str:
    """Return the first host of a node list: `gpu[03-05,09],login` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _local_size(environment: Mapping[str, str], launcher: _Launcher) -> int:
    if launcher.rank != "SLURM_PROCID":
        return _number(environment, launcher.local_size, 1)
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get(launcher.local_size, ""))
    sizes = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = _number(environment, "SLURM_NODEID", 0)
    return sizes[node] if node < len(sizes) else 1


def _port_for(job: str) -> int:
    """A port below those that Linux hands out by itself, and different for different jobs."""
    return 15000 + zlib.crc32(job.encode()) % 14000


def _number(environment: Mapping[str, str], name: str, default: int = 0) -> int:
    text = environment.get(name, str(default)).strip()
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise InputError(f"{name} is {text!r}; a launcher sets it to a whole number.")
    return int(text)


def _is_int(value: object, lowest: int, highest: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and lowest <= value <= highest


def _is_host(value: object) -> bool:
    name = r"[\w-]{1,63}(\.[\w-]{1,63})*\.?"
    ipv6 = r"([0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F.]{0,15}(%[\w.-]+)?"
    return isinstance(value, str) and bool(re.fullmatch(f"{name}|{ipv6}", value, re.ASCII))
