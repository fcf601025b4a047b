"""Gets a data set's files from a folder, from Debian, or from a web server."""

import gzip
import hashlib
import http.client
import io
import shutil
import subprocess
import tempfile
import urllib.request
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ibsync.caffe.datasets.catalog import Dataset, PublishedFile
from ibsync.caffe.datasets.progress import progress, say
from ibsync.errors import IBSyncError, InputError

DEBIAN_FOLDER = Path("/usr/share/datasets")
SILENCE_TIMEOUT_S = 30.0
_APT_TIMEOUT_S = 300.0
_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"

Files = dict[str, bytes]


def fetch(dataset: Dataset, source: str | None = None) -> Files:
    """Return the data set's files by name, each checked against its hash.

    `source` is a folder or a URL, and then nothing else is tried.
    """
    if source is not None:
        if source.startswith(("http://", "https://")):
            return _from_server(dataset, source)
        return _from_folder(dataset, Path(source))

    ways: list[Callable[[], Files]] = []
    if dataset.debian_package:
        if (DEBIAN_FOLDER / dataset.name).is_dir():
            ways.append(partial(_from_folder, dataset, DEBIAN_FOLDER / dataset.name))
        if shutil.which("apt-get") and shutil.which("dpkg-deb"):
            ways.append(partial(_from_debian, dataset, dataset.debian_package))
    ways += [partial(_from_server, dataset, url) for url in dataset.urls]
    for way in ways:
        try:
            return way()
        except IBSyncError as error:
            say(str(error))
    names = ", ".join(file.published_name for file in dataset.files)
    raise IBSyncError(
        f"No source of {dataset.name} worked. On a machine that is online, download {names} "
        f"from {dataset.urls[0]}/ into a folder, and pass that folder with --from."
    )


def _from_folder(dataset: Dataset, folder: Path) -> Files:
    files = {}
    for file in dataset.files:
        paths = [folder / file.published_name, folder / file.name]
        if folder.name == file.published_name:  # The file itself was named in its folder's place.
            paths.append(folder)
        try:
            path = next((path for path in paths if path.is_file()), None)
            if path is None:
                raise InputError(
                    f"{paths[0]} does not exist. The folder must hold the files of "
                    f"{dataset.name} under their published names."
                )
            with path.open("rb") as stream:
                content = stream.read(_limit_bytes(file))
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        files[file.name] = _checked(dataset, file, content, str(path))
    return files


def _from_debian(dataset: Dataset, package: str) -> Files:
    """Unpacks the package in a temporary folder, which needs no root."""
    say(f"Fetching Debian's {package}")
    with tempfile.TemporaryDirectory(prefix="ibsync-") as folder:
        _run(["apt-get", "download", package], folder)
        for archive in Path(folder).glob("*.deb"):
            _run(["dpkg-deb", "-x", archive.name, "."], folder)
        return _from_folder(dataset, Path(folder, "usr/share/datasets", dataset.name))


def _run(command: list[str], folder: str) -> None:
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_APT_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise IBSyncError(f"{command[0]} failed: {error}") from error
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise IBSyncError(f"`{' '.join(command)}` failed: {reason}")


def _from_server(dataset: Dataset, folder_url: str) -> Files:
    files = {}
    for file in dataset.files:
        url = f"{folder_url.rstrip('/')}/{file.published_name}"
        try:
            content = _download(url, _limit_bytes(file))
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise IBSyncError(f"Cannot download {url}: {reason}.") from error
        files[file.name] = _checked(dataset, file, content, url)
    return files


def _download(url: str, limit_bytes: int) -> bytes:
    content = io.BytesIO()
    with (
        urllib.request.urlopen(url, timeout=SILENCE_TIMEOUT_S) as response,
        progress(f"Downloading {url}", response.length) as advance,
    ):
        while content.tell() < limit_bytes and (block := response.read1(_BLOCK_BYTES)):
            advance(content.write(block))
    return content.getvalue()


def _limit_bytes(file: PublishedFile) -> int:
    """More than the right file can have, packed or not: a wrong one is not read to its end."""
    return file.size_bytes + _BLOCK_BYTES


def _checked(dataset: Dataset, file: PublishedFile, content: bytes, origin: str) -> bytes:
    if file.gzipped and content.startswith(_GZIP_MAGIC):
        try:
            with gzip.open(io.BytesIO(content)) as stream:
                content = stream.read(_limit_bytes(file))
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{origin} is cut or corrupt ({error}). Get it again.") from error
    found = hashlib.sha256(content).hexdigest()
    if found != file.sha256:
        raise InputError(
            f"{origin} is cut, corrupt or not part of {dataset.name}: its content's SHA-256 is "
            f"{found}, not {file.sha256}. Get it again from the publisher."
        )
    return content
