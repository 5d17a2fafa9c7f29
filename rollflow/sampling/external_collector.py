"""Collecting rows from the episodes that an `ExternalEnv` starts, as their calls come."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from rollflow.batches import DEFAULT_POLICY_ID, Batch, SampleBatch, per_policy
from rollflow.core import interruption
from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.core.notices import logger, printable
from rollflow.envs.external import EpisodeError, Event, ExternalEnvs, OpenEpisode
from rollflow.envs.multi_agent import AgentID, Ending, Turn
from rollflow.sampling.agents import AgentRef
from rollflow.sampling.callbacks import call_episode_hook
from rollflow.sampling.episode_tracker import EpisodeTracker
from rollflow.sampling.episodes import MultiAgentEpisode
from rollflow.sampling.multi_agent_collector import MultiAgentCollector
from rollflow.sampling.multi_agent_episode import EpisodeCollector
from rollflow.sampling.postprocessing import Owners

# After so long without a call, a fragment ends early. Otherwise the worker would seem to hang.
_IDLE_S = 1.0
_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_REMEMBERED = 100_000


class _Followed(EpisodeCollector):
    trains = True
    is_whole = True
    """False if it was under way when the worker restored a checkpoint, so its return is unknown."""


class ExternalCollector(MultiAgentCollector):
    """Answers all the waiting episodes with one call of each policy.

    A fragment has `length` steps over all episodes, or fewer once no calls come.
    """

    def __init__(
        self, envs: ExternalEnvs, worker: Any, episodes: EpisodeTracker, follows: bool, length: int
    ) -> None:
        super().__init__(envs, worker, episodes, follows)
        self._env, self._length = envs.env, length
        self._open: dict[OpenEpisode, _Followed] = {}
        self._has_begun = False
        self._with_logged_actions: dict[int, None] = {}

    def has_logged_actions(self, episode_id: int) -> bool:
        """Whether the simulator has chosen any of a recent episode's actions itself."""
        return episode_id in self._with_logged_actions

    def clear(self) -> None:
        super().clear()
        self._open, self._has_begun = {}, False

    @property
    def is_running(self) -> bool:
        return self._has_begun

    def reset(self, seed: int | None) -> None:
        self._env.inbox.begin()
        self._has_begun = True

    def collect(self, step_numbers: Iterable[int]) -> None:
        ended: list[EpisodeCollector] = []
        steps, heard_at, self.is_idle = 0, time.monotonic(), False
        self._env.inbox.drop_idle()
        while len(self._with_logged_actions) > _MOST_REMEMBERED:
            del self._with_logged_actions[next(iter(self._with_logged_actions))]
        while steps < self._length and not self.is_idle:
            if interruption.requested.is_set():
                raise interruption.CutShort
            if events := self._env.inbox.take(_SECONDS_BETWEEN_LOOKS):
                steps, heard_at = steps + self._answer(events, ended), time.monotonic()
            self.is_idle = time.monotonic() - heard_at > _IDLE_S
        self._running = list(self._open.values())
        self._finish_fragment(ended)

    def _answer(self, events: list[Event], ended: list[EpisodeCollector]) -> int:
        """Follows the events, replies to those that wait, and returns how many steps they were."""
        try:
            followed = [(event, self._follow(event, ended)) for event in events]
            waiting = [(event, one) for event, one in followed if one and event.reply is not None]
            for (event, collector), actions in zip(waiting, self._actions(waiting), strict=True):
                collector.episode.last_action.update(self._mapper.copy(event.logged or actions))
                if event.logged is not None:
                    self._with_logged_actions[collector.episode.episode_id] = None
                event.reply.set_result(actions)  # type: ignore[union-attr]
        except BaseException as error:
            for event in events:
                _refuse(event, f"The worker has failed with {type(error).__name__}.")
            raise
        return sum(one is not None and not event.is_first for event, one in followed)

    def _follow(self, event: Event, ended: list[EpisodeCollector]) -> _Followed | None:
        """Returns the event's episode, after it has taken the event in, unless it is dropped."""
        collector, hooks = self._open.pop(event.episode, None), self._worker.hooks
        if event.obs is None or (collector is None and event.reply is None):
            keeps_rows = self._worker.config["batch_mode"] != "complete_episodes"
            ended += [collector] if collector and keeps_rows else []
            return None
        turn, is_new = _turn_of(event), collector is None
        if collector is None:
            episode = MultiAgentEpisode(int(self._episodes.current_ids()[0]), 0, {})
            self._episodes.abandon()  # The next one needs another id.
            collector = _Followed(self._mapper, episode)
            collector.trains, collector.is_whole = event.episode.trains, event.is_first
            turn = turn if event.is_first else Turn(turn.obs, {}, {}, turn.infos)
        else:
            collector.episode.length += 1
            collector.unsent_steps += collector.trains
        collector.update_episode(turn)
        if is_new:
            call_episode_hook(hooks.episode_start, collector.episode, self._envs, self._worker)
        try:
            collector.update_agents(turn)
        except (ConfigError, NonFiniteError, LookupError) as error:  # Such as an unknown agent.
            reason = printable(f"{type(error).__name__}: {error}")[:500]
            logger.warning("The episode %r is dropped. %s", event.episode.name, reason)
            _refuse(event, f"{reason} The episode has been dropped.")
            return None
        if not is_new:
            call_episode_hook(hooks.episode_step, collector.episode, self._envs, self._worker)
        if turn.over:
            call_episode_hook(hooks.episode_end, collector.episode, self._envs, self._worker)
            if collector.is_whole:
                self._episodes.add_finished(collector.summary())
            ended.append(collector)
        else:
            self._open[event.episode] = collector
        return collector

    def _actions(self, waiting: list[tuple[Event, _Followed]]) -> list[dict[AgentID, Any]]:
        groups: dict[tuple[str, bool], list[tuple[int, AgentRef]]] = {}
        for index, (event, collector) in enumerate(waiting):
            for agent in collector.acting:
                key = agent.policy_id, event.logged is not None
                groups.setdefault(key, []).append((index, (collector.episode, agent)))
        actions: list[dict[AgentID, Any]] = [{} for _ in waiting]
        for (name, is_logged), members in groups.items():
            policy, logged = self._worker.policy_map[name], None
            if is_logged:
                given = [(waiting[i][0].logged or {})[agent.agent_id] for i, (_, agent) in members]
                raw = policy.action_scaling.unscaled(policy.action_layout.stack(given))
                logged = policy.action_layout.unflatten(raw)
            chosen = self._rows_of(name).compute_actions([ref for _, ref in members], logged)
            for (index, (_, agent)), action in zip(members, chosen, strict=True):
                actions[index][agent.agent_id] = action
        return actions

    def _agents_with_rows(self, collectors: list[Any]) -> dict[str, list[AgentRef]]:
        return super()._agents_with_rows([one for one in collectors if one.trains])

    def take_rows(self, whole_episodes: bool) -> tuple[Batch, Owners]:
        batch, owners = super().take_rows(whole_episodes)
        if self._env.has_many_agents or self._worker.policy_mapping.policy_ids != [
            DEFAULT_POLICY_ID
        ]:
            return batch, owners
        rows = per_policy(batch).get(DEFAULT_POLICY_ID, SampleBatch())
        rows.pop(SampleBatch.AGENT_INDEX, None)
        return rows, {(key[0], None): (episode, None) for key, (episode, _) in owners.items()}

    def get_state(self) -> dict[str, Any]:
        return {"tables": {}}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """An episode cannot be restored. One that is under way goes on as a new one."""


def _refuse(event: Event, reason: str) -> None:
    if event.reply is not None and not event.reply.done():
        event.reply.set_exception(EpisodeError(reason))


def _turn_of(event: Event) -> Turn:
    obs = event.obs or {}
    ended = {agent: Ending(True, False, obs.get(agent)) for agent in event.done}
    acting = {agent: value for agent, value in obs.items() if agent not in ended}
    if event.reply is not None:
        return Turn(acting, event.rewards, ended, event.infos)
    over = Ending(not event.truncated, event.truncated)
    ended |= {agent: over._replace(obs=value) for agent, value in acting.items()}
    return Turn({}, event.rewards, ended, event.infos, over)
