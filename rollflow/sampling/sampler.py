"""The sampling loop, for environments with one agent or many."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollflow.batches import Batch
from rollflow.core import interruption
from rollflow.core.seeding import derive_seed
from rollflow.envs.external import ExternalEnvs
from rollflow.envs.multi_agent import AgentEnvs
from rollflow.envs.snapshots import CannotResume
from rollflow.envs.vector import Envs, NativeEnvs
from rollflow.sampling.episode_tracker import EpisodeTracker
from rollflow.sampling.external_collector import ExternalCollector
from rollflow.sampling.multi_agent_collector import MultiAgentCollector
from rollflow.sampling.postprocessing import postprocess
from rollflow.sampling.tensor_collector import TensorCollector
from rollflow.sampling.vector_collector import VectorCollector


class Sampler:
    """Samples and postprocesses a worker's batches, in fragments of `length` steps.

    Its collector steps the environments and stores the rows. Both kinds have `is_running`,
    `clear`, `reset`, `collect`, `check_memory`, `take_rows`, `get_state` and `set_state`.
    `follows_episodes` says whether any user code is given an `Episode`.
    """

    def __init__(
        self,
        envs: Envs | AgentEnvs,
        worker: Any,
        length: int,
        seed: int | None,
        restart_count: int,
        follows_episodes: bool,
    ) -> None:
        self.envs = envs
        self.episodes = EpisodeTracker(envs.num_envs, worker.worker_index, restart_count)
        with_one_agent = TensorCollector if isinstance(envs, NativeEnvs) else VectorCollector
        self.collector: VectorCollector | MultiAgentCollector
        if isinstance(envs, ExternalEnvs):
            self.collector = ExternalCollector(
                envs, worker, self.episodes, follows_episodes, length
            )
        elif isinstance(envs, AgentEnvs):
            self.collector = MultiAgentCollector(envs, worker, self.episodes, follows_episodes)
        else:
            self.collector = with_one_agent(envs, worker, self.episodes, follows_episodes, length)
        self._worker = worker
        self._length = length
        self._whole_episodes = worker.config["batch_mode"] == "complete_episodes"
        self._seed = self._next_seed = seed

    def sample(self, on_rows: Callable[[Batch], None] | None = None) -> Batch:
        """Returns the next batch. After an error, all environments start new episodes.

        `on_rows` is given it before it is postprocessed.
        """
        collector = self.collector
        try:
            if not collector.is_running:
                seed, self._next_seed = self._next_seed, None
                self.episodes.abandon()
                collector.reset(seed)
            enough = self.episodes.finished_steps + self._length * self.envs.num_envs
            collector.collect(self._steps())
            while self._whole_episodes and self.episodes.finished_steps < enough:
                if collector.is_idle:
                    break
                collector.check_memory()
                collector.collect(self._steps())
            batch, owners = collector.take_rows(self._whole_episodes)
            if on_rows is not None:
                on_rows(batch)
            return postprocess(self._worker, batch, owners) if batch.count else batch
        except BaseException:
            collector.clear()
            raise

    def restart(self, seed: int | None) -> None:
        """Has the next batch start new episodes, from a reset with this seed."""
        self.collector.clear()
        self._next_seed = seed

    def _steps(self) -> Iterator[int]:
        """Counts a fragment's steps. Raises `CutShort` between two, if the run is interrupted."""
        for step in range(self._length):
            if interruption.requested.is_set():
                raise interruption.CutShort
            yield step

    def get_state(self) -> dict[str, Any]:
        """Returns what is needed to continue the episodes under way."""
        own = {"envs": self.envs.get_state(), "episodes": self.episodes.get_state()}
        return own | self.collector.get_state()

    def set_state(self, state: Mapping[str, Any]) -> str | None:
        """Restores `state`. Returns the reason, if its episodes have to start afresh."""
        self.episodes.set_state(state["episodes"])
        self.collector.clear()
        reason = self._resume(state)
        if reason is None and self.collector.is_running:
            self._next_seed = None
            return None
        self.collector.clear()
        # Not the first seed again, or the run would repeat its first episodes.
        episodes = int(state["episodes"]["numbers"].sum())
        self._next_seed = derive_seed(self._seed, "resumed", episodes) if episodes else self._seed
        return reason

    def _resume(self, state: Mapping[str, Any]) -> str | None:
        has_many_agents = isinstance(self.envs, AgentEnvs)
        if ("tables" in state) != has_many_agents:
            return "they now have many agents" if has_many_agents else "they now have one agent"
        if len(state["episodes"]["numbers"]) != self.envs.num_envs:
            return "their number has changed"
        reason = self.collector.set_state(state)
        if not isinstance(state["envs"], dict):  # It holds the reason why they cannot be used.
            return state["envs"]
        try:
            self.envs.set_state(state["envs"])
        except CannotResume as error:
            reason = str(error)
        return reason if self.collector.is_running else None
