"""Minari's datasets, read and written through its own storage classes."""

import contextlib
import fcntl
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollflow.batches import SampleBatch
from rollflow.batches.columns import concat_columns, take_rows
from rollflow.core.errors import ConfigError
from rollflow.core.files import os_errors_explained
from rollflow.core.imports import import_extra
from rollflow.envs.spaces import SpaceLayout
from rollflow.offline.json_format import STEP, OnDamage
from rollflow.offline.trajectories import DatasetError, Joiner, Trajectory

PREFIX = "minari:"
LARGEST_EPISODE = 2**31
_UNCLIPPED, _IS_PARTIAL, _LOCK = "unclipped_actions", "is_part_of_an_episode", ".lock"


def _minari(module: str) -> Any:
    return import_extra(f"minari.{module}", "offline", "A Minari dataset")


def folder_of(name: str) -> Path:
    """Returns the folder of a dataset's id. A path, which begins with / . or ~, is its own."""
    if name.startswith(("/", ".", "~")):
        return Path(name).expanduser().absolute()
    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name):
        raise ConfigError(f"{name!r} is no Minari id, which is like 'pendulum/expert-v0'.")
    return _minari("storage.datasets_root_dir").get_dataset_path(name).absolute()


def data_folder(path: Path) -> Path | None:
    """Returns where a dataset at `path` has its files, or None if that is no dataset."""
    for folder in (path / "data", path) if path.name == "data" else (path / "data",):
        if (folder / "metadata.json").is_file():
            return folder
    return None


@contextlib.contextmanager
def _between_writes(data: Path) -> Iterator[None]:
    """Keeps our writers out, since HDF5 refuses a file that another process has open to write."""
    with contextlib.ExitStack() as stack:
        if (path := data.parent / _LOCK).is_file():
            fcntl.flock(stack.enter_context(path.open()), fcntl.LOCK_SH)
        yield


class MinariEpisodes:
    """A dataset's episodes, each of which is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder, storage = folder, _minari("dataset.minari_storage").MinariStorage
        try:
            with _between_writes(folder):
                metadata = storage.read_raw_metadata(folder)
                # Without them, Minari would make the environment that the file names.
                if not {"observation_space", "action_space"} <= metadata.keys():
                    raise ValueError("its metadata has no spaces")
                self._storage = storage.read(folder)
                self.count = int(self._storage.total_episodes)
            self._is_hdf5 = metadata["data_format"] == "hdf5"
        except Exception as error:
            raise DatasetError(f"Cannot read the dataset in {folder}: {error}") from error
        self.spaces = self._storage.observation_space, self._storage.action_space

    def read(self, index: int) -> Trajectory:
        with _between_writes(self.folder):
            if self._is_hdf5:
                self._check_size(index)
            [episode] = self._storage.get_episodes([index])
        count, infos = len(episode["rewards"]), dict(episode["infos"] or {})
        rows = SampleBatch(
            obs=take_rows(episode["observations"], slice(-1)),
            new_obs=take_rows(episode["observations"], slice(1, None)),
            actions=episode["actions"],
            rewards=np.array(episode["rewards"], np.float64).reshape(count),
            terminateds=np.array(episode["terminations"], bool).reshape(count),
            truncateds=np.array(episode["truncations"], bool).reshape(count),
        )
        if not count:
            raise ValueError("it has no steps")
        # The first info is that of the reset.
        infos = {key: x[-count:] for key, x in infos.items() if np.ndim(x) and len(x) >= count}
        if SampleBatch.ACTION_LOGP in infos:
            rows[SampleBatch.ACTION_LOGP] = infos.pop(SampleBatch.ACTION_LOGP)
            layout = SpaceLayout(self.spaces[1], "actions")
            clipped = enumerate(layout.flatten(rows[SampleBatch.ACTIONS]))
            own = [infos.pop(f"{_UNCLIPPED}_{number}", leaf) for number, leaf in clipped]
            rows[SampleBatch.ACTIONS] = layout.unflatten(own)
        is_whole = infos.pop(_IS_PARTIAL, None) is None
        if infos:
            each = (dict(zip(infos, row, strict=True)) for row in zip(*infos.values(), strict=True))
            rows[SampleBatch.INFOS] = np.fromiter(each, object)
        return Trajectory(None, rows, is_whole, f"{self.folder}, episode {index}")

    def _check_size(self, index: int) -> None:
        import h5py

        sizes: list[int] = []
        with h5py.File(self.folder / "main_data.hdf5") as file:
            file[f"episode_{index}"].visititems(lambda _, x: sizes.append(getattr(x, "nbytes", 0)))
        if sum(sizes) > LARGEST_EPISODE:
            raise ValueError("it is larger than 2 GiB")


class MinariCursor:
    """Reads one episode."""

    def __init__(self, episodes: MinariEpisodes, index: int, on_damage: OnDamage) -> None:
        self._episodes, self._index, self._on_damage = episodes, index, on_damage
        self.has_ended = False

    def read(self) -> list[Trajectory]:
        self.has_ended = True
        try:
            return [self._episodes.read(self._index)]
        except Exception as error:
            self._on_damage(f"{self._episodes.folder}, episode {self._index}", error)
            return []

    def close(self) -> None:
        """It holds nothing open."""

    def get_state(self) -> None:
        """It has either been read or not begun."""

    def set_state(self, state: None) -> None:
        """There is nothing to restore."""


class MinariWriter:
    """Adds each episode to a dataset as it ends. Several processes may write to one."""

    def __init__(self, name: str, observation_space: Space, action_space: Space) -> None:
        self._folder, self._spaces = folder_of(name), (observation_space, action_space)
        root = _minari("storage.datasets_root_dir").get_dataset_path().absolute()
        is_inside = self._folder.is_relative_to(root)
        self._id = self._folder.relative_to(root).as_posix() if is_inside else self._folder.name
        self._actions, self._joiner = SpaceLayout(action_space, "actions"), Joiner(np.inf)
        if not re.search(r"-v\d+$", self._id):
            raise ConfigError(f"The name of a Minari dataset ends in -v0 or the like, not {name}.")
        if (data := data_folder(self._folder)) and MinariEpisodes(data).spaces != self._spaces:
            raise ConfigError(f"{self._folder} holds a dataset with other spaces. Name a new one.")

    def write(self, by_policy: Mapping[str | None, SampleBatch], steps: int) -> None:
        """Takes logged rows that have ids, and writes the episodes that they complete."""
        [rows], complete = by_policy.values(), []
        for piece in rows.split_by_segment():
            key = piece[SampleBatch.EPS_ID].item(0), piece.get(SampleBatch.AGENT_INDEX, [0])[0]
            complete += self._joiner.add(key, Trajectory(None, piece.copy(), True, ""))
        self._add(complete)

    def close(self) -> None:
        """Writes the unfinished episodes as truncated."""
        self._add(self._joiner.take_unfinished())

    def _add(self, episodes: list[Trajectory]) -> None:
        if not episodes:
            return
        storage, data = _minari("dataset.minari_storage").MinariStorage, self._folder / "data"
        with os_errors_explained("write to", self._folder):
            data.mkdir(parents=True, exist_ok=True)
            with (self._folder / _LOCK).open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if data_folder(self._folder) is None:
                    version = import_extra("minari", "offline", "A Minari dataset").__version__
                    made = storage.new(data, *self._spaces, jpeg_encoding=False)
                    made.update_metadata({"dataset_id": self._id, "minari_version": version})
                storage.read(data).update_episodes(self._as_buffer(one.rows) for one in episodes)

    def _as_buffer(self, rows: SampleBatch) -> Any:
        layout, infos = self._actions, _numbers_in(rows.get(SampleBatch.INFOS, [{}]))
        actions = layout.unflatten(layout.clipped(layout.flatten(rows[SampleBatch.ACTIONS])))
        if SampleBatch.ACTION_LOGP in rows:
            infos[SampleBatch.ACTION_LOGP] = rows[SampleBatch.ACTION_LOGP]
            # That is the density of the action before clipping.
            for index, leaf in enumerate(layout.flatten(rows[SampleBatch.ACTIONS])):
                if hasattr(layout.leaves[index], "low"):
                    infos[f"{_UNCLIPPED}_{index}"] = leaf
        if rows[STEP][0] or not rows[SampleBatch.DONES][-1]:
            infos[_IS_PARTIAL] = np.ones(rows.count, bool)
        truncations = rows[SampleBatch.TRUNCATEDS].copy()
        truncations[-1] |= not rows[SampleBatch.TERMINATEDS][-1]
        first = take_rows(rows[SampleBatch.OBS], slice(1))
        return _minari("data_collector.episode_buffer").EpisodeBuffer(
            observations=concat_columns([first, rows[SampleBatch.NEXT_OBS]]),
            actions=actions,
            rewards=rows[SampleBatch.REWARDS],
            terminations=rows[SampleBatch.TERMINATEDS],
            truncations=truncations,
            infos={key: np.concatenate([np.zeros_like(x[:1]), x]) for key, x in infos.items()},
        )


def _numbers_in(infos: Any) -> dict[str, np.ndarray]:
    """Returns the entries that are numbers of one shape in every info, which is all HDF5 takes."""
    columns = {}
    for key in (key for key in infos[0] if isinstance(key, str) and "/" not in key):
        values = [info.get(key) for info in infos]
        if all(isinstance(x, int | float | np.number | np.bool_ | np.ndarray) for x in values):
            is_regular = len({np.shape(x) for x in values}) == 1
            if is_regular and (column := np.array(values)).dtype.kind in "biuf":
                columns[key] = column
    return columns
