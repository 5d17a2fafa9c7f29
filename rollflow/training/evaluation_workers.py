"""Evaluation on actors of its own, which can play while training goes on."""

import contextlib
import time
from collections.abc import Sequence

from rollflow.core.settings import Config
from rollflow.dataflow.messages import MessageReceiver
from rollflow.dataflow.waiting import LOST, SECONDS_BETWEEN_TIMEOUT_CHECKS, ActorCall, finished_refs
from rollflow.training.evaluation import EvaluationTask, Played
from rollflow.workers.actors import ActorStarter, await_started, reserve, stop_actors
from rollflow.workers.cluster import Bundle
from rollflow.workers.config import RemoteConfig
from rollflow.workers.health import LEAST_STARTING_TIME_S, RestartingLink

_WATCHING = "watching"
_ACTOR_KEYS = ["evaluation_num_workers", "num_workers", "num_cpus_per_worker"]
_ACTOR_KEYS += RemoteConfig.fields_by_key()


class EvaluationWorker(MessageReceiver):
    """The actor. It keeps nothing between evaluations, so a new one can take its place."""

    _active_at: float | None = None

    def _note_progress(self) -> None:
        self._active_at = time.monotonic()

    def seconds_idle(self) -> float | None:
        """Returns None until its first evaluation is set up, for which it imports the framework."""
        return None if self._active_at is None else time.monotonic() - self._active_at

    def play(self, task: EvaluationTask, share: int, shares: int) -> Played:
        return task.share(share, shares).play(on_step=self._note_progress)


class EvaluationWorkers:
    """The `evaluation_num_workers` actors of a run.

    A share of the episodes has its own seed, so the result does not depend on who plays it.
    """

    def __init__(self, config: Config) -> None:
        count, self._settings = config["evaluation_num_workers"], RemoteConfig.read(config)
        self._started_with = [config[key] for key in _ACTOR_KEYS]
        each = Bundle(config["num_cpus_per_worker"], 0)
        options = reserve(count, each, beside=config["num_workers"])
        options["concurrency_groups"] = {_WATCHING: 1}
        restarts = config["recreate_failed_workers"]
        self._starter = ActorStarter(EvaluationWorker, {}, restarts, **options)
        self.actors = [self._starter.start() for _ in range(count)]
        try:
            await_started([actor.apply.remote(id) for actor in self.actors], "evaluation workers")
        except BaseException:
            self.stop()
            raise
        self._links = [
            RestartingLink(actor, f"Evaluation worker {number}", self._settings)
            for number, actor in enumerate(self.actors, start=1)
        ]

    def can_serve(self, config: Config) -> bool:
        """Whether a run with this config can keep these actors."""
        is_alike = [config[key] for key in _ACTOR_KEYS] == self._started_with
        return is_alike and not any(link.has_ended for link in self._links)

    def stop(self) -> None:
        stop_actors(self.actors)

    def start(self, task: EvaluationTask) -> "RunningEvaluation":
        """Has the workers begin on a task, without waiting for them."""
        return RunningEvaluation(task, self._links)


class RunningEvaluation:
    """Deals out a task's shares. That of a worker that fails goes to the next one that is free."""

    def __init__(self, task: EvaluationTask, links: Sequence[RestartingLink]) -> None:
        import ray

        self._task, self._links = ray.put(task), links
        self._shares = min(task.episodes, len(links))
        self._waiting = list(range(self._shares))
        self._playing: dict[RestartingLink, tuple[int, ActorCall]] = {}
        self._played: dict[int, Played] = {}
        self._deal()

    def _deal(self) -> None:
        for link in self._links:
            if self._waiting and link not in self._playing and link.is_up():
                share = self._waiting.pop(0)
                ref = link.actor.play.remote(self._task, share, self._shares)
                self._playing[link] = share, ActorCall(ref, link.restart_count)

    def result(self) -> list[Played]:
        """Waits for every share, and returns them in order."""
        import ray

        while self._waiting or self._playing:
            if not self._playing and self._links[0].seconds_left() <= 0:
                self._links[0].handle_timeout()
            calls = [call for _, call in self._playing.values()]
            if self._waiting:
                calls += [call for link in self._links for call in link.restart_calls()]
            ray.wait([call.ref for call in calls], timeout=SECONDS_BETWEEN_TIMEOUT_CHECKS)
            for link, (share, call) in list(self._playing.items()):
                if finished_refs([call.ref]) or _has_hung(link, call):
                    del self._playing[link]
                    if (played := link.result_of(call)) is LOST:
                        self._waiting.append(share)
                    else:
                        link.delivered()
                        self._played[share] = played
            self._deal()
        return [self._played[share] for share in range(self._shares)]


def _has_hung(link: RestartingLink, call: ActorCall) -> bool:
    """Whether a worker has taken no step for too long. A whole evaluation may take any time."""
    import ray

    if link.seconds_left(call.asked_at) <= 0:
        asked = link.actor.seconds_idle.options(concurrency_group=_WATCHING).remote()
        with contextlib.suppress(ray.exceptions.RayError):
            idle = ray.get(asked, timeout=link.settings["worker_timeout_s"])
            if idle is not None or time.monotonic() < call.asked_at + LEAST_STARTING_TIME_S:
                link.was_active(seconds_ago=idle or 0)
    return link.seconds_left(call.asked_at) <= 0
