"""A run's output folder: its settings, `result.json`, TensorBoard's events and checkpoint."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from rollflow.cli.documents import format_yaml
from rollflow.cli.experiments import Experiment
from rollflow.core.errors import ConfigError
from rollflow.core.files import os_errors_explained, write_file
from rollflow.results.files import PARAMS, RESULTS, as_json_data, finite_numbers, step_of
from rollflow.training.checkpoints.files import FOLDER_IN_A_RUN, MANIFEST

DEFAULT_PARENT = Path("runs")
SUPERSEDED = "result.superseded.json"
EXPERIMENT = "run.yaml"
SWEEP = "sweep.yaml"
_NAMES_IN_A_RUN = (RESULTS, PARAMS, EXPERIMENT, SWEEP, FOLDER_IN_A_RUN, MANIFEST)
# File systems take 255 bytes, and a default folder's name also has the time.
_LONGEST_NAME_BYTES = 220


def folder_name(experiment_name: str) -> str:
    """Returns a name for the experiment's folder, which cannot act as a path."""
    name = re.sub(r"[^\w.-]+", "_", experiment_name).strip(".")[:100]
    return name.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "run"


def experiment_folders(experiments: list[Experiment], out: Path) -> list[Path]:
    """Returns `out` for a single experiment, and for several a folder inside it for each."""
    names = [folder_name(experiment.name) for experiment in experiments]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"Two experiments would share a folder. Rename one: {', '.join(names)}.")
    return [out] if len(names) == 1 else [out / name for name in names]


def new_default_folder(experiment_name: str) -> Path:
    """Makes a folder in `runs/`. Runs that start together each get one of their own."""
    stem = f"{folder_name(experiment_name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, suffixes = DEFAULT_PARENT / stem, itertools.count(1)
    while True:
        with os_errors_explained("write to", path), contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        path = DEFAULT_PARENT / f"{stem}-{next(suffixes)}"


def check_is_free(path: Path) -> None:
    """Raises `ConfigError` unless a new run may be written here."""
    with os_errors_explained("write to", path):
        # A run that failed before its first result leaves nothing worth keeping.
        never_began = (path / RESULTS).is_file() and not _holds_run(path)
        if not never_began and any(os.path.lexists(path / name) for name in _NAMES_IN_A_RUN):
            raise ConfigError(_taken(path))
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigError(
            f"Cannot write to {path}: {existing} is not a folder that can be written."
        )


def _taken(path: Path) -> str:
    return (
        f"{path} already holds a run, and is never overwritten. "
        "Choose another --out, or add --resume to go on with it."
    )


def _holds_run(path: Path) -> bool:
    return (path / RESULTS).is_file() and (path / RESULTS).stat().st_size > 0


def saved_experiment(path: Path) -> Path:
    """Returns the experiment file of the run or the sweep in this folder."""
    if (path / SWEEP).is_file():
        return path / SWEEP
    if not (path / EXPERIMENT).is_file():
        raise ConfigError(f"{path} holds no run to resume: it has no {EXPERIMENT}.")
    return path / EXPERIMENT


class RunFolder:
    """Opens a new run, or with `resume` one that is there. Only one process can have it open."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.checkpoint = path / FOLDER_IN_A_RUN
        self._events: Any = None
        with os_errors_explained("write to", path):
            path.mkdir(parents=True, exist_ok=True)
            (path / RESULTS).touch()
            self._results = (path / RESULTS).open("r+b", buffering=0)
        try:
            fcntl.flock(self._results, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._results.close()
            raise ConfigError(f"The run in {path} is still going, in another process.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        if _holds_run(path) and not resume:  # Another run has come and gone since it was checked.
            self._results.close()
            raise ConfigError(_taken(path))

    def begin(self, experiment: Experiment, config: Mapping[str, Any], iteration: int) -> Any:
        """Readies the files for the results after `iteration`, and returns that one's, if any."""
        params = as_json_data({"run": experiment.run, "stop": experiment.stop, "config": config})
        params |= {"name": experiment.name} if experiment.is_named() else {}
        if iteration and (earlier := self._earlier_configs(params["config"], iteration)):
            params["earlier"] = earlier
        write_file(self.path / EXPERIMENT, format_yaml(experiment.as_document()).encode())
        write_file(self.path / PARAMS, json.dumps(params, indent=2).encode())
        last = self._rewind(iteration)
        # An absolute path, or tensorboardX would take a name like `s3:...` for a bucket.
        prefix = str(self.path.absolute() / "events")
        self._events = EventsWriter(prefix, f".{os.getpid()}.{iteration}")
        if last is not None:
            # Tells TensorBoard to forget what was logged after the checkpoint.
            self._write_event(step_of(last) + 1, session_log={"status": "START"})
        return last

    def _earlier_configs(self, config: Mapping[str, Any], iteration: int) -> dict[str, Any]:
        """Returns the values that resuming has replaced, by the last iteration that had them."""
        try:
            before = json.loads((self.path / PARAMS).read_bytes())
        except (OSError, ValueError):
            return {}
        left = {key: old for key, old in before["config"].items() if config.get(key) != old}
        earlier = before.get("earlier", {})
        if left:
            earlier[str(iteration)] = left | earlier.get(str(iteration), {})
        return earlier

    def _rewind(self, iteration: int) -> Any:
        """Sets aside the results after `iteration`, and returns the last one that is kept."""
        lines, kept, last = self._results.readall().splitlines(keepends=True), 0, None
        with contextlib.suppress(ValueError, KeyError, TypeError):  # A damaged line ends them.
            for line in lines:
                result = json.loads(line)
                if not line.endswith(b"\n") or result["training_iteration"] > iteration:
                    break
                kept, last = kept + 1, result
        if lines[kept:]:
            with (self.path / SUPERSEDED).open("ab") as file:
                file.write(b"".join(lines[kept:]).rstrip(b"\n") + b"\n")
            self._results.seek(self._results.truncate(sum(map(len, lines[:kept]))))
        return last

    def write(self, result: Mapping[str, Any]) -> None:
        """Appends a result to `result.json` and to TensorBoard's events."""
        line = memoryview((json.dumps(as_json_data(result)) + "\n").encode())
        start = self._results.tell()
        try:
            while line:
                line = line[self._results.write(line) :]
        finally:
            if line:  # Interrupted, or the disk is full. Half a line would spoil the file.
                self._results.truncate(start)
        values = [{"tag": tag, "simple_value": v} for tag, v in finite_numbers(result).items()]
        self._write_event(step_of(result), summary={"value": values})

    def _write_event(self, step: int, **fields: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **fields))
        self._events.flush()

    def close(self) -> None:
        self._results.close()
        if self._events is not None:
            self._events.close()
