"""RLlib's JSON files, which hold one batch on each line."""

import contextlib
import gzip
import itertools
import json
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError, brief
from rollflow.core.files import os_errors_explained
from rollflow.core.nests import Nest
from rollflow.core.notices import warn_once
from rollflow.offline.packed import unpacked
from rollflow.offline.trajectories import Joiner, Trajectory, breaks_in

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz", ".zip")
LONGEST_LINE = 2**28
STEP = "t"
_IN_ENV_UNITS = "in_env_units"
_MOST_OPEN_EPISODES = 100_000
# What `rollflow train` keeps in a run's folder, which may be its `output` too.
_RUN_FILES = ("result.json", "params.json", "result.superseded.json")
_IDS = (SampleBatch.EPS_ID, SampleBatch.AGENT_INDEX)
_NEEDED = (SampleBatch.OBS, SampleBatch.NEXT_OBS, SampleBatch.ACTIONS, SampleBatch.REWARDS)

OnDamage = Callable[[str, BaseException], None]
"""Takes the place of a damaged line or episode, and what is wrong. It raises, or it returns."""


class JsonFile:
    """A file, or a `member` of a ZIP archive, which is read where it is."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        self.name = str(path) if member is None else f"{member} in {path}"

    @classmethod
    def all_in(cls, path: Path) -> list["JsonFile"]:
        if path.suffix.lower() != ".zip":
            return [cls(path)]
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if is_data_file(Path(name))]
        except zipfile.BadZipFile as error:
            raise ConfigError(f"Cannot read {path}: {error}.") from None
        return [cls(path, name) for name in sorted(names) if name.endswith(SUFFIXES[:2])]

    def open(self) -> Any:
        with os_errors_explained("read", self._path):
            if self._member is None:
                return (
                    gzip.open(self._path) if self._path.suffix == ".gz" else self._path.open("rb")
                )
            with zipfile.ZipFile(self._path) as archive:
                return archive.open(self._member)

    def cursor(self, on_damage: OnDamage) -> "JsonCursor":
        return JsonCursor(self, on_damage)


def is_data_file(path: Path) -> bool:
    """Leaves out hidden files, such as those that macOS puts beside each copy."""
    is_other = path.name.startswith(".") or path.name in _RUN_FILES
    return path.name.lower().endswith(SUFFIXES) and not is_other


class JsonCursor:
    """Reads a file line by line, and joins the episodes that span lines."""

    def __init__(self, source: JsonFile, on_damage: OnDamage) -> None:
        self._name, self._file, self._on_damage = source.name, source.open(), on_damage
        self._joiner, self._line = Joiner(), 0
        self.has_ended = False

    def read(self) -> list[Trajectory]:
        """Returns the trajectories that the next line completes."""
        self._line += 1
        origin, line = f"{self._name}, line {self._line}", b""
        try:
            if len(read := self._file.readline(LONGEST_LINE)) >= LONGEST_LINE:
                raise ValueError("it is longer than 256 MiB")
            text = (line := read).strip()
            pieces = list(_pieces_in(json.loads(text), origin)) if text else []
        except ConfigError:
            raise
        except Exception as error:
            self._on_damage(origin, error)
            pieces = []
        if not line:  # After a failure to read, the rest of the file is out of reach too.
            self.close()
            return self._joiner.take_unfinished()
        return [done for key, piece in pieces for done in self._joiner.add(key, piece)]

    def close(self) -> None:
        self.has_ended = True
        self._file.close()

    def get_state(self) -> Any:
        return [self._file.tell(), self._line, self._joiner.get_state()]

    def set_state(self, state: Any) -> None:
        offset, self._line, unfinished = state
        self._file.seek(offset)
        self._joiner.set_state(unfinished)


def _pieces_in(data: Any, origin: str) -> Iterator[tuple[Any, Trajectory]]:
    """Yields each run of consecutive steps in a line, with the key of its episode."""
    if not isinstance(data, dict):
        raise ValueError("it is not a JSON object")
    if (kind := data.get("type", "SampleBatch")) not in ("SampleBatch", "MultiAgentBatch"):
        raise ValueError(f"its 'type' is {brief(kind)}, not SampleBatch or MultiAgentBatch")
    for policy_id, given in (
        {None: data} if kind == "SampleBatch" else data["policy_batches"]
    ).items():
        if not (rows := _rows_of(given)).count:
            continue
        ids = [_one_each(given, name, rows, np.int64) for name in _IDS if name in given]
        steps = _one_each(given, STEP, rows, np.int64) if STEP in given else None
        changes = [rows[SampleBatch.DONES][:-1], *(one[1:] != one[:-1] for one in ids)]
        is_new, breaks = np.any(changes, 0), breaks_in(rows)
        cuts = np.flatnonzero(is_new | breaks) + 1
        if ids and (breaks & ~is_new).any():
            warn_once(
                "Some logged steps have a 'new_obs' that is not the next step's 'obs'. Their "
                "episodes are cut there, as if by a time limit."
            )
        # RLlib's workers write their policy's own actions, which may or may not be normalised.
        may_be_normalized = None if SampleBatch.ACTION_DIST_INPUTS in given else True
        may_be_normalized = False if _IN_ENV_UNITS in given else may_be_normalized
        for start, stop in itertools.pairwise([0, *cuts.tolist(), rows.count]):
            begins = (not start or is_new[start - 1]) if steps is None else steps[start] == 0
            own = rows.slice(start, stop).copy()  # A view would keep the whole line in memory.
            piece = Trajectory(policy_id, own, bool(begins), origin, may_be_normalized)
            yield (policy_id, *(one.item(start) for one in ids)), piece


def _column(name: str, value: Any) -> Nest:
    if isinstance(value, str):
        return unpacked(value)
    if isinstance(value, dict):
        return {key: _column(f"{name}.{key}", part) for key, part in value.items()}
    if (array := np.array(value)).dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(f"its {name!r} is not a list of numbers")
    return array


def _one_each(given: Mapping[str, Any], name: str, rows: SampleBatch, dtype: Any) -> np.ndarray:
    if (column := np.asarray(_column(name, given[name]), dtype)).shape != (rows.count,):
        raise ValueError(f"its {name!r} has the shape {column.shape}, for {rows.count} rows")
    return column


def _rows_of(given: Mapping[str, Any]) -> SampleBatch:
    ending = SampleBatch.TERMINATEDS if SampleBatch.TERMINATEDS in given else SampleBatch.DONES
    if missing := [name for name in (*_NEEDED, ending) if name not in given]:
        raise ValueError(f"it has no {missing[0]!r}")
    rows = SampleBatch({name: _column(name, given[name]) for name in _NEEDED})
    rows[SampleBatch.REWARDS] = _one_each(given, SampleBatch.REWARDS, rows, np.float64)
    infos = given.get(SampleBatch.INFOS)
    if isinstance(infos, list) and len(infos) == rows.count:
        infos = (info if isinstance(info, dict) else {} for info in infos)
        rows[SampleBatch.INFOS] = np.fromiter(infos, object)
    ended = _one_each(given, ending, rows, bool)
    if SampleBatch.TRUNCATEDS in given:
        cut = _one_each(given, SampleBatch.TRUNCATEDS, rows, bool)
    else:  # Old Gym marks a time limit in the info.
        marks = [bool(info.get("TimeLimit.truncated")) for info in rows.get(SampleBatch.INFOS, ())]
        cut = ended & (marks or False)
    rows[SampleBatch.TERMINATEDS] = ended if ending == SampleBatch.TERMINATEDS else ended & ~cut
    rows[SampleBatch.TRUNCATEDS] = cut
    if SampleBatch.ACTION_LOGP in given:
        rows[SampleBatch.ACTION_LOGP] = _one_each(given, SampleBatch.ACTION_LOGP, rows, np.float64)
    elif "action_prob" in given:
        with np.errstate(all="ignore"):
            rows[SampleBatch.ACTION_LOGP] = np.log(
                _one_each(given, "action_prob", rows, np.float64)
            )
    return rows


class JsonWriter:
    """Appends lines to new files in `folder`. An episode stays in the file that it began in."""

    def __init__(self, folder: Path, worker_index: int, max_file_size: int) -> None:
        self._folder, self._worker_index, self._max_file_size = folder, worker_index, max_file_size
        self._newest: Path | None = None
        self._of_unfinished: dict[tuple[Any, ...], Path] = {}
        self._numbers = itertools.count()

    def write(self, by_policy: Mapping[str | None, SampleBatch], steps: int) -> None:
        """Writes logged rows that have ids and steps. The key None is for data with one agent."""
        with os_errors_explained("write to", self._folder):
            if self._newest is None or self._newest.stat().st_size >= self._max_file_size:
                self._newest = self._new_file()
            parts: dict[Path, dict[str | None, Any]] = {}
            for name, rows in by_policy.items():
                for path, pieces in self._by_file(name, rows, self._newest).items():
                    parts.setdefault(path, {})[name] = _as_columns(pieces[0].concat_samples(pieces))
            for number, (path, each) in enumerate(parts.items()):
                many = {"type": "MultiAgentBatch", "count": 0 if number else steps}
                one = {"type": "SampleBatch", **each.get(None, {})}
                data = one if None in each else many | {"policy_batches": each}
                line = json.dumps(data, default=_plain, skipkeys=True, separators=(",", ":"))
                with path.open("a") as file:
                    file.write(line + "\n")

    def _by_file(self, name: str | None, rows: SampleBatch, newest: Path) -> dict[Path, list[Any]]:
        by_file: dict[Path, list[Any]] = {}
        for piece in rows.split_by_segment():
            key = name, *(piece[column].item(0) for column in _IDS if column in piece)
            by_file.setdefault(path := self._of_unfinished.pop(key, newest), []).append(piece)
            self._of_unfinished |= {} if piece[SampleBatch.DONES][-1] else {key: path}
        while len(self._of_unfinished) > _MOST_OPEN_EPISODES:
            del self._of_unfinished[next(iter(self._of_unfinished))]
        return by_file

    def _new_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = f"output-{time.strftime('%Y-%m-%d_%H-%M-%S')}_worker-{self._worker_index}"
        while True:
            path = self._folder / f"{stem}_{next(self._numbers)}.json"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path

    def close(self) -> None:
        """It holds nothing open."""


def _as_columns(rows: SampleBatch) -> dict[str, Any]:
    columns = {name: _keyed(column) for name, column in rows.items()}
    if SampleBatch.ACTION_LOGP in rows:
        columns["action_prob"] = np.exp(rows[SampleBatch.ACTION_LOGP])
    return columns | {SampleBatch.DONES: rows[SampleBatch.DONES], _IN_ENV_UNITS: [1] * rows.count}


def _keyed(column: Nest) -> Nest:
    """Returns tuples as dictionaries, since JSON could not tell them from rows."""
    if isinstance(column, dict | tuple):
        pairs = column.items() if isinstance(column, dict) else enumerate(column)
        return {key: _keyed(part) for key, part in pairs}
    return column


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
