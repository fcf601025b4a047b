"""The secret that ranks must share to be let into a job."""

import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ibsync.errors import InputError


@dataclass(frozen=True)
class Key:
    """The secret, and where it came from."""

    secret: bytes = field(repr=False)
    source: str

    @property
    def advice(self) -> str:
        """How to make two ranks' keys the same."""
        return (
            f"This rank's key comes from {self.source}. Copy the server's ~/.config/ibsync/key "
            "to every machine, or set IBSYNC_KEY to the same secret on all."
        )


def load_key() -> Key:
    """Return IBSYNC_KEY, or else the user's key file, which is made on first use."""
    if (text := os.environ.get("IBSYNC_KEY")) is not None:
        return _checked(os.fsencode(text), "IBSYNC_KEY")
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    path = Path(folder, "ibsync", "key")
    try:
        if not path.exists():
            _create(path)
        return _checked(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(
            f"The key file {path} cannot be used: {error.strerror}. "
            "Set IBSYNC_KEY to the same secret on every rank."
        ) from None


def _checked(text: bytes, source: str) -> Key:
    # A key that went through an editor or a Kubernetes Secret often gains a mark or a newline.
    secret = text.removeprefix(b"\xef\xbb\xbf").strip()
    if not secret:
        raise InputError(f"The key in {source} is empty. Put a secret there, or remove it.")
    return Key(secret, source)


def _create(path: Path) -> None:
    """Write a new key. Of several ranks that do so at once, exactly one succeeds."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
