"""RLlib 1.x's readers and writers of logged batches, and `input` as a function that makes one."""

import random
import sys
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

from rollflow.batches import DEFAULT_POLICY_ID, MultiAgentBatch, per_policy
from rollflow.core.ray_compat import find_input_in_tunes_registry
from rollflow.core.settings import Config
from rollflow.offline import json_format
from rollflow.offline.reading import Dataset, Reader
from rollflow.offline.trajectories import DatasetError, Trajectory
from rollflow.rllib.sample_batch import SampleBatch

_READ = (
    SampleBatch.OBS,
    SampleBatch.NEXT_OBS,
    SampleBatch.ACTIONS,
    SampleBatch.REWARDS,
    SampleBatch.TERMINATEDS,
    SampleBatch.ACTION_LOGP,
    SampleBatch.INFOS,
)


class IOContext:
    """What a function that is given as `input` gets."""

    def __init__(
        self,
        log_dir: str | None = None,
        config: Config | None = None,
        worker_index: int = 0,
        worker: Any = None,
    ) -> None:
        self.log_dir, self.config = log_dir or ".", config or {}
        self.worker_index, self.worker = worker_index, worker
        self.input_config = self.config.get("input_config", {})


class InputReader:
    """The base of a user's readers. A subclass defines `next()`, which returns a batch."""


class JsonReader(InputReader):
    """Reads files, folders or patterns without end, a trajectory at a time."""

    def __init__(self, inputs: Any, ioctx: IOContext | None = None) -> None:
        self.ioctx, self._inputs = ioctx or IOContext(), inputs
        self._reader: Reader | None = None

    def next(self) -> Any:
        """Returns the next trajectory's batch."""
        if self._reader is None:
            seed = (self.ioctx.config.get("seed") or 0) + self.ioctx.worker_index
            self._reader = Reader(Dataset(self._inputs), seed)
        name, rows, _, _, may_be_normalized = self._reader.next()
        batch: Any = SampleBatch(rows)
        batch.may_be_normalized = may_be_normalized
        return batch if name is None else MultiAgentBatch({name: batch}, batch.count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}


class ShuffledInput(InputReader):
    """Gives the batches of `child` in a random order, from a pool of `n`."""

    def __init__(self, child: Any, n: int = 0) -> None:
        self.child, self.n = child, n
        self._pool: list[Any] = []

    def next(self) -> Any:
        """Returns a batch from the pool."""
        self._pool += [self.child.next() for _ in range(max(self.n, 1) - len(self._pool))]
        return self._pool.pop(random.randrange(len(self._pool)))


class JsonWriter:
    """Writes batches to new files in the folder `path`."""

    def __init__(
        self, path: str, ioctx: Any = None, max_file_size: int = 2**26, compress_columns: Any = ()
    ) -> None:
        index = ioctx.worker_index if ioctx else 0
        self._writer = json_format.JsonWriter(Path(path).expanduser(), index, max_file_size)

    def write(self, sample_batch: Any) -> None:
        """Writes one batch, whose actions are in the environment's units."""
        is_lone = not isinstance(sample_batch, MultiAgentBatch)
        each = {None if is_lone else name: rows for name, rows in per_policy(sample_batch).items()}
        self._writer.write(each, sample_batch.count)


def input_creator(source: Any) -> Any:
    """Returns the function of an `IOContext` that `input` is or names, or None."""
    if isinstance(source, str) and source != "sampler" and "ray.tune.registry" in sys.modules:
        return find_input_in_tunes_registry(source)
    return source if callable(source) else None


class Trajectories:
    """Shows a user's reader as one of Rollflow's."""

    def __init__(self, reader: Any) -> None:
        self._reader, self.dataset, self.name = reader, self, type(reader).__name__
        self._ready: deque[Trajectory] = deque()

    def next(self) -> Trajectory:
        while not self._ready:
            for name, rows in per_policy(self._reader.next()).items():
                normalized = getattr(rows, "may_be_normalized", None) is not False
                for part in SampleBatch(rows).split_by_segment():
                    truncated = part[SampleBatch.DONES] & ~part[SampleBatch.TERMINATEDS]
                    columns = {key: part[key] for key in _READ if key in part}
                    batch = SampleBatch(columns, truncateds=truncated)
                    policy_id = None if name == DEFAULT_POLICY_ID else name
                    self._ready.append(Trajectory(policy_id, batch, False, self.name, normalized))
        return self._ready.popleft()

    def on_damage(self, origin: str, error: Exception) -> NoReturn:
        raise DatasetError(f"A batch from {origin} does not fit the policy: {error}.")
