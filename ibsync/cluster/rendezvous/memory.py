"""A job's last view on disk, so that a restarted rank knows where the job may still run."""

import asyncio
import contextlib
import hashlib
import ipaddress
import logging
import os
import secrets
import socket
import threading
from pathlib import Path

from google.protobuf import json_format

from ibsync.cluster.control_pb2 import View
from ibsync.cluster.rendezvous.formation import addresses_of, outline
from ibsync.config.launch import LaunchConfig

log = logging.getLogger("ibsync")


class Memory:
    """One file for each machine, port and role. Trouble with it never stops a job.

    The file holds for one command. A rank with another net or other addresses replaces it unread.
    """

    def __init__(self, launch: LaunchConfig, description_digest: bytes) -> None:
        folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        role = "peer" if launch.peers else "client" if launch.server else "server"
        self.path = Path(folder, "ibsync", f"{socket.gethostname()}-{launch.port}-{role}")
        command = description_digest, launch.clients, launch.server, launch.peers
        self._heading = hashlib.sha256(repr(command).encode()).hexdigest() + "\n"
        self._lock = threading.Lock()
        self._is_closed = self._has_warned = False

    async def read(self) -> View:
        return await asyncio.to_thread(self._read)

    async def write(self, view: View) -> None:
        (short := outline(view)).ClearField("remembered")
        await asyncio.to_thread(self._write, short)

    def forget(self) -> None:
        """Remove the file, since the job has ended."""
        with self._lock, contextlib.suppress(OSError):
            self._is_closed = True
            self.path.unlink()

    def _read(self) -> View:
        try:
            text = self.path.read_text()
            if not text.startswith(self._heading):
                return View()
            view = json_format.Parse(text.removeprefix(self._heading), View())
            for host, port in addresses_of(view):
                if not (ipaddress.ip_address(host) and 0 < port < 2**16):
                    raise ValueError(f"{port} is no port")
        except (FileNotFoundError, NotADirectoryError):
            return View()
        except (OSError, ValueError, json_format.ParseError) as error:
            log.warning("The last job's members cannot be read from %s: %s", self.path, error)
            return View()
        return view

    def _write(self, view: View) -> None:
        draft = self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}")
        with self._lock:
            if self._is_closed:
                return
            try:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft.write_text(self._heading + json_format.MessageToJson(view) + "\n")
                draft.replace(self.path)
            except OSError as error:
                with contextlib.suppress(OSError):
                    draft.unlink()
                if not self._has_warned:
                    log.warning(
                        "The job's members cannot be written to %s (%s). If this rank is "
                        "restarted, it depends on the others to call it. Set XDG_STATE_HOME",
                        *(self.path, error.strerror),
                    )
                self._has_warned = True
