"""The methods of a trainer that evaluate its policies."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

from rollflow.core.seeding import derive_seed
from rollflow.core.settings import merged
from rollflow.training.checkpoints.league import config_to_evaluate
from rollflow.training.evaluation import (
    EPISODE_LISTS,
    EvaluationTask,
    Played,
    each_episode,
    state_kept,
    summarize_evaluation,
    without_scores,
)
from rollflow.training.evaluation_workers import EvaluationWorkers, RunningEvaluation
from rollflow.workers import WorkerSet
from rollflow.workers.league import for_actors


class EvaluationMethods:
    """A base of `Trainer`."""

    config: dict[str, Any]
    workers: WorkerSet
    worker_set_class: ClassVar[type[WorkerSet]]
    evaluation_workers: EvaluationWorkers | None = None
    _iteration: int
    _env_creator: Any
    _evaluation: dict[str, Any]
    """The latest evaluation's scores."""
    _apply_assignments: Callable[[], None]
    _check_is_running: Callable[[], None]
    _folder_setting: Callable[[], dict[str, str | None]]

    def _start_evaluation_workers(self) -> None:
        if (running := self.evaluation_workers) and not running.can_serve(self.config):
            running.stop()
            self.evaluation_workers = None
        if self.config["evaluation_num_workers"] and not self.evaluation_workers:
            self.evaluation_workers = EvaluationWorkers(self.config)

    def _evaluation_keys(self, is_due: bool, running: RunningEvaluation | None) -> dict[str, Any]:
        """Returns a result's evaluation keys. Each result has them all, because Tune needs that."""
        measured = without_scores(self._evaluation)
        if is_due:
            scores = self._summarize(running.result()) if running else self.evaluate()["evaluation"]
            scores = {key: value for key, value in scores.items() if key not in EPISODE_LISTS}
            measured = merged(measured, scores)
            total = self._evaluation["episodes_total"] + measured["episodes_this_iter"]
            when = {"training_iteration": self._iteration - bool(running), "episodes_total": total}
            self._evaluation = merged(measured, when)
        return {"evaluation": measured, "latest_evaluation": merged(self._evaluation, {})}

    def evaluate(self, episodes: int | None = None) -> dict[str, Any]:
        """Plays `episodes`, or `evaluation_duration`, episodes without any effect on training.

        Returns `{"evaluation": ...}` with the episode keys of a result, and with each episode's
        return and length in the lists `episode_rewards` and `episode_lengths`.
        """
        self._apply_assignments()
        if self.evaluation_workers is not None:
            shares = self._start_evaluation(episodes).result()
        else:
            with state_kept(self.workers.local_worker().policy_map):
                shares = [self._evaluation_task(episodes, self._env_statistics).play()]
        return {"evaluation": self._summarize(shares) | each_episode(shares)}

    def _evaluation_task(self, episodes: int | None, statistics: Any) -> EvaluationTask:
        episodes = self.config["evaluation_duration"] if episodes is None else episodes
        seed = derive_seed(self.config["seed"], "evaluation", self._iteration)
        local, config = self.workers.local_worker(), config_to_evaluate(self.config, self.workers)
        config |= self._folder_setting()
        local.settle_threads()  # So that a checkpoint saved next has the weights that are scored.
        task = EvaluationTask.of(
            local.policy_map, self._env_creator, config, episodes, seed, statistics
        )
        league: dict[str, Any] = {"snapshots": local.league.snapshots}
        league = (
            for_actors(league) if isinstance(self.evaluation_workers, EvaluationWorkers) else league
        )
        return dataclasses.replace(task, **league, worker_class=self.worker_set_class.worker_class)

    def _start_evaluation(self, episodes: int | None) -> RunningEvaluation:
        assert self.evaluation_workers is not None
        statistics = self._env_statistics()
        return self.evaluation_workers.start(self._evaluation_task(episodes, lambda: statistics))

    def _summarize(self, shares: Sequence[Played]) -> dict[str, Any]:
        return summarize_evaluation(shares, self.workers.local_worker().policy_map)

    def _env_statistics(self) -> list[Any]:
        self._check_is_running()
        return self.workers.foreach_worker(lambda worker: worker.env_statistics())


def not_evaluated(policy_ids: Collection[str]) -> dict[str, Any]:
    """Returns what stands for the latest evaluation before there is one."""
    when = {"training_iteration": math.nan, "episodes_total": 0}
    return summarize_evaluation([], policy_ids) | when
