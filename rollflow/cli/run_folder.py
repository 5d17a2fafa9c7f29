"""A run's output folder: `params.json`, `result.json` and TensorBoard's events."""

import itertools
import json
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollflow.cli.results import as_json_data, numbers
from rollflow.core.errors import ConfigError

RESULTS = "result.json"
PARAMS = "params.json"


def folder_name(experiment_name: str) -> str:
    """The name is the user's text, so it must not be able to act as a path."""
    return re.sub(r"[^\w.-]+", "_", experiment_name).strip(".")[:100] or "run"


def new_default_folder(experiment_name: str) -> Path:
    stem = f"{folder_name(experiment_name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", f"{stem}-{n}" if n else stem) for n in itertools.count())
    return next(path for path in candidates if not path.exists())


def check_is_free(path: Path) -> None:
    try:
        if any(os.path.lexists(path / name) for name in (RESULTS, PARAMS)):
            raise ConfigError(_taken(path))
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    except OSError as error:
        raise ConfigError(f"Cannot write to {path}: {error.strerror}.") from None
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(
            f"Cannot write to {path}: {existing} is not a folder that can be written."
        )


def _taken(path: Path) -> str:
    return f"{path} already holds a run, and is never overwritten. Choose another --out."


class RunFolder:
    def __init__(self, path: Path, params: Mapping[str, Any]) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Exclusive, in case another run has claimed the folder since it was checked.
            self._results = (path / RESULTS).open("xb", buffering=0)
            (path / PARAMS).write_text(json.dumps(as_json_data(params), indent=2) + "\n")
        except FileExistsError:
            raise ConfigError(_taken(path)) from None
        except OSError as error:
            raise ConfigError(f"Cannot write to {path}: {error.strerror}.") from None
        # An absolute path, or tensorboardX would take a name like `s3:...` for a bucket.
        self._events = EventsWriter(str(path.absolute() / "events"))

    def write(self, result: Mapping[str, Any]) -> None:
        line = memoryview((json.dumps(as_json_data(result)) + "\n").encode())
        start = self._results.tell()
        try:
            while line:
                line = line[self._results.write(line) :]
        finally:
            if line:  # Interrupted, or the disk is full. Half a line would spoil the file.
                self._results.truncate(start)
        self._write_events(result)

    def _write_events(self, result: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        step = result.get("timesteps_total", result["training_iteration"])
        event = Event(wall_time=time.time(), step=int(step))
        for tag, value in numbers(result).items():
            if math.isfinite(value):
                event.summary.value.add(tag=tag, simple_value=float(value))
        self._events.write_event(event)
        self._events.flush()

    def close(self) -> None:
        self._results.close()
        self._events.close()
