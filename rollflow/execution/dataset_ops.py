"""Operators that read logged data into a plan, and write a plan's batches as logged data."""

import os
from typing import Any

from rollflow.batches import Batch
from rollflow.batches.sample_batch import from_rllib
from rollflow.core.errors import check_count
from rollflow.core.settings import refuse_unknown_keys
from rollflow.dataflow import LocalIterator
from rollflow.dataflow.stage import Stage
from rollflow.envs import ExternalEnv
from rollflow.execution.common import get_shared_metrics
from rollflow.offline.config import DataConfig
from rollflow.offline.logged_input import LoggedFragments
from rollflow.offline.output import Output
from rollflow.offline.reading import Source
from rollflow.workers import WorkerSet

STEPS_READ_COUNTER = "num_steps_read"


def ReadDataset(
    workers: WorkerSet, source: Source, batch_size: int = 256, **settings: Any
) -> LocalIterator[Batch]:
    """Returns an endless stream of a dataset's steps, in batches like those that workers sample.

    The local policies postprocess each episode. The steps are counted as `num_steps_read`.
    `settings` are `actions_in_input_normalized` and `input_skip_damaged`, or else the config's.
    """
    local, size = workers.local_worker(), check_count("batch_size", batch_size)
    refuse_unknown_keys(settings, ("actions_in_input_normalized", "input_skip_damaged"))
    settings = DataConfig.read(local.data_config | settings)
    return LocalIterator(_Reading(LoggedFragments(local, source, size, settings), local))


class _Reading(Stage):
    has_state = True

    def __init__(self, fragments: LoggedFragments, worker: Any) -> None:
        super().__init__("ReadDataset")
        self._fragments, self._worker = fragments, worker

    def produce(self) -> Batch:
        with self._worker.policies_locked():
            batch = self._fragments.next()
        get_shared_metrics().counters[STEPS_READ_COUNTER] += batch.count
        return batch

    def get_state(self) -> Any:
        return self._fragments.get_state()

    def set_state(self, state: Any) -> None:
        self._fragments.set_state(state)

    def close(self) -> None:
        self._fragments.close()


def _has_external(worker: Any) -> list[bool]:
    return worker.foreach_env(lambda env: isinstance(env, ExternalEnv))


def _always(episode_id: int) -> bool:
    return True


class WriteDataset:
    """Writes each sampled batch to a folder of JSON files or to `minari:<id>`, and passes it on.

    Minari gets an episode when it has ended, and the unfinished ones when the workers stop.
    """

    def __init__(self, workers: WorkerSet, destination: str | os.PathLike[str]) -> None:
        local = workers.local_worker()
        size = local.data_config["output_max_file_size"]
        self._output = Output(destination, local.policy_map, local.worker_index, size)
        local.on_stop(self._output.close)
        # Here it cannot be told which actions a simulator has chosen itself.
        self._not_drawn = _always if any(map(any, workers.foreach_worker(_has_external))) else None

    def __call__(self, batch: Batch) -> Batch:
        self._output.write(from_rllib(batch), self._not_drawn)
        return batch

    def get_state(self) -> dict[str, Any]:
        """Returns how far each unfinished episode has got. What was written stays written."""
        return {"steps": self._output.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self._output.set_state(state["steps"])
