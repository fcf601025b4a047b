"""TensorBoard's event files. The step of every value is the job's iteration."""

import logging
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event as Record
from tensorboardX.proto.event_pb2 import SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ibsync.errors import InputError
from ibsync.monitor.events import RANK_MEASURES, Event, named_outputs
from ibsync.monitor.state import JobState

log = logging.getLogger("ibsync")


class TensorBoard:
    """The sink that appends scalars to an event file.

    tensorboardX's own writers would hold the job up: they wait for the disk at each flush.
    """

    def __init__(self, folder: Path, state: JobState) -> None:
        self._folder, self._state = folder, state
        self._path: Path | None = None  # Only a rank that leads makes a file.
        self._failed = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(
                f"--tensorboard {folder} cannot be written: {error.strerror}."
            ) from None

    def emit(self, event: Event) -> None:
        step, time = event.get("iteration", self._state.iteration), event["time"]
        record = Record(wall_time=time, step=step)
        if event["event"] == "start":  # TensorBoard then hides what a resumed run does again.
            record.step = step + 1 if step else 0
            record.session_log.status = SessionLog.START
        elif scalars := self._scalars(event):
            record.summary.value.extend(
                Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()
            )
        else:
            return
        try:
            self._append(record)
        except OSError as error:
            if not self._failed:
                log.error(
                    "%s cannot be written: %s. Training goes on", self._folder, error.strerror
                )
            self._failed = True

    def _append(self, *records: Record) -> None:
        if self._path is None:
            time = records[0].wall_time
            self._path = self._folder / f"events.out.tfevents.{int(time)}.{secrets.token_hex(4)}"
            records = (Record(wall_time=time, file_version="brain.Event:2"), *records)
        with self._path.open("ab") as file:
            for record in records:
                body = record.SerializeToString()
                for part in (len(body).to_bytes(8, "little"), body):
                    file.write(part + masked_crc32c(part).to_bytes(4, "little"))

    def _scalars(self, event: Event) -> Mapping[str, float]:
        match event["event"]:
            case "train":
                rate = {"train/learning_rate": event["rate"]} if "rate" in event else {}
                outputs = {f"train/{name}": value for name, value in named_outputs(event).items()}
                return outputs | rate | {"train/loss": event["loss"]}
            case "test":
                group = f"test_{event['net']}" if event["net"] else "test"
                return {f"{group}/{name}": value for name, value in named_outputs(event).items()}
            case "rank":
                return {f"{name}/rank_{event['rank']}": event[name] for name in RANK_MEASURES}
            case "progress" if self._state.ranks:
                state = self._state
                return {"job/images_per_s": state.images_per_s, "job/ranks": len(state.ranks)}
        return {}

    def close(self) -> None:
        pass
