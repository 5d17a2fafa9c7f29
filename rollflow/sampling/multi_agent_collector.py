"""Collecting rows from environments with many agents, with one call of each policy a step."""

from collections.abc import Iterable, Mapping
from typing import Any

from rollflow.batches import Batch, MultiAgentBatch
from rollflow.core.errors import ConfigError
from rollflow.core.seeding import derive_seed
from rollflow.envs.multi_agent import AgentEnvs, AgentID
from rollflow.sampling.agent_mapping import AgentPolicyMapper
from rollflow.sampling.agents import AgentRef
from rollflow.sampling.callbacks import call_episode_hook
from rollflow.sampling.checks import IN_AN_ENVIRONMENT
from rollflow.sampling.episode_tracker import EpisodeTracker
from rollflow.sampling.episodes import MultiAgentEpisode
from rollflow.sampling.multi_agent_episode import EpisodeCollector
from rollflow.sampling.multi_agent_rows import PolicyCollector
from rollflow.sampling.postprocessing import Owners
from rollflow.sampling.whole_episodes import LONG_EPISODE, check_unfinished_fit


class MultiAgentCollector:
    """Steps each environment in turn, and stores rows by agent.

    An `EpisodeCollector` follows each episode's agents and rewards. A `PolicyCollector` chooses
    and stores each policy's actions.
    """

    is_idle = False
    """Whether the last fragment ended early, for want of anything to sample."""

    def __init__(
        self, envs: AgentEnvs, worker: Any, episodes: EpisodeTracker, follows_episodes: bool
    ) -> None:
        self._envs, self._worker, self._episodes = envs, worker, episodes
        self._mapper = AgentPolicyMapper(envs, worker, copies=follows_episodes)
        self._running: list[EpisodeCollector] = []
        self._ended: list[EpisodeCollector] = []
        self._policies: dict[str, PolicyCollector] = {}

    def _rows_of(self, name: str) -> PolicyCollector:
        """Returns a policy's collector, which is made when the policy first acts."""
        policy = self._worker.policy_map[name]
        if name not in self._policies:
            self._policies[name] = PolicyCollector(policy, self._worker.worker_index)
        return self._policies[name]

    def policies_in_use(self) -> set[str]:
        """Returns the ids of the policies that play in the episodes under way."""
        return {name for collector in self._running for name in collector.policy_ids}

    def follow_policies(self) -> None:
        """Lets go of the policies that the worker has dropped, and takes up any it has replaced."""
        policies, in_use = self._worker.policy_map, self.policies_in_use()
        for name, old in list(self._policies.items()):
            if not (name in policies or (name in in_use and policies.has(name))):
                del self._policies[name]
            elif old.policy is not policies[name]:
                del self._policies[name]
                self._rows_of(name).set_table(old.get_table())

    def clear(self) -> None:
        """Drops the episodes under way."""
        self._running, self._ended = [], []
        for policy in self._policies.values():
            policy.set_table({})

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def reset(self, seed: int | None) -> None:
        """Starts an episode in each environment."""
        indices = range(self._envs.num_envs)
        self._running = [self._start(index, derive_seed(seed, "env", index)) for index in indices]

    def _start(self, index: int, seed: int | None) -> EpisodeCollector:
        envs, worker = self._envs, self._worker
        turn = envs.each[index].reset(seed)
        if turn.over:
            raise ConfigError(f"{envs.members[index]} has no agents after its reset.")
        episode_id = int(self._episodes.current_ids()[index])
        collector = EpisodeCollector(self._mapper, MultiAgentEpisode(episode_id, index, {}))
        collector.update_episode(turn)
        call_episode_hook(worker.hooks.episode_start, collector.episode, envs, worker)
        collector.update_agents(turn)
        return collector

    def collect(self, step_numbers: Iterable[int]) -> None:
        """Samples a fragment, and holds its rows for `take_rows`."""
        self._finish_fragment([collector for _ in step_numbers for collector in self._step()])

    def _finish_fragment(self, ended: list[EpisodeCollector]) -> None:
        self._ended += ended
        for name, agents in self._agents_with_rows(ended + self._running).items():
            self._policies[name].finish_fragment(agents)

    def _step(self) -> list[EpisodeCollector]:
        """Steps every environment. Returns the episodes that ended, and starts new ones."""
        envs, worker, hooks = self._envs, self._worker, self._worker.hooks
        ended = []
        for index, actions in enumerate(self._compute_actions()):
            collector = self._running[index]
            collector.episode.last_action.update(self._mapper.copy(actions))
            try:
                turn = envs.each[index].step(actions)
            except Exception as error:
                error.add_note(f"{IN_AN_ENVIRONMENT} ({collector.place(steps_ahead=1)})")
                raise
            collector.episode.length += 1
            collector.unsent_steps += 1
            collector.update_episode(turn)
            collector.update_agents(turn)
            call_episode_hook(hooks.episode_step, collector.episode, envs, worker)
            if turn.over:
                call_episode_hook(hooks.episode_end, collector.episode, envs, worker)
                self._episodes.add_finished(collector.summary())
                ended.append(collector)
                self._running[index] = self._start(index, None)
        return ended

    def _compute_actions(self) -> list[dict[AgentID, Any]]:
        waiting: dict[str, list[AgentRef]] = {}
        for collector in self._running:
            for agent in collector.acting:
                waiting.setdefault(agent.policy_id, []).append((collector.episode, agent))
        # In the order of the observations, which some environments rely on.
        actions = [dict.fromkeys(agent.agent_id for agent in c.acting) for c in self._running]
        for name, agents in waiting.items():
            chosen = self._rows_of(name).compute_actions(agents)
            for (episode, agent), action in zip(agents, chosen, strict=True):
                actions[episode.env_index][agent.agent_id] = action
        return actions

    def _agents_with_rows(self, collectors: list[EpisodeCollector]) -> dict[str, list[AgentRef]]:
        """Returns each policy's agents that have closed rows, by environment and then time."""
        # Not in the order in which they first acted, which a restore would change.
        names = *self._worker.policy_map, *sorted(self._policies)
        found: dict[str, list[AgentRef]] = {name: [] for name in names if name in self._policies}
        for collector in sorted(collectors, key=lambda one: one.episode.env_index):
            for agent in collector.agents:
                if agent.closed_rows:
                    found[agent.policy_id].append((collector.episode, agent))
        return found

    def check_memory(self) -> None:
        """Warns of a very long episode, and raises if the rows held back outgrow the memory."""
        if any(collector.unsent_steps >= LONG_EPISODE for collector in self._running):
            check_unfinished_fit(sum(policy.obs_bytes() for policy in self._policies.values()))

    def take_rows(self, whole_episodes: bool) -> tuple[Batch, Owners]:
        """Hands out the closed rows, or with `whole_episodes` those of finished episodes."""
        sent = self._ended if whole_episodes else self._ended + self._running
        by_policy = {name: refs for name, refs in self._agents_with_rows(sent).items() if refs}
        batches = {name: self._policies[name].batch_of(refs) for name, refs in by_policy.items()}
        batch = MultiAgentBatch(batches, sum(collector.unsent_steps for collector in sent))
        owners: Owners = {
            (episode.episode_id, agent.index): (episode, agent.agent_id)
            for refs in by_policy.values()
            for episode, agent in refs
        }
        for collector in sent:
            collector.drop_closed_rows()
        self._ended = []
        remaining = [agent for collector in self._running for agent in collector.agents]
        for name, policy in self._policies.items():
            policy.keep_rows_of([agent for agent in remaining if agent.policy_id == name])
        return batch, owners

    def get_state(self) -> dict[str, Any]:
        return {
            "running": [collector.get_state() for collector in self._running],
            "tables": {name: policy.get_table() for name, policy in self._policies.items()},
            "agents_returns": {
                name: [(*key, value) for key, value in policy.scaler.returns.items()]
                for name, policy in self._policies.items()
            },
        }

    def set_state(self, state: Mapping[str, Any]) -> str | None:
        """Restores `state`. Returns the reason, if its episodes cannot go on."""
        self._running = [EpisodeCollector.from_state(self._mapper, one) for one in state["running"]]
        self._policies, policies = {}, self._worker.policy_map
        for name in filter(policies.has, state["tables"]):
            (policy := self._rows_of(name)).set_table(state["tables"][name])
            # An older state has one return for all of a policy's agents, which suits none of them.
            saved = state.get("agents_returns", {}).get(name, ())
            policy.scaler.returns = {(env, agent): value for env, agent, value in saved}
        gone = sorted(name for name in self.policies_in_use() if not policies.has(name))
        return f"the policy {gone[0]!r} played in them" if gone else None
