"""Choosing and storing one policy's actions for many agents, and building its batch."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.envs.vector import Leaves
from rollflow.learning.sequences import stacked_states
from rollflow.policies import Policy
from rollflow.sampling.agents import Agent, AgentRef
from rollflow.sampling.checks import (
    cast_actions,
    check_finite,
    check_legal,
    is_scripted,
    step_context,
)
from rollflow.sampling.columns import (
    ENV_REWARDS,
    complete_policy_columns,
    wanted_previous,
    wants_infos,
)
from rollflow.sampling.episode_ends import agent_end_columns
from rollflow.sampling.extras import Extras, copied_extras, joined_extras
from rollflow.sampling.recurrent_state import shapes_of, state_at
from rollflow.sampling.rewards import RewardScaler, clipped_rewards


class PolicyCollector:
    """A table with a row for each action of one policy, in the order of choosing.

    Each `Agent` holds the numbers of its rows, with their rewards and infos.
    """

    def __init__(self, policy: Policy, worker_index: int) -> None:
        self.policy, self._worker_index = policy, worker_index
        self._initial = tuple(np.asarray(part) for part in policy.get_initial_state())
        self._is_scripted = is_scripted(policy)
        self.scaler = RewardScaler()
        self.set_table({})

    def set_table(self, table: dict[str, Nest]) -> None:
        """Replaces all stored rows."""
        self._fragments = [SampleBatch(table)]
        self._size = self._fragments[0].count
        self._calls: list[tuple[Leaves, Leaves, Extras]] = []
        self._actor: Any = None

    def get_table(self) -> dict[str, Nest]:
        return copy.deepcopy(self._table())

    def _table(self) -> dict[str, Nest]:
        """Returns the stored rows. Fragments are joined late, as an episode may span many."""
        if len(self._fragments) > 1:
            self._fragments = [SampleBatch.concat_samples(self._fragments)]
        return dict(self._fragments[0])

    def obs_bytes(self) -> int:
        return self._size * self.policy.observation_layout.bytes_per_row()

    def compute_actions(self, refs: Sequence[AgentRef], logged: Nest = None) -> Sequence[Any]:
        """Calls the policy once, opens a row for each agent, and returns the agents' actions.

        `logged` are raw actions that have been taken already, in place of the policy's own.
        """
        policy, count = self.policy, len(refs)
        observations, layout = policy.observation_layout, policy.action_layout
        if self._actor is None:
            self._actor = policy.action_sampler(policy.config["explore"])
        obs = self._latest_obs(refs)
        # Copies, since a policy may change what it is given, or reuse what it returns.
        given = observations.unflatten([leaf.copy() for leaf in obs])
        states: Extras = {}
        if self._initial:
            actions, extras, states = self._recurrent_step(given, [a for _, a in refs], logged)
        else:
            actions, extras = self._actor.step(given)
            if logged is not None:
                actions, extras = logged, policy.with_actions(logged, [], extras)[1]
        chosen = [leaf.copy() for leaf in cast_actions(layout, actions, count)]
        extras = copied_extras(extras, count)
        if self._is_scripted:
            layout.check_categories(chosen, binary=True)
        check_finite("The policy", layout.names, chosen, functools.partial(self._place, refs))
        check_legal(observations, layout, extras)
        self._calls.append((obs, chosen, extras | states))
        for row, (_, agent) in enumerate(refs, self._size):
            agent.act(row)
        self._size += count
        if isinstance(layout.space, spaces.Discrete):
            return chosen[0].tolist()
        clipped = layout.clipped(policy.action_scaling.rescaled(chosen))
        return [layout.row(clipped, index) for index in range(count)]

    def _latest_obs(self, refs: Sequence[AgentRef]) -> Leaves:
        obs, names = _joined([a.obs for _, a in refs]), self.policy.observation_layout.names
        check_finite("The environment", names, obs, functools.partial(self._place, refs))
        return obs

    def _place(self, refs: Sequence[AgentRef], row: int) -> str:
        episode, agent = refs[row]
        env, agent_id = episode.env_index, agent.agent_id
        last = episode.last_action.get(agent_id), episode.last_info.get(agent_id)
        context = step_context(episode.episode_id, episode.length, *last)
        return f"worker {self._worker_index}, environment {env}, agent {agent_id!r}, {context}"

    def _states_of(self, agents: Sequence[Agent]) -> list[np.ndarray]:
        shapes = shapes_of(self._initial)
        own = [a.memory if shapes_of(a.memory) == shapes else self._initial for a in agents]
        return self.policy.state_with_rewards(stacked_states(own), [a.last_reward for a in agents])

    def _recurrent_step(
        self, obs: Nest, agents: Sequence[Agent], logged: Nest
    ) -> tuple[Nest, Any, Extras]:
        """Acts, and returns every row's state too, since any row may come to begin a sequence."""
        policy, before = self.policy, self._states_of(agents)
        column = np.fromiter((state_at(before, row) for row in range(len(agents))), object)
        actions, after, extras = policy.compute_raw_actions(obs, before, policy.config["explore"])
        if logged is not None:
            actions, (after, extras) = logged, policy.with_actions(logged, after, extras)
        for row, agent in enumerate(agents):
            agent.memory = state_at(after, row)
        return actions, extras, {SampleBatch.STATE_IN: column}

    def finish_fragment(self, refs: Sequence[AgentRef]) -> None:
        """Completes the fragment's rows, and the rewards of these agents' newly closed rows."""
        if self._calls:
            policy, (obs, actions, extras) = self.policy, zip(*self._calls, strict=True)
            layouts = policy.observation_layout, policy.action_layout
            columns = {
                SampleBatch.OBS: policy.observation_layout.unflatten(_joined(obs)),
                SampleBatch.ACTIONS: policy.action_layout.unflatten(_joined(actions)),
                **joined_extras(extras, np.concatenate),
            }
            actor = None if self._initial else self._actor
            complete_policy_columns(columns, policy, actor, *layouts)
            self._fragments.append(SampleBatch(columns))
            self._actor, self._calls = None, []
        self._scale_new_rewards(refs)

    def _scale_new_rewards(self, refs: Sequence[AgentRef]) -> None:
        new: list[float] = []
        runs = []
        for episode, agent in refs:
            own = agent.rewards[len(agent.scaled_rewards) : agent.closed_rows]
            runs.append(((episode.env_index, agent.agent_id), len(own)))
            new += own
        rewards = clipped_rewards(np.array(new), self.policy.config)
        if new and self.policy.normalizers.scales_rewards:
            rewards = self.scaler.scale(self.policy, rewards, runs)
        remaining = iter(rewards.tolist())
        for (_, agent), (_, length) in zip(refs, runs, strict=True):
            agent.scaled_rewards += itertools.islice(remaining, length)

    def batch_of(self, refs: Sequence[AgentRef]) -> SampleBatch:
        """Returns these agents' closed rows, with one segment for each agent."""
        policy, agents = self.policy, [agent for _, agent in refs]
        lengths = np.array([agent.closed_rows for agent in agents])
        last_rows = np.cumsum(lengths) - 1
        rows = np.array([row for agent in agents for row in agent.rows[: agent.closed_rows]])
        rewards = [reward for agent in agents for reward in agent.scaled_rewards]
        env_ids = np.array([episode.env_index for episode, _ in refs], np.int32)
        columns = take_rows(self._table(), rows) | {
            SampleBatch.REWARDS: np.array(rewards, np.float32),
            **agent_end_columns(agents, last_rows),
            SampleBatch.EPS_ID: np.repeat([episode.episode_id for episode, _ in refs], lengths),
            SampleBatch.ENV_ID: env_ids.repeat(lengths),
            SampleBatch.AGENT_INDEX: np.array([a.index for a in agents], np.int32).repeat(lengths),
            SampleBatch.WORKER_INDEX: np.full(len(rows), self._worker_index, np.int32),
        }
        if self._initial:
            columns |= self._sequence_states(agents, columns[SampleBatch.STATE_IN], last_rows)
        if wants_infos(policy, policy.config):
            columns[SampleBatch.INFOS] = np.fromiter((i for a in agents for i in a.infos), object)
        if ENV_REWARDS in policy.config.get("extra_columns", ()):
            columns[ENV_REWARDS] = np.array([r for a in agents for r in a.rewards[: a.closed_rows]])
        for name in wanted_previous(policy.config, columns):
            columns[f"prev_{name}"] = _delayed(name, columns[name], agents, last_rows)
        policy.observation_layout.check_categories(final_obs := self._latest_obs(refs))
        return SampleBatch(columns, final_obs=policy.observation_layout.unflatten(final_obs))

    def _sequence_states(
        self, agents: Sequence[Agent], before: np.ndarray, last_rows: np.ndarray
    ) -> Extras:
        """Returns the states where sequences begin, and after segments that do not terminate."""
        steps = np.concatenate([np.arange(agent.closed_rows) for agent in agents])
        before[steps % self.policy.config["model"]["max_seq_len"] > 0] = None
        after, now = np.full(len(before), None), self._states_of(agents)
        for index, (agent, last) in enumerate(zip(agents, last_rows, strict=True)):
            if agent.is_open:
                after[last] = self._table()[SampleBatch.STATE_IN][agent.rows[-1]]
            elif not agent.terminated:
                after[last] = state_at(now, index)
        return {SampleBatch.STATE_IN: before, SampleBatch.STATE_OUT: after}

    def keep_rows_of(self, agents: Sequence[Agent]) -> None:
        """Drops all rows but these agents', and renumbers those."""
        kept: list[int] = []
        for agent in agents:
            first = len(kept)
            kept += agent.rows
            agent.rows = list(range(first, len(kept)))
        self.set_table(take_rows(self._table(), np.array(kept)) if kept else {})


def _joined(parts: Sequence[Leaves]) -> Leaves:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _delayed(name: str, column: Nest, agents: Sequence[Agent], last_rows: np.ndarray) -> Nest:
    """Returns the column one move late, with zeros before each agent's first."""
    late = map_leaves(lambda leaf: np.roll(leaf, 1, axis=0), column)
    for agent, last in zip(agents, last_rows.tolist(), strict=True):
        before = agent.previous.get(name)
        for index, leaf in enumerate(leaves(late)):
            leaf[last + 1 - agent.closed_rows] = 0 if before is None else before[index]
        agent.previous[name] = [leaf[last].copy() for leaf in leaves(column)]
    return late
