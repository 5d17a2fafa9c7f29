"""Environments that call the policy, instead of being stepped by a worker.

A call checks its values in the caller's thread, and leaves an `Event` for the worker's
`ExternalCollector`. So whatever is wrong with one episode is raised to its own caller.
"""

import contextlib
import dataclasses
import queue
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from gymnasium import Space

from rollflow.core.errors import ConfigError, brief, check_count, describe
from rollflow.core.nests import leaves
from rollflow.core.notices import logger
from rollflow.envs.agent_spaces import spaces_of
from rollflow.envs.multi_agent import ALL, AgentEnvs, AgentID, declared_agents
from rollflow.envs.spaces import ACTION_MASK, SpaceLayout, as_gymnasium_space, has_action_mask

LONE_AGENT = "agent"
LARGEST_VALUE = 1e9
MOST_AGENTS = 1000
_LONGEST_ID = 200
_IDS_REMEMBERED = 10_000


class EpisodeError(ValueError):
    """A simulator's call cannot be used. If it named an open episode, that has been dropped."""


class TooManyEpisodes(EpisodeError):
    """No further episode can start until one has ended."""


class Closed(BaseException):
    """The worker has stopped. It is no `Exception`, so a simulator's loop does not catch it."""


@dataclasses.dataclass(eq=False)
class OpenEpisode:
    """An episode as its simulator has reported it. The dictionaries are by agent id."""

    name: str
    trains: bool
    called_at: float = dataclasses.field(default_factory=time.monotonic)
    is_waiting: bool = False
    actions: int = 0
    agents: set[AgentID] = dataclasses.field(default_factory=set)
    rewards: dict[AgentID, float] = dataclasses.field(default_factory=dict)
    infos: dict[AgentID, Any] = dataclasses.field(default_factory=dict)
    done: set[AgentID] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Event:
    """What an episode has come to since its last action. Without `obs`, it has been dropped."""

    episode: OpenEpisode
    is_first: bool = False
    obs: dict[AgentID, Any] | None = None
    rewards: dict[AgentID, float] = dataclasses.field(default_factory=dict)
    infos: dict[AgentID, Any] = dataclasses.field(default_factory=dict)
    done: set[AgentID] = dataclasses.field(default_factory=set)
    logged: dict[AgentID, Any] | None = None
    """The actions that the simulator has chosen itself."""
    truncated: bool = False
    reply: Future[dict[AgentID, Any]] | None = None
    """Takes the actions. The event that ends an episode has none."""


class ExternalEnv:
    """The base class of a simulator that runs its own loop. Its `run` calls the other methods.

    Up to `max_concurrent` episodes may be open, from any threads, but one episode's calls must come
    one after another. An episode with no call for `idle_timeout_s` is dropped.
    """

    has_many_agents = False

    def __init__(
        self,
        action_space: Space,
        observation_space: Space,
        max_concurrent: int = 100,
        *,
        idle_timeout_s: float = 600,
    ) -> None:
        self.action_space = as_gymnasium_space(action_space)
        self.observation_space = as_gymnasium_space(observation_space)
        self.max_concurrent = check_count("max_concurrent", max_concurrent)
        if not (isinstance(idle_timeout_s, int | float) and idle_timeout_s > 0):
            raise ConfigError(f"idle_timeout_s must be above 0, not {brief(idle_timeout_s)}.")
        self.idle_timeout_s = idle_timeout_s
        self.inbox = Inbox(self)

    def run(self) -> None:
        """Plays any number of episodes. A thread calls it when the worker first samples."""
        raise NotImplementedError(f"{type(self).__name__} must define run.")

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Opens an episode, and returns its id. Without `training_enabled` it trains nothing."""
        return self.inbox.open(
            uuid.uuid4().hex if episode_id is None else episode_id, training_enabled
        )

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """Waits for the policy's action, and returns it. With many agents, both are by agent id."""
        actions = self._act(episode_id, observation, None)
        return actions if self.has_many_agents else actions[LONE_AGENT]

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """Records an action that the simulator has chosen itself. It waits for the worker too."""
        self._act(episode_id, observation, [action])

    def _act(self, episode_id: str, observation: Any, action: list[Any] | None) -> Any:
        with self.inbox.call_of(episode_id) as episode:
            event = self._event(episode, observation)
            acting = [agent for agent in event.obs or () if agent not in event.done]
            for agent in acting:
                _check_may_act(spaces_of(self, agent), (event.obs or {})[agent])
            if action is not None:
                event.logged = self._checked(episode, action[0], "action_space")
                if event.logged.keys() != set(acting):
                    raise EpisodeError(f"There must be an action for each of {brief(acting)}.")
                for agent in acting:
                    _check_may_act(
                        spaces_of(self, agent), (event.obs or {})[agent], event.logged[agent]
                    )
            event.reply, episode.is_waiting = Future(), True
            episode.actions += 1
            self.inbox.events.put(event)
        try:
            return event.reply.result()
        except Exception:
            self.inbox.drop(episode)
            raise
        finally:
            episode.is_waiting, episode.called_at = False, time.monotonic()

    def log_returns(self, episode_id: str, reward: Any, info: Any = None, done: Any = None) -> None:
        """Adds to the last action's reward, and sets its info.

        With many agents all are by agent id, and `done` says which agents have left the episode.
        """
        with self.inbox.call_of(episode_id) as episode:
            for agent, earned in self._by_agent(episode, reward, "reward").items():
                is_number = isinstance(earned, int | float | np.number | np.bool_)
                total = episode.rewards.get(agent, 0.0)
                if not (is_number and abs(earned) <= LARGEST_VALUE >= abs(total + earned)):
                    raise EpisodeError(
                        f"A reward must be a number within ±1e9, not {brief(earned)}."
                    )
                episode.rewards[agent] = total + float(earned)
            for agent, own in self._by_agent(episode, info, "info").items() if info else ():
                if not isinstance(own, Mapping):
                    raise EpisodeError(f"An info must be a dictionary, not {describe(own)}.")
                episode.infos[agent] = dict(own)
            if done and not self.has_many_agents:
                raise EpisodeError("With one agent, end the episode with end_episode.")
            left = self._by_agent(episode, done, "done") if done else {}
            episode.done |= {agent for agent, has_left in left.items() if has_left}

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Ends an episode at this observation. Pass `truncated` if a time limit has ended it."""
        with self.inbox.call_of(episode_id) as episode:
            event = self._event(episode, observation)
            event.truncated = _flag("truncated", truncated)
            self.inbox.close_episode(episode, event)

    def close(self) -> None:
        """Releases what the simulator holds. By then, each of its calls raises."""

    def _by_agent(self, episode: OpenEpisode, value: Any, what: str) -> dict[AgentID, Any]:
        if not self.has_many_agents:
            return {LONE_AGENT: value}
        if not isinstance(value, Mapping):
            raise EpisodeError(
                f"The {what} must be a dictionary by agent id, not {describe(value)}."
            )
        by_agent = {agent: own for agent, own in value.items() if agent != ALL}
        episode.agents.update(by_agent)
        if len(episode.agents) > MOST_AGENTS or any(len(str(a)) > _LONGEST_ID for a in by_agent):
            raise EpisodeError(f"An episode may have {MOST_AGENTS:,} agents, with short ids.")
        return by_agent

    def _checked(self, episode: OpenEpisode, value: Any, kind: str) -> dict[AgentID, Any]:
        """Returns a copy of each agent's observation or action, as a value of its space."""
        checked, name = {}, "obs" if kind == "observation_space" else "action"
        for agent, own in self._by_agent(episode, value, name).items():
            if (space := getattr(spaces_of(self, agent), kind)) is None:
                raise EpisodeError(f"The environment has no {kind} for {brief(agent)}.")
            layout = SpaceLayout(space, name)
            layout.check_categories(arrays := layout.stack([own]), binary=True)
            if not all((np.abs(leaf, dtype=float) <= LARGEST_VALUE).all() for leaf in arrays):
                raise EpisodeError(f"The {name} must hold numbers within ±1e9.")
            if name == "action" and not all(map(np.allclose, arrays, layout.clipped(arrays))):
                raise EpisodeError(f"The action is outside {space}.")
            checked[agent] = layout.row(arrays, 0)
        return checked

    def _event(self, episode: OpenEpisode, observation: Any) -> Event:
        obs = self._checked(episode, observation, "observation_space")
        event = Event(
            episode, not episode.actions, obs, episode.rewards, episode.infos, episode.done
        )
        episode.agents -= episode.done
        episode.rewards, episode.infos, episode.done = {}, {}, set()
        return event


class ExternalMultiAgentEnv(ExternalEnv):
    """An `ExternalEnv` whose observations, actions, rewards and infos are dictionaries by agent id.

    Its spaces are those of every agent, or dictionaries by agent id.
    """

    has_many_agents = True

    def __init__(
        self, action_space: Any, observation_space: Any, *more: Any, **limits: Any
    ) -> None:
        super().__init__(action_space, observation_space, *more, **limits)
        for name, space in (("action", action_space), ("observation", observation_space)):
            if type(space) is dict:
                setattr(self, f"{name}_spaces", space)
                setattr(self, f"{name}_space", None)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise EpisodeError(f"{name} must be true or false, not {brief(value)}.")
    return bool(value)


def _check_may_act(spaces: Any, obs: Any, action: Any = None) -> None:
    """Raises if an action mask allows nothing, or forbids the `action`."""
    if not has_action_mask(spaces.observation_space):
        return
    layout, allowed = (
        SpaceLayout(spaces.action_space),
        np.hstack([*map(np.ravel, leaves(obs[ACTION_MASK]))]),
    )
    taken = [None] * len(layout.leaves) if action is None else layout.flatten(action)
    for leaf, own in zip(layout.leaves, taken, strict=True):
        for index, size in enumerate(np.ravel(leaf.nvec if hasattr(leaf, "nvec") else leaf.n)):
            options, allowed = allowed[:size], allowed[size:]
            chosen = options if own is None else options[np.ravel(own - leaf.start)[index]]
            if not np.any(chosen > 0):
                raise EpisodeError("The 'action_mask' allows no action, or not this one.")


class Inbox:
    """An `ExternalEnv`'s open episodes, and the events that wait for its worker."""

    def __init__(self, env: ExternalEnv) -> None:
        self._env = env
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._open: dict[str, OpenEpisode] = {}
        self._ended: dict[str, None] = {}
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self.is_closed = False

    def open(self, name: Any, trains: Any) -> str:
        with self._lock:
            self._check_is_open()
            if not isinstance(name, str) or len(name) > _LONGEST_ID:
                raise EpisodeError(f"An episode's id must be a short string, not {brief(name)}.")
            if name in self._open or name in self._ended:
                raise EpisodeError(f"The id {name!r} has been used for an episode already.")
            self.drop_idle()
            if len(self._open) >= self._env.max_concurrent:
                raise TooManyEpisodes(f"{len(self._open)} episodes are open, which is the limit.")
            self._open[name] = OpenEpisode(name, _flag("training_enabled", trains))
        return name

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise Closed

    @contextlib.contextmanager
    def call_of(self, name: Any) -> Iterator[OpenEpisode]:
        """Gives an open episode to a call. If the call fails, the episode is dropped."""
        with self._lock:
            self._check_is_open()
            if not isinstance(name, str) or (episode := self._open.get(name)) is None:
                raise EpisodeError(
                    f"No episode {brief(name)} is open. It may have ended, or have been dropped "
                    f"after a bad call or {self._env.idle_timeout_s:g} idle seconds."
                )
            if episode.is_waiting:
                raise EpisodeError(f"The episode {name!r} is still waiting in an earlier call.")
            episode.called_at = time.monotonic()
            try:
                yield episode
            except Exception as error:
                self.drop(episode)
                raise EpisodeError(f"{str(error)[:500]} The episode has been dropped.") from error

    def close_episode(self, episode: OpenEpisode, event: Event) -> None:
        with self._lock:
            if self._open.get(episode.name) is episode:
                del self._open[episode.name]
                self._ended[episode.name] = None
                if len(self._ended) > _IDS_REMEMBERED:
                    del self._ended[next(iter(self._ended))]
                if episode.actions:  # The worker has never heard of any other.
                    self.events.put(event)

    def drop(self, episode: OpenEpisode) -> None:
        self.close_episode(episode, Event(episode))

    def drop_idle(self) -> None:
        oldest = time.monotonic() - self._env.idle_timeout_s
        with self._lock:
            for episode in list(self._open.values()):
                if episode.called_at < oldest and not episode.is_waiting:
                    logger.warning("The episode %r has been idle, and is dropped.", episode.name)
                    self.drop(episode)

    def begin(self) -> None:
        """Starts the simulator's thread, unless it has been started."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rollflow-external", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        try:
            self._env.run()
            if not self.is_closed:
                name = type(self._env).__name__
                logger.warning("%s.run has returned. The worker waits for other threads.", name)
        except Closed:
            pass
        except BaseException as error:
            self._failure = error

    def take(self, timeout_s: float) -> list[Event]:
        """Returns the waiting events, or the next to come. Raises what `run` has raised."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self.events.get(timeout=timeout_s))
            while True:
                events.append(self.events.get_nowait())
        if not events and self._failure is not None:
            raise self._failure
        return events

    def close(self) -> None:
        with self._lock:
            self.is_closed, self._failure = True, None
        for event in self.take(0):
            if event.reply is not None:
                event.reply.set_exception(Closed())


class ExternalEnvs(AgentEnvs):
    """A worker's one `ExternalEnv`."""

    def __init__(self, env: ExternalEnv) -> None:
        if not hasattr(env, "inbox"):
            raise ConfigError(
                f"{type(env).__name__}.__init__ must call super().__init__(action_space, "
                "observation_space)."
            )
        self.env, self.members, self.each, self.num_envs = env, [env], [], 1
        self.declared_agents = declared_agents(env) if env.has_many_agents else [LONE_AGENT]

    def get_state(self) -> Any:
        return "their simulators keep their own state"

    def close(self) -> None:
        self.env.inbox.close()
        self.env.close()
