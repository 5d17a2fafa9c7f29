"""A trainer's part in `record_order` and `replay_order`."""

import contextlib
import zlib
from collections.abc import Iterator

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config
from rollflow.dataflow.answer_order import AnswerOrder, OrderRecorder, OrderReplayer, following
from rollflow.dataflow.links import link_of
from rollflow.workers import WorkerSet

_KEYS = ("record_order", "replay_order")


def check_config(config: Config) -> None:
    """Refuses to record or replay a run that no seed could repeat."""
    for key in _KEYS:
        if config[key] and config["seed"] is None:
            raise ConfigError(f"{key!r} needs a 'seed', or no run could be repeated.")


class RunOrder:
    """The recording that a run writes or follows, if its config names one."""

    def __init__(self) -> None:
        self._order = AnswerOrder()
        self._files: dict[str, str] = {}
        self._restarts: int | None = None
        """How often the workers had failed when the last iteration ended."""

    def open(self, workers: WorkerSet, config: Config) -> None:
        """Opens the config's file. A plan that is built again goes on with the same one."""
        files = {key: config[key] for key in _KEYS if config[key]}
        _check_plan(workers, files)
        if files != self._files:
            self.close()
            run = f"seed={config['seed']} num_workers={config['num_workers']}"
            for key, path in files.items():
                self._order = (OrderRecorder if key == "record_order" else OrderReplayer)(path, run)
            self._files = files

    def close(self) -> None:
        self._order.close()
        self._order, self._files, self._restarts = AnswerOrder(), {}, None

    @contextlib.contextmanager
    def iteration(self, workers: WorkerSet) -> Iterator[None]:
        """Wraps one pull of the plan."""
        if self._files and self._restarts is None:
            self._order.check("weights", lambda: _weights_checksum(workers))
        elif self._files and _restarts(workers) > (self._restarts or 0):
            self._order.close("A worker has failed")
        with following(self._order):
            yield
        if self._files:
            _check_plan(workers, self._files)  # A loop makes its parts only once it runs.
            self._restarts = _restarts(workers)
            self._order.check("weights", lambda: _weights_checksum(workers))


def _check_plan(workers: WorkerSet, files: Config) -> None:
    """Refuses a plan in which timing decides more than the driver sees."""
    for key in files:
        if workers.local_worker().learner_threads or workers.aggregators:
            raise ConfigError(
                f"{key!r} does not work with a learner thread or with aggregators, since their "
                "timing is not the order of the workers' answers. A3C, EASGD and ASP have neither."
            )


def _restarts(workers: WorkerSet) -> int:
    return sum(link_of(worker).restart_count for worker in workers.remote_workers())


def _weights_checksum(workers: WorkerSet) -> int:
    checksum = 0
    for packed in workers.local_worker().packed_weights().values():
        checksum = zlib.crc32(packed.buffer.data, checksum)
    return checksum
