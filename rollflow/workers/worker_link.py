"""What travels with a rollout worker's requests and answers, besides its items."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rollflow.core.ray_runtime import ray_is_running
from rollflow.core.settings import Config
from rollflow.dataflow.messages import Message, Outbox, Posted, numbered
from rollflow.dataflow.metrics import RUNNING
from rollflow.sampling.episodes import FinishedEpisodes, joined_episodes
from rollflow.workers.health import RestartingLink
from rollflow.workers.policy_holder import Report


class WorkerLink(RestartingLink):
    """Holds messages for a worker's next request, and takes the report in each of its answers.

    `on_statistics` is given the reports' statistics. Their episodes wait in `episodes`.
    """

    takes_reports = True

    def __init__(
        self,
        actor: Any,
        index: int,
        settings: Config,
        reinitialize: Callable[[Any, int], None],
        on_statistics: Callable[[Any], None],
    ) -> None:
        super().__init__(actor, f"Worker {index}", settings, reinitialize)
        self.on_statistics = on_statistics
        self.episodes = FinishedEpisodes(0, [])
        self.for_aggregator: dict[Hashable, Posted] | None = None
        """The latest message of each key, while an aggregator makes this worker's requests."""
        self._outbox = Outbox(actor)
        self._readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reported_at = -math.inf

    def add_reader(self, reader: Any) -> None:
        self._readers.add(reader)

    def remove_reader(self, reader: Any) -> None:
        self._readers.discard(reader)
        if not self._readers and ray_is_running():
            self._outbox.flush()

    def post(self, actor: Any, message: Message, key: Hashable = None) -> None:
        self._outbox.add(posted := numbered(message, key))
        is_relayed = self.for_aggregator is not None and key is not None
        if is_relayed:
            self.for_aggregator[key] = posted  # type: ignore[index]
        has_a_request_coming = is_relayed or (self.for_aggregator is None and self._readers)
        if not has_a_request_coming or RUNNING.get() is None:
            self._outbox.flush()

    def take_messages(self) -> Sequence[Posted]:
        return self._outbox.take()

    def reported(self, report: Report | None, asked_at: float) -> None:
        self._reported_at = asked_at
        if report is not None:
            if report.episodes.total:
                self.episodes = joined_episodes([self.episodes, report.episodes])
            self.on_statistics(report.statistics)

    def may_have_more_to_report(self) -> bool:
        """Whether a call from outside the plan may have made it sample since its last report."""
        return not self._outbox.sees_calls or self._outbox.called_at >= self._reported_at

    def take_episodes(self) -> FinishedEpisodes:
        episodes, self.episodes = self.episodes, FinishedEpisodes(0, [])
        return episodes

    def least_shared_bytes(self) -> float:
        return super().least_shared_bytes() if self.for_aggregator is None else math.inf

    def _go_down(self, what: str, cause: Exception) -> None:
        self._outbox.take()  # They were meant for the worker as it was.
        if self.for_aggregator:
            self.for_aggregator.clear()
        super()._go_down(what, cause)
