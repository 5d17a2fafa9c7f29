"""Finding datasets, and reading their trajectories once or without end."""

import glob
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.files import is_address
from rollflow.core.notices import printable, warn_once
from rollflow.core.pickling import text_digest
from rollflow.offline import minari_format
from rollflow.offline.json_format import SUFFIXES, JsonFile, is_data_file
from rollflow.offline.minari_format import MinariCursor, MinariEpisodes
from rollflow.offline.trajectories import DatasetError, Trajectory

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# A file is read in order, so several at once mix their episodes better.
_FILES_AT_ONCE = 8


def located(place: Any) -> Any:
    """Returns a place, or a list of them, in a form that means the same in any process."""
    if isinstance(place, list | tuple):
        return [located(one) for one in place]
    if (place := os.fspath(place)).startswith(minari_format.PREFIX):
        folder = minari_format.folder_of(place.removeprefix(minari_format.PREFIX))
        return f"{minari_format.PREFIX}{folder}"
    if is_address(place):
        raise ConfigError(f"Logged data must be in a folder that is mounted, and not at {place}.")
    return os.path.abspath(os.path.expanduser(place))


class Dataset:
    """The parts that a source is read in: JSON files, and the episodes of Minari's datasets."""

    def __init__(self, source: Source, skips_damaged: bool = False) -> None:
        places = located(source)
        self.name = ", ".join(places := places if isinstance(places, list) else [places])
        self._skips_damaged = skips_damaged
        self._files: list[JsonFile] = []
        self._minari: list[MinariEpisodes] = []
        for place in places:
            self._add(place)
        self.num_parts = len(self._files) + sum(one.count for one in self._minari)
        self.digest = text_digest(repr([self.name, self.num_parts, [f.name for f in self._files]]))

    def _add(self, place: str) -> None:
        path = Path(place.removeprefix(minari_format.PREFIX))
        if data := minari_format.data_folder(path):
            self._minari.append(MinariEpisodes(data))
            return
        if place.startswith(minari_format.PREFIX):
            raise DatasetError(f"There is no Minari dataset in {path}. None is downloaded for you.")
        found = path.iterdir() if path.is_dir() else map(Path, glob.glob(place, recursive=True))
        paths = [path] if path.is_file() else sorted(filter(is_data_file, found))
        if not (files := [file for one in paths for file in JsonFile.all_in(one)]):
            raise DatasetError(f"{place} has no Minari dataset, and no {', '.join(SUFFIXES)} file.")
        self._files += files

    @property
    def spaces(self) -> tuple[Space, Space] | None:
        """The spaces of observations and actions, if the data says what they are."""
        return self._minari[0].spaces if self._minari else None

    def on_damage(self, origin: str, error: BaseException) -> None:
        """Raises a `DatasetError`, or warns if damaged data is skipped."""
        reason = printable(str(error) or type(error).__name__)[:300].rstrip(".")
        if not self._skips_damaged:
            advice = "To leave such data out, set 'input_skip_damaged'."
            raise DatasetError(f"Cannot use {origin}: {reason}. {advice}") from error
        warn_once(f"Leaving out {origin}: {reason}.")

    def cursor(self, part: int) -> Any:
        if part < len(self._files):
            return self._files[part].cursor(self.on_damage)
        part -= len(self._files)
        for episodes in self._minari:
            if part < episodes.count:
                break
            part -= episodes.count
        return MinariCursor(episodes, part, self.on_damage)

    def once(self) -> Iterator[Trajectory]:
        """Yields every trajectory, in the order of the parts. Raises if there is none."""
        is_empty = True
        for part in range(self.num_parts):
            cursor = self.cursor(part)
            try:
                while not cursor.has_ended:
                    yield from (found := cursor.read())
                    is_empty &= not found
            finally:
                cursor.close()
        if is_empty:
            raise DatasetError(f"{self.name} holds no steps.")


def read_episodes(source: Source, skip_damaged: bool = False) -> Iterator[SampleBatch]:
    """Yields each agent's episodes once, as they were logged, and holds few in memory at a time."""
    return (trajectory.rows for trajectory in Dataset(source, skip_damaged).once())


class Reader:
    """Gives a dataset's trajectories without end, with its parts in a new order in each pass.

    It is reader number `share`, from 0, of `shares` that divide each pass among themselves.
    """

    def __init__(self, dataset: Dataset, seed: int, share: int = 0, shares: int = 1) -> None:
        self.dataset, self._seed, self._share, self._shares = dataset, seed, share, shares
        self._passes = self._begun = self._seen = 0
        self._order = self._order_of_this_pass()
        self._cursors: deque[tuple[int, Any]] = deque()
        self._ready: deque[Trajectory] = deque()

    def _order_of_this_pass(self) -> np.ndarray:
        order = np.random.default_rng([self._seed, self._passes]).permutation(
            self.dataset.num_parts
        )
        return order[self._share :: self._shares] if len(order) >= self._shares else order

    def next(self) -> Trajectory:
        empty_passes = 0
        while not self._ready:
            if not self._cursors and self._begun == len(self._order):
                if (empty_passes := empty_passes + 1) > 8 * self._shares:
                    raise DatasetError(f"{self.dataset.name} holds no steps.")
                self._passes, self._begun, self._seen = self._passes + 1, 0, 0
                self._order = self._order_of_this_pass()
            else:
                self._read()
        return self._ready.popleft()

    def _read(self) -> None:
        if len(self._cursors) < _FILES_AT_ONCE and self._begun < len(self._order):
            part, self._begun = self._order.item(self._begun), self._begun + 1
            self._cursors.appendleft((part, self.dataset.cursor(part)))
        cursor = self._cursors[0][1]
        for trajectory in cursor.read():
            self._seen += 1
            is_own = (self._seen + self._passes) % self._shares == self._share
            if is_own or self.dataset.num_parts >= self._shares:
                self._ready.append(trajectory)
        if cursor.has_ended:
            self._cursors.popleft()
        else:
            self._cursors.rotate(-1)

    def close(self) -> None:
        while self._cursors:
            self._cursors.pop()[1].close()

    def _identity(self) -> list[Any]:
        return [self.dataset.digest, self._seed, self._share, self._shares]

    def get_state(self) -> dict[str, Any]:
        return {
            "of": self._identity(),
            "counts": [self._passes, self._begun, self._seen],
            "cursors": [[part, cursor.get_state()] for part, cursor in self._cursors],
            "ready": list(map(list, self._ready)),
        }

    def set_state(self, state: Mapping[str, Any]) -> bool:
        """Goes on from a saved place. Returns False, and stays, if that was in other data."""
        if state["of"] != self._identity():
            return False
        self.close()
        self._passes, self._begun, self._seen = state["counts"]
        self._order = self._order_of_this_pass()
        self._ready = deque(Trajectory(*fields) for fields in state["ready"])
        for part, saved in state["cursors"]:
            self._cursors.append((part, self.dataset.cursor(part)))
            self._cursors[-1][1].set_state(saved)
        return True
