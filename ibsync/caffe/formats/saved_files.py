"""The contents of .caffemodel and .solverstate files, binary and HDF5."""

import contextlib
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ibsync.caffe.caffe_pb2 import LayerParameter, NetParameter, ResumeState, SolverState
from ibsync.caffe.formats import blobproto, files, upgrade
from ibsync.caffe.formats.blobproto import MAX_MESSAGE_BYTES, Array
from ibsync.errors import InputError

RESUME_VERSION = 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class SavedBlob(NamedTuple):
    """A blob as a .caffemodel holds it."""

    values: Array
    diff: Array | None
    is_owner: bool
    """False if an earlier layer shares it, in which case HDF5 leaves it out."""


@dataclass
class State:
    """The contents of a .solverstate."""

    iteration: int
    learned_net: str
    history: Sequence[Array]
    current_step: int = 0
    resume: ResumeState | None = None

    def checksum(self) -> int:
        rest = ResumeState()
        rest.CopyFrom(self.resume or rest)
        rest.ClearField("checksum")
        total = zlib.crc32(b"%d " % self.iteration + rest.SerializeToString())
        for values in self.history:
            total = zlib.crc32(values.tobytes(), total)
        return total


def write_model(
    path: Path, name: str, layers: Iterable[tuple[LayerParameter, list[SavedBlob]]], *, hdf5: bool
) -> None:
    """Write a .caffemodel."""
    if hdf5:
        with _writing_hdf5(path) as file:
            data = file.create_group("data")
            for layer, blobs in layers:
                group = data.require_group(layer.name or ".")
                for index, blob in enumerate(blobs):
                    if blob.is_owner:
                        group[str(index)] = blob.values
                    if blob.diff is not None:
                        file[f"diff/{layer.name}/{index}"] = blob.diff
        return
    # Joined messages parse as one, so only a layer at a time is held in memory.
    with path.open("wb") as stream:
        stream.write(NetParameter(name=name).SerializeToString())
        for layer, blobs in layers:
            part = NetParameter(layer=[layer])
            del part.layer[0].blobs[:]
            for blob in blobs:
                blobproto.encode(blob.values, part.layer[0].blobs.add(), blob.diff)
            stream.write(part.SerializeToString())


def write_state(path: Path, state: State, *, hdf5: bool) -> None:
    """Write a .solverstate, with a checksum in ibsync's part."""
    if state.resume is not None:
        state.resume.checksum = state.checksum()
    if hdf5:
        with _writing_hdf5(path) as file:
            file["iter"] = np.array([state.iteration], np.int32)
            file["current_step"] = np.array([state.current_step], np.int32)
            file["learned_net"] = np.bytes_(state.learned_net.encode() + b"\0")
            group = file.create_group("history")
            for index, values in enumerate(state.history):
                group[str(index)] = values
            if state.resume is not None:
                file["ibsync"] = np.frombuffer(state.resume.SerializeToString(), np.uint8)
        return
    with path.open("wb") as stream:
        head = SolverState(iter=state.iteration, learned_net=state.learned_net, ibsync=state.resume)
        stream.write(head.SerializeToString())
        for values in state.history:
            part = SolverState()
            blobproto.encode(values, part.history.add())
            stream.write(part.SerializeToString())
        # Last, so that a file that was cut between two blobs lacks it.
        stream.write(SolverState(current_step=state.current_step).SerializeToString())


def read_model(path: Path) -> dict[str, dict[int, Array]]:
    """Return the blobs of each layer that has any, by their index."""
    model: dict[str, dict[int, Array]] = {}
    if _is_hdf5(path):
        with _reading_hdf5(path) as file:
            if "data" not in file:
                raise _not_a_model(path, is_state="history" in file)

            def visit(name: str, item: Any) -> None:
                layer, _, index = name.rpartition("/")
                if hasattr(item, "shape"):
                    model.setdefault(layer, {})[int(index)] = np.asarray(item[()], np.float32)

            file["data"].visititems(visit)
    else:
        content = files.read_bytes(path, MAX_MESSAGE_BYTES)
        if _parse_state(content):
            raise _not_a_model(path, is_state=True)
        net = _parse_model(content)
        if net is None:
            raise _not_a_model(path, is_state=False)
        upgrade.upgrade_layers(net, lambda _: str(path))
        for layer in net.layer:
            for index, blob in enumerate(layer.blobs):
                values = blobproto.decode(blob, f'{path}: blob {index} of layer "{layer.name}"')
                model.setdefault(layer.name, {})[index] = values
    return model


def read_state(path: Path) -> State:
    """Read a .solverstate of either format, and check its version and checksum."""
    if _is_hdf5(path):
        with _reading_hdf5(path) as file:
            if "history" not in file:
                raise _not_a_state(path, is_model="data" in file)
            history = file["history"]
            state = State(
                int(file["iter"][0]),
                file["learned_net"][()].decode() if "learned_net" in file else "",
                [np.asarray(history[str(index)][()], np.float32) for index in range(len(history))],
            )
            if "ibsync" in file:
                state.resume = ResumeState.FromString(file["ibsync"][()].tobytes())
    else:
        content = files.read_bytes(path, MAX_MESSAGE_BYTES)
        message = _parse_state(content)
        if message is None:
            raise _not_a_state(path, is_model=_parse_model(content) is not None)
        state = decode_state(message, str(path))
    if state.resume is not None and state.resume.version > RESUME_VERSION:
        raise InputError(
            f"{path} has format version {state.resume.version}, but this ibsync reads up to "
            f"{RESUME_VERSION}. Upgrade ibsync, or start from its weights with --weights."
        )
    is_changed = state.resume is not None and state.resume.checksum != state.checksum()
    if state.iteration < 0 or is_changed:
        raise _not_a_state(path, is_model=False)
    return state


def decode_state(message: SolverState, name: str) -> State:
    """Return the state in a message. `name` starts any error."""
    history = [
        blobproto.decode(blob, f"{name}: history blob {index}")
        for index, blob in enumerate(message.history)
    ]
    resume = message.ibsync if message.HasField("ibsync") else None
    return State(message.iter, message.learned_net, history, message.current_step, resume)


def _parse_state(content: bytes) -> SolverState | None:
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        # A state starts with its iteration, where a model starts with its name or a layer.
        if content[:1] == b"\x08":
            state = SolverState.FromString(content)
            if isinstance(state.learned_net, str):  # It is bytes if it is not valid UTF-8.
                return state
    return None


def _parse_model(content: bytes) -> NetParameter | None:
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        net = NetParameter.FromString(content)
        if bool(net.layer) != bool(net.layers):
            return net
    return None


def _not_a_model(path: Path, *, is_state: bool) -> InputError:
    if is_state:
        return InputError(
            f"{path} is a solver state, not weights. Resume from it with --snapshot, or give "
            f"{str(path).replace('.solverstate', '.caffemodel')} to --weights."
        )
    return InputError(f"{path} is cut short, corrupt or not a .caffemodel. Copy it again.")


def _not_a_state(path: Path, *, is_model: bool) -> InputError:
    if is_model:
        state = str(path).replace(".caffemodel", ".solverstate")
        return InputError(
            f"{path} holds weights, not a solver state. To resume, give --snapshot "
            f"{state if state != str(path) else 'its .solverstate'}; to start from these weights, "
            "use --weights."
        )
    return InputError(f"{path} is cut short, corrupt or not a .solverstate. Use an earlier one.")


def _is_hdf5(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@contextlib.contextmanager
def _reading_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # h5py maps a damaged file to half a dozen built-in types.
        raise InputError(f"{path} is cut short or corrupt ({error}). Copy it again.") from None


@contextlib.contextmanager
def _writing_hdf5(path: Path) -> Iterator[Any]:
    import h5py

    # Through memory, as the HDF5 library can crash the process when a disk fills up under it.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=("earliest", "v108")) as file:
        yield file
    path.write_bytes(buffer.getbuffer())
