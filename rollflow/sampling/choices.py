"""What one policy chose for its agents, and how that becomes its batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.batches.columns import non_finite_rows, take_rows
from rollflow.core.errors import NonFiniteError
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.envs.multi_agent import AgentID
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.envs.vector import Leaves
from rollflow.learning.sequences import stacked_states
from rollflow.models.features import check_something_is_legal
from rollflow.policies import Policy
from rollflow.policies.acting import FragmentActor
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.sampling.agents import Agent, MultiAgentEpisode
from rollflow.sampling.extras import Extras, copied_extras, joined_extras
from rollflow.sampling.fragment import cast_actions
from rollflow.sampling.recurrent_state import state_at

AgentRef = tuple[MultiAgentEpisode, Agent]

# Of agents that are not playing now. Ids may be new for ever.
_MOST_IDLE_RETURNS = 10_000


class PolicyCollector:
    """A table with a row per action, in the order of choosing. Agents know their rows' places."""

    def __init__(self, policy: Policy, worker_index: int) -> None:
        self.policy = policy
        self._worker_index = worker_index
        self.table: dict[str, Nest] = {}
        self.running_returns: dict[tuple[int, AgentID], float] = {}
        """The discounted returns that scale rewards, by environment and agent, stalest first."""
        self._actor: FragmentActor | None = None
        self._calls: list[tuple[Leaves, Leaves, Extras]] = []
        self._finished: list[SampleBatch] = []
        self._size = 0
        self._initial = tuple(np.asarray(part) for part in policy.get_initial_state())

    def reset(self, table: dict[str, Nest]) -> None:
        self.table, self._actor, self._calls, self._finished = table, None, [], []
        self._size = len(table.get(SampleBatch.WEIGHTS_VERSION, ()))

    def choose(self, seats: Sequence[AgentRef]) -> Sequence[Any]:
        """One call of the policy. Opens a row for each agent, and gives the actions to take."""
        policy, count = self.policy, len(seats)
        observations, layout = policy.observation_layout, policy.action_layout
        if self._actor is None:
            self._actor = policy.fragment_actor(policy.config["explore"])
        obs = self._latest_obs(seats)
        # Copies, since a policy may change what it is given, or reuse what it returns.
        given = observations.unflatten([leaf.copy() for leaf in obs])
        states: dict[str, np.ndarray] = {}
        if self._initial:
            actions, extras, states = self._step_with_memory(given, [agent for _, agent in seats])
        else:
            actions, extras = self._actor.step(given)
        chosen = [leaf.copy() for leaf in cast_actions(layout, actions, count)]
        extras = copied_extras(extras, count)
        if not isinstance(policy, GradientPolicy):
            layout.check_choices(chosen)
        self._check_finite("The policy", layout, chosen, seats)
        if SampleBatch.ACTION_DIST_INPUTS in extras and has_action_mask(observations.space):
            check_something_is_legal(extras[SampleBatch.ACTION_DIST_INPUTS], layout)
        self._calls.append((obs, chosen, extras | states))
        for row, (_, agent) in enumerate(seats, self._size):
            agent.act(row)
        self._size += count
        if isinstance(layout.space, spaces.Discrete):
            return chosen[0].tolist()
        clipped = layout.clipped(policy.action_scaling.rescaled(chosen))
        return [layout.row(clipped, index) for index in range(count)]

    def _states_of(self, agents: Sequence[Agent]) -> list[np.ndarray]:
        shapes = [part.shape for part in self._initial]
        own = (a.memory if [*map(np.shape, a.memory)] == shapes else self._initial for a in agents)
        rewards = [agent.last_reward for agent in agents]
        return self.policy.state_with_rewards(stacked_states(list(own)), rewards)

    def _step_with_memory(self, obs: Nest, agents: Sequence[Agent]) -> tuple[Nest, Any, Any]:
        """Every row keeps its state for now, since any may turn out to be the first of a batch."""
        before, rows = self._states_of(agents), range(len(agents))
        column = np.fromiter((state_at(before, row) for row in rows), object)
        actions, after, extras = self.policy.compute_raw_actions(
            obs, before, self.policy.config["explore"]
        )
        for row, agent in enumerate(agents):
            agent.memory = state_at(after, row)
        return actions, extras, {SampleBatch.STATE_IN: column}

    def _stored_states(self, agents: Sequence[Agent], before: np.ndarray) -> dict[str, np.ndarray]:
        steps = np.concatenate([np.arange(agent.closed_rows) for agent in agents])
        before[steps % self.policy.config["model"]["max_seq_len"] > 0] = None
        after, now, last = np.full(len(before), None), self._states_of(agents), -1
        for index, agent in enumerate(agents):
            last += agent.closed_rows
            if agent.is_open:
                after[last] = self.table[SampleBatch.STATE_IN][agent.rows[-1]]
            elif not agent.terminated:
                after[last] = state_at(now, index)
        return {SampleBatch.STATE_IN: before, SampleBatch.STATE_OUT: after}

    def _latest_obs(self, seats: Sequence[AgentRef]) -> Leaves:
        obs = _joined([agent.obs for _, agent in seats])
        self._check_finite("The environment", self.policy.observation_layout, obs, seats)
        return obs

    def _check_finite(
        self, source: str, layout: SpaceLayout, arrays: Leaves, seats: Sequence[AgentRef]
    ) -> None:
        for name, array in zip(layout.names, arrays, strict=True):
            if len(rows := non_finite_rows(array)):
                episode, agent = seats[rows[0]]
                raise NonFiniteError(
                    f"{source} gave a NaN or an infinity in {name!r} (worker {self._worker_index}, "
                    f"environment {episode.env_index}, agent {agent.agent_id!r})."
                )

    def finish(self) -> None:
        """Completes the new rows' extras, open or not, while the weights are those that chose."""
        if self._actor is None:
            return
        policy, (obs, actions, extras) = self.policy, zip(*self._calls, strict=True)
        policy.observation_layout.check_categories(all_obs := _joined(obs))
        policy.action_layout.check_choices(all_actions := _joined(actions))
        new = SampleBatch(
            {
                SampleBatch.OBS: policy.observation_layout.unflatten(all_obs),
                SampleBatch.ACTIONS: policy.action_layout.unflatten(all_actions),
                SampleBatch.WEIGHTS_VERSION: np.full(len(all_obs[0]), policy.weights_version),
                **joined_extras(extras, np.concatenate),
            }
        )
        new.update({} if self._initial else self._actor.finish(new))
        policy.normalizers.record_observations(new[SampleBatch.OBS])
        self._finished.append(new)
        self._actor, self._calls = None, []

    def update_table(self) -> None:
        """Adds the finished rows, all at once however many fragments an episode has taken."""
        self.reset(dict(SampleBatch.concat_samples([SampleBatch(self.table), *self._finished])))

    def keep_rows_of(self, agents: Sequence[Agent]) -> None:
        kept: list[int] = []
        for agent in agents:
            first = len(kept)
            kept += agent.rows
            agent.rows = list(range(first, len(kept)))
        self.reset(self._take(kept) if kept else {})

    def _take(self, rows: list[int]) -> dict[str, Nest]:
        indices = np.array(rows)
        return {name: take_rows(column, indices) for name, column in self.table.items()}

    def batch_of(self, seats: Sequence[AgentRef]) -> SampleBatch:
        """A segment for each agent's closed rows."""
        agents = [agent for _, agent in seats]
        lengths = np.array([agent.closed_rows for agent in agents])
        last_rows = np.cumsum(lengths) - 1
        columns = self._take([row for a in agents for row in a.rows[: a.closed_rows]])
        rewards = self._rewards_to_learn_from(agents)

        def at_ends(flags: Any) -> np.ndarray:
            column = np.zeros(len(rewards), bool)
            column[last_rows] = flags
            return column

        columns |= {
            SampleBatch.REWARDS: rewards,
            SampleBatch.TERMINATEDS: at_ends([agent.terminated for agent in agents]),
            SampleBatch.TRUNCATEDS: at_ends([agent.truncated for agent in agents]),
            SampleBatch.DONES: at_ends([agent.has_left for agent in agents]),
            SampleBatch.SEGMENT_END: at_ends(True),
            SampleBatch.EPS_ID: np.repeat([e.episode_id for e, _ in seats], lengths),
            SampleBatch.ENV_ID: np.repeat([e.env_index for e, _ in seats], lengths).astype(
                np.int32
            ),
            SampleBatch.AGENT_INDEX: np.repeat([a.index for a in agents], lengths).astype(np.int32),
            SampleBatch.WORKER_INDEX: np.full(len(rewards), self._worker_index, np.int32),
        }
        if self._initial:
            columns |= self._stored_states(agents, columns[SampleBatch.STATE_IN])
        wanted = self.policy.config["extra_columns"]
        if self.policy.summed_infos or SampleBatch.INFOS in wanted:
            columns[SampleBatch.INFOS] = np.fromiter((i for a in agents for i in a.infos), object)
        for name in (SampleBatch.ACTIONS, SampleBatch.REWARDS):
            if f"prev_{name}" in wanted and f"prev_{name}" not in columns:
                columns[f"prev_{name}"] = _delayed(name, columns[name], agents, last_rows)
        layout = self.policy.observation_layout
        layout.check_categories(final_obs := self._latest_obs(seats))
        return SampleBatch(columns, final_obs=layout.unflatten(final_obs))

    def scale_rewards(self, seats: Sequence[AgentRef]) -> None:
        """Scales the rewards of the rows that have closed since the last call."""
        new = [agent.rewards[len(agent.scaled_rewards) : agent.closed_rows] for _, agent in seats]
        if not any(new):
            return
        rewards = self._clipped(np.concatenate(new))
        gamma, each, returns = self.policy.config["gamma"], iter(rewards.tolist()), []
        for (episode, agent), own in zip(seats, new, strict=True):
            # As with one agent, the return runs on from one episode into the next.
            running = self.running_returns.pop((episode.env_index, agent.agent_id), 0.0)
            for reward in itertools.islice(each, len(own)):
                running = gamma * running + reward
                returns.append(running)
            self.running_returns[episode.env_index, agent.agent_id] = running
        surplus = max(len(self.running_returns) - len(seats) - _MOST_IDLE_RETURNS, 0)
        for key in list(itertools.islice(self.running_returns, surplus)):
            del self.running_returns[key]
        scaled = iter(self.policy.normalizers.scale_rewards(rewards, np.array(returns)).tolist())
        for (_, agent), own in zip(seats, new, strict=True):
            agent.scaled_rewards += itertools.islice(scaled, len(own))

    def _rewards_to_learn_from(self, agents: Sequence[Agent]) -> np.ndarray:
        if self.policy.normalizers.scales_rewards:
            return np.array([r for agent in agents for r in agent.scaled_rewards], np.float32)
        rewards = np.array([r for agent in agents for r in agent.rewards[: agent.closed_rows]])
        return self._clipped(rewards).astype(np.float32)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        if clip := self.policy.config["clip_rewards"]:
            return np.sign(rewards) if clip is True else rewards.clip(-clip, clip)
        return rewards


def _joined(parts: Sequence[Leaves]) -> Leaves:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _delayed(name: str, column: Nest, agents: Sequence[Agent], last_rows: np.ndarray) -> Nest:
    """The column one move late, with zeros before each agent's first."""
    late = map_leaves(lambda leaf: np.roll(leaf, 1, axis=0), column)
    for agent, last in zip(agents, last_rows.tolist(), strict=True):
        before = agent.previous.get(name)
        for index, leaf in enumerate(leaves(late)):
            leaf[last + 1 - agent.closed_rows] = 0 if before is None else before[index]
        agent.previous[name] = [leaf[last].copy() for leaf in leaves(column)]
    return late
