"""Steps environments with many agents, with one call of each policy a step."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from rollflow.batches import MultiAgentBatch
from rollflow.core import interruption
from rollflow.core.errors import ConfigError
from rollflow.core.seeding import derive_seed
from rollflow.envs.multi_agent import AgentEnvs, AgentID
from rollflow.envs.snapshots import CannotResume
from rollflow.sampling.agents import MultiAgentEpisode
from rollflow.sampling.choices import AgentRef, PolicyCollector
from rollflow.sampling.episodes import EpisodeTracker
from rollflow.sampling.games import AgentPolicyMapper, EpisodeCollector
from rollflow.sampling.multi_agent_postprocessing import postprocess_agents
from rollflow.sampling.whole_episodes import LONG_EPISODE, check_room_for_unfinished


class MultiAgentSampler:
    def __init__(
        self,
        envs: AgentEnvs,
        worker: Any,
        length: int,
        seed: int | None,
        restart_count: int,
        follows: bool,
    ) -> None:
        self.envs = envs
        self.length = length
        self.episodes = EpisodeTracker(envs.num_envs, worker.worker_index, restart_count)
        self._worker = worker
        self._casting = AgentPolicyMapper(envs, worker, copies=follows)
        self._whole_episodes = worker.config["batch_mode"] == "complete_episodes"
        self._seed = self._next_seed = seed
        self._games: list[EpisodeCollector] | None = None

    @cached_property
    def _choices(self) -> dict[str, PolicyCollector]:
        policies, index = self._worker.policy_map, self._worker.worker_index
        return {name: PolicyCollector(policy, index) for name, policy in policies.items()}

    def sample(self) -> MultiAgentBatch:
        """`length` steps of every environment. After an error, all start new episodes."""
        games = self._games or self._reset()
        self._games = None
        ended = self._play_fragment(games)
        if self._whole_episodes:
            while sum(game.unsent_steps for game in ended) < self.length * len(games):
                ended += self._play_fragment(games)
        batch = self._hand_out(ended if self._whole_episodes else ended + games, games)
        self._games = games
        return batch

    def _play_fragment(self, games: list[EpisodeCollector]) -> list[EpisodeCollector]:
        """Returns the games that ended. As with one agent, each fragment's moments are recorded."""
        ended: list[EpisodeCollector] = []
        for _ in range(self.length):
            if interruption.requested.is_set():
                raise interruption.CutShort
            ended += self._step(games)
            if self._whole_episodes:
                self._check_episodes_end(games)
        for choices in self._choices.values():
            choices.finish()
        if scaling := [n for n, c in self._choices.items() if c.policy.normalizers.scales_rewards]:
            seats = self._seats(ended + games)
            for name in scaling:
                self._choices[name].scale_rewards(seats[name])
        return ended

    def _seats(self, games: list[EpisodeCollector]) -> dict[str, list[AgentRef]]:
        """Each policy's agents that have closed rows, in order of environment, then time."""
        seats: dict[str, list[AgentRef]] = {name: [] for name in self._choices}
        for game in sorted(games, key=lambda game: game.episode.env_index):
            for agent in game.agents:
                if agent.closed_rows:
                    seats[agent.policy_id].append((game.episode, agent))
        return seats

    def _reset(self) -> list[EpisodeCollector]:
        seed, self._next_seed = self._next_seed, None
        self.episodes.abandon()
        for choices in self._choices.values():
            choices.reset({})
        return [self._start(i, derive_seed(seed, "env", i)) for i in range(self.envs.num_envs)]

    def _start(self, index: int, seed: int | None) -> EpisodeCollector:
        turn = self.envs.each[index].reset(seed)
        if turn.over:
            raise ConfigError(f"{self.envs.members[index]} has no agents after its reset.")
        episode_id = int(self.episodes.current_ids()[index])
        game = EpisodeCollector(self._casting, MultiAgentEpisode(episode_id, index, {}))
        game.note(turn)
        self._call(self._worker.hooks.episode_start, game)
        game.take(turn)
        return game

    def _step(self, games: list[EpisodeCollector]) -> list[EpisodeCollector]:
        """Returns the games that ended, whose places new ones have taken."""
        ended, hooks = [], self._worker.hooks
        for index, actions in enumerate(self._choose(games)):
            game = games[index]
            game.episode.last_action.update(self._casting.copy(actions))
            turn = self.envs.each[index].step(actions)
            game.episode.length += 1
            game.unsent_steps += 1
            game.note(turn)
            game.take(turn)
            self._call(hooks.episode_step, game)
            if turn.over:
                self._call(hooks.episode_end, game)
                self.episodes.add_finished(game.summary())
                ended.append(game)
                games[index] = self._start(index, None)
        return ended

    def _choose(self, games: list[EpisodeCollector]) -> list[dict[AgentID, Any]]:
        waiting: dict[str, list[AgentRef]] = {}
        for game in games:
            for agent in game.acting:
                waiting.setdefault(agent.policy_id, []).append((game.episode, agent))
        # In the order of the observations, which some environments rely on.
        actions = [dict.fromkeys(agent.agent_id for agent in game.acting) for game in games]
        for name, seats in waiting.items():
            chosen = self._choices[name].choose(seats)
            for (episode, agent), action in zip(seats, chosen, strict=True):
                actions[episode.env_index][agent.agent_id] = action
        return actions

    def _call(self, hook: Callable[..., None] | None, game: EpisodeCollector) -> None:
        if hook is not None:
            worker, index = self._worker, game.episode.env_index
            place = {"env": self.envs.members[index], "env_index": index}
            hook(episode=game.episode, worker=worker, policies=worker.policy_map, **place)

    def _check_episodes_end(self, games: list[EpisodeCollector]) -> None:
        if any(game.unsent_steps and not game.unsent_steps % LONG_EPISODE for game in games):
            policies = self._worker.policy_map
            check_room_for_unfinished(
                sum(
                    len(agent.rows) * policies[agent.policy_id].observation_layout.bytes_per_row()
                    for game in games
                    for agent in game.agents
                )
            )

    def _hand_out(
        self, sent: list[EpisodeCollector], going_on: list[EpisodeCollector]
    ) -> MultiAgentBatch:
        seats = self._seats(sent)
        for choices in self._choices.values():
            choices.update_table()
        batches = {name: self._choices[name].batch_of(own) for name, own in seats.items() if own}
        steps = sum(game.unsent_steps for game in sent)
        batch = postprocess_agents(self._worker, MultiAgentBatch(batches, steps), seats)
        for game in sent:
            game.drop_closed_rows()
        for name, choices in self._choices.items():
            choices.keep_rows_of([a for g in going_on for a in g.agents if a.policy_id == name])
        return batch

    def get_state(self) -> dict[str, Any]:
        games = self._games
        return {
            "envs": {"snapshot": self.envs.snapshots.take()},
            "episodes": self.episodes.get_state(),
            "games": [game.get_state() for game in games or ()],
            "tables": {n: copy.deepcopy(c.table) for n, c in self._choices.items() if games},
            "agents_returns": {
                name: [(*key, value) for key, value in choices.running_returns.items()]
                for name, choices in self._choices.items()
            },
        }

    def set_state(self, state: Mapping[str, Any]) -> str | None:
        """Returns the reason, if episodes that were under way have to start afresh."""
        self.episodes.set_state(state["episodes"])
        self._games, envs = None, state["envs"]
        # Not the first seed again, or the run would repeat its first episodes.
        episodes = int(state["episodes"]["numbers"].sum())
        self._next_seed = derive_seed(self._seed, "resumed", episodes) if episodes else self._seed
        if "games" not in state:
            return "they now have many agents"
        for name, choices in self._choices.items():
            # An older state has one return for all of a policy's agents, which suits none of them.
            saved = state.get("agents_returns", {}).get(name, ())
            choices.running_returns = {(env, agent): value for env, agent, value in saved}
        if not isinstance(envs, dict):
            return envs
        if len(state["episodes"]["numbers"]) != self.envs.num_envs:
            return "their number has changed"
        try:
            self.envs.snapshots.restore(envs["snapshot"])
        except CannotResume as reason:
            return str(reason) if state["games"] else None
        if not state["games"]:
            return None
        for name, choices in self._choices.items():
            choices.reset(state["tables"][name])
        self._games = [EpisodeCollector.from_state(self._casting, game) for game in state["games"]]
        self._next_seed = None
        return None
