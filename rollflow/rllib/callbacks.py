"""RLlib 1.x's callbacks and `Episode`, over Rollflow's."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import DEFAULT_POLICY_ID
from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import import_object
from rollflow.dataflow.operator_state import OperatorState
from rollflow.rllib.environments import BaseEnv
from rollflow.rllib.members import MISSING
from rollflow.rllib.sample_batch import add_rllibs_columns, with_rllibs_names
from rollflow.sampling.callbacks import Callbacks
from rollflow.sampling.episodes import MultiAgentEpisode

LONE_AGENT = "agent0"
EXTRAS = "rllib"
"""The custom metric in which an episode's `hist_data`, `media` and lists reach the driver."""


class Episode:
    """An episode under way, with RLlib's names. Other attributes are those of Rollflow's."""

    policy_map: Any = None
    env: Any = None

    def __init__(self, episode: Any) -> None:
        self._episode, self._has_many = episode, isinstance(episode, MultiAgentEpisode)
        self.notes = episode.user_data.setdefault(EXTRAS, {"user_data": {}})
        self.user_data, self.env_id = self.notes["user_data"], episode.env_index

    @classmethod
    def of(cls, episode: Any) -> Any:
        """Returns this form of an episode, which may have it already, or be None."""
        return episode if isinstance(episode, cls | None) else cls(episode)

    def __getattr__(self, name: str) -> Any:
        if advice := MISSING["Episode"].get(name):
            raise AttributeError(f"There is no Episode.{name}. {advice}")
        return getattr(vars(self).get("_episode"), name)

    def _reported(self, name: str) -> dict[str, Any]:
        return self._episode.custom_metrics.setdefault(EXTRAS, {}).setdefault(name, {})

    @property
    def hist_data(self) -> dict[str, list[float]]:
        """Lists that are joined over episodes into a result's `hist_stats`."""
        return self._reported("hist_data")

    @property
    def media(self) -> dict[str, Any]:
        """Values that are listed by episode in a result's `episode_media`."""
        return self._reported("media")

    @property
    def agent_rewards(self) -> dict[tuple[Any, str], float]:
        """The return so far, by `(agent_id, policy_id)`."""
        if self._has_many:
            return defaultdict(float, self._episode.agent_rewards)
        return {(LONE_AGENT, DEFAULT_POLICY_ID): self._episode.total_reward}

    def get_agents(self) -> list[Any]:
        """Returns the ids of its agents."""
        return self._episode.get_agents() if self._has_many else [LONE_AGENT]

    def policy_for(self, agent_id: Any = LONE_AGENT) -> str:
        """Returns the id of the policy that plays an agent."""
        return self._episode.policy_for(agent_id) if self._has_many else DEFAULT_POLICY_ID

    def last_observation_for(self, agent_id: Any = LONE_AGENT) -> Any:
        """Returns an agent's latest observation, as its policy gets it."""
        obs = self._episode.last_observation_for(agent_id)
        if obs is None or not (self._has_many and self.policy_map):
            return obs
        preprocessor = self.policy_map[self.policy_for(agent_id)].preprocessor
        return preprocessor.transform(obs) if preprocessor else obs

    def last_raw_obs_for(self, agent_id: Any = LONE_AGENT) -> Any:
        """Returns an agent's latest observation, as the environment gave it."""
        return getattr(self.env, "raw_obs", self._episode.last_observation_for(agent_id))

    def last_done_for(self, agent_id: Any = LONE_AGENT) -> bool:
        """Returns whether an agent has left the episode, or that is over."""
        has_left = self._has_many and agent_id in self._episode.ended_agents
        return has_left or self._episode.terminated or self._episode.truncated

    def prev_action_for(self, agent_id: Any = LONE_AGENT) -> Any:
        """Returns the action before an agent's latest, or None."""
        return self.notes.get("before", {}).get(agent_id, (None, 0.0))[0]

    def prev_reward_for(self, agent_id: Any = LONE_AGENT) -> float:
        """Returns the reward before an agent's latest."""
        return self.notes.get("before", {}).get(agent_id, (None, 0.0))[1]

    def note_step(self) -> None:
        latest = {a: (self.last_action_for(a), self.last_reward_for(a)) for a in self.get_agents()}
        self.notes["before"], self.notes["latest"] = self.notes.get("latest", {}), latest


class DefaultCallbacks:
    """The base of a user's callbacks. Each method gets RLlib's keywords, and does nothing."""

    def __init__(self, legacy_callbacks_dict: Any = None) -> None:
        """Takes what RLlib's took."""

    def on_sub_environment_created(self, **kwargs: Any) -> None:
        """Gets `worker`, `sub_environment` and `env_context`."""

    def on_trainer_init(self, **kwargs: Any) -> None:
        """Gets `trainer`."""

    def on_episode_start(self, **kwargs: Any) -> None:
        """Gets `worker`, `base_env`, `policies`, `episode` and `env_index`."""

    def on_episode_step(self, **kwargs: Any) -> None:
        """Gets the same."""

    def on_episode_end(self, **kwargs: Any) -> None:
        """Gets the same."""

    def on_postprocess_trajectory(self, **kwargs: Any) -> None:
        """Gets `worker`, `episode`, `agent_id`, `policy_id`, `policies`, `postprocessed_batch`
        and `original_batches`."""

    def on_sample_end(self, **kwargs: Any) -> None:
        """Gets `worker` and `samples`."""

    def on_learn_on_batch(self, **kwargs: Any) -> None:
        """Gets `policy`, `train_batch` and `result`."""

    def on_train_result(self, **kwargs: Any) -> None:
        """Gets `trainer` and `result`."""


HOOKS = [name for name in vars(DefaultCallbacks) if name.startswith("on_")]


def _defined(instance: Any) -> list[str]:
    if isinstance(instance, MultiCallbacks):
        return [name for one in instance.each for name in _defined(one)]
    own = {name: getattr(getattr(instance, name), "__func__", None) for name in HOOKS}
    return [name for name in HOOKS if own[name] is not getattr(DefaultCallbacks, name)]


class MultiCallbacks(DefaultCallbacks):
    """Runs the callbacks of several classes, in this order."""

    def __init__(self, callback_class_list: Sequence[Callable[[], Any]]) -> None:
        self._classes, self.each = callback_class_list, list[Any]()

    def __call__(self) -> "MultiCallbacks":
        made = MultiCallbacks(self._classes)
        made.each = [_instance_of(getattr(one, "given", one)) for one in self._classes]
        return made


def _for_each(name: str) -> Callable[..., None]:
    def hook(self: MultiCallbacks, **arguments: Any) -> None:
        for one in self.each:
            _call(getattr(one, name), arguments)

    return hook


for _name in HOOKS:
    setattr(MultiCallbacks, _name, _for_each(_name))


def _call(method: Callable[..., None], arguments: Mapping[str, Any]) -> None:
    """Calls a hook with the arguments that it takes, since earlier releases gave fewer."""
    code = getattr(method, "__code__", None)
    if code and not code.co_flags & inspect.CO_VARKEYWORDS:
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = {key: value for key, value in arguments.items() if key in named}
    method(**arguments)


def _instance_of(given: Any) -> Any:
    if isinstance(given, Mapping):
        instance = DefaultCallbacks()
        for key, function in given.items():
            name = "on_postprocess_trajectory" if key == "on_postprocess_traj" else key
            if name not in HOOKS:
                raise ConfigError(f"There is no callback {key!r}. {suggest(key, HOOKS)}")
            if function:
                setattr(instance, name, _of_one_dictionary(function))
        return instance
    instance = given() if callable(given) else given
    if not isinstance(instance, DefaultCallbacks):
        raise ConfigError(f"'callbacks' must be a DefaultCallbacks class, not {describe(given)}.")
    return instance


def _of_one_dictionary(function: Callable[[Any], None]) -> Callable[..., None]:
    older = {"base_env": "env", "policies": "policy", "postprocessed_batch": "post_batch"}
    return lambda **given: function(given | {older[k]: given[k] for k in older.keys() & given})


@dataclasses.dataclass(frozen=True)
class ForWorkers:
    """Makes Rollflow's `Callbacks` from what a config of RLlib's has under `callbacks`."""

    given: Any

    def __call__(self) -> "_Adapter":
        return _Adapter(_instance_of(self.given))


def for_workers(given: Any) -> ForWorkers | None:
    """Returns what Rollflow takes as `callbacks`. None spares the workers following episodes."""
    given = import_object(":".join(given.rsplit(".", 1))) if isinstance(given, str) else given
    if given is DefaultCallbacks or not given:
        return None
    return given if isinstance(given, ForWorkers) else ForWorkers(given)


class _Adapter(Callbacks):
    def __init__(self, users: DefaultCallbacks) -> None:
        self.users, self._state = users, OperatorState(users)
        names = set(_defined(users)) & vars(Callbacks).keys()
        if "on_episode_end" in names:  # It may ask what came before the last step.
            names.add("on_episode_step")
        for name in names:
            setattr(self, name, self._hook(name))

    def _hook(self, name: str) -> Callable[..., None]:
        method = getattr(self.users, name)

        def hook(**given: Any) -> None:
            for key in given.keys() & {"samples", "train_batch"}:
                with_rllibs_names(given[key])
            if "episode" in given:
                episode = given["episode"] = Episode.of(given["episode"])
                episode.policy_map, episode.env = given["policies"], given.get("env")
                if name == "on_episode_step":
                    episode.note_step()
                if batch := given.get("postprocessed_batch"):
                    add_rllibs_columns(batch, episode)
                    given.setdefault("agent_id", LONE_AGENT)
                    own = given["policies"][given["policy_id"]], batch
                    given.setdefault("original_batches", {LONE_AGENT: own})
                else:
                    del given["env"]
                    given["base_env"] = BaseEnv(given["worker"])
            _call(method, given)

        return hook

    def get_state(self) -> dict[str, Any]:
        return self._state.get()

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state:
            self._state.set(state, type(self.users).__name__)


def users_callbacks(hooks: Any) -> DefaultCallbacks:
    """Returns the user's object behind a worker's `hooks`."""
    return getattr(hooks.instance, "users", None) or DefaultCallbacks()


def call_hook(hooks: Any, name: str, **arguments: Any) -> None:
    """Calls one of the callbacks that Rollflow's workers do not know."""
    _call(getattr(users_callbacks(hooks), name), arguments)


def without_lists(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns an episode's custom metrics as numbers: a list's mean, and none of `EXTRAS`."""
    given = (metrics or {}).items()
    return {key: np.mean(x) if isinstance(x, list) else x for key, x in given if key != EXTRAS}
