"""Users' hooks into sampling, learning and reporting."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.core.imports import import_object
from rollflow.dataflow.operator_state import OperatorState

Hook = Callable[..., None]


class Callbacks:
    """The base class for user code that runs during sampling, learning and reporting.

    Give a subclass as the config's `callbacks`; each worker makes its own instance. Override the
    methods that you need, and name only the arguments that you use. A method that is not overridden
    is never called.
    """

    def on_episode_start(self, *, episode: Any, env: Any, worker: Any, **kwargs: Any) -> None:
        """Called after an environment's reset."""

    def on_episode_step(self, *, episode: Any, env: Any, worker: Any, **kwargs: Any) -> None:
        """Called after each step, the last included."""

    def on_episode_end(self, *, episode: Any, env: Any, worker: Any, **kwargs: Any) -> None:
        """Called before the next reset. Numbers in `episode.custom_metrics` reach the results."""

    def on_postprocess_trajectory(
        self, *, episode: Any, postprocessed_batch: Any, policy_id: str, worker: Any, **kwargs: Any
    ) -> None:
        """Called for each trajectory, after the policy's postprocessing. It may change it."""

    def on_sample_end(self, *, samples: Any, worker: Any, **kwargs: Any) -> None:
        """Called for each sampled batch, after all postprocessing. It may change `samples`."""

    def on_learn_on_batch(
        self, *, policy: Any, train_batch: Any, result: dict[str, Any], **kwargs: Any
    ) -> None:
        """Called once per batch, before its epochs. `result` becomes its `custom_metrics`."""

    def on_train_result(self, *, trainer: Any, result: dict[str, Any], **kwargs: Any) -> None:
        """Called before `train()` returns. It may change `result`."""


_FOR_EPISODES = ("episode", "env", "env_index", "worker", "policies")
_FOR_TRAJECTORIES = ("episode", "postprocessed_batch", "policy_id", "worker", "policies")
_ARGUMENTS = {
    "on_episode_start": _FOR_EPISODES,
    "on_episode_step": _FOR_EPISODES,
    "on_episode_end": _FOR_EPISODES,
    "on_postprocess_trajectory": _FOR_TRAJECTORIES,
    "on_sample_end": ("samples", "worker"),
    "on_learn_on_batch": ("policy", "train_batch", "result"),
    "on_train_result": ("trainer", "result"),
}
# RLlib passed these as well. A method that names one gets None, unless it is given.
_OLD_ARGUMENTS = ("base_env", "agent_id", "original_batches")


class Hooks:
    """A user's callbacks, ready to call. A method that is not overridden is None."""

    def __init__(self, callbacks: Any) -> None:
        if isinstance(callbacks, str):
            callbacks = import_object(callbacks)
        callbacks = callbacks or Callbacks
        self.instance = callbacks() if callable(callbacks) else None
        if not isinstance(self.instance, Callbacks):
            raise ConfigError(
                f"'callbacks' must be a subclass of rollflow.Callbacks, not {describe(callbacks)}."
            )
        for name in dir(self.instance):
            if name.startswith("on_") and name not in _ARGUMENTS:
                raise ConfigError(f"There is no callback {name!r}. {suggest(name, _ARGUMENTS)}")
        self._state = OperatorState(self.instance)
        self.episode_start = self._hook("on_episode_start")
        self.episode_step = self._hook("on_episode_step")
        self.episode_end = self._hook("on_episode_end")
        self.postprocess = self._hook("on_postprocess_trajectory")
        self.sample_end = self._hook("on_sample_end")
        self.learn = self._hook("on_learn_on_batch")
        self.train_result = self._hook("on_train_result")

    def _hook(self, name: str) -> Hook | None:
        """Returns a function that calls the method with only the arguments that it takes."""
        method = getattr(self.instance, name)
        if getattr(method, "__func__", None) is getattr(Callbacks, name):
            return None
        parameters = inspect.signature(method).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for p in named:
            if p.default is p.empty and p.name not in (*_ARGUMENTS[name], *_OLD_ARGUMENTS):
                raise ConfigError(
                    f"{name} is given no {p.name!r}. {suggest(p.name, _ARGUMENTS[name])}"
                )
        blanks = {p.name: None for p in named if p.name in _OLD_ARGUMENTS}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        wanted = {*_ARGUMENTS[name], *_OLD_ARGUMENTS} if takes_all else {p.name for p in named}

        def call(**arguments: Any) -> None:
            method(**blanks | {key: value for key, value in arguments.items() if key in wanted})

        return call

    def get_state(self) -> dict[str, Any]:
        return self._state.get()

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restores the callbacks' attributes, and returns any notices for the user."""
        return self._state.set(state, type(self.instance).__name__) if state else []

    def unsaved(self) -> list[str]:
        return self._state.unsaved(type(self.instance).__name__)


def call_episode_hook(hook: Hook | None, episode: Any, envs: Any, worker: Any) -> None:
    """Calls an episode callback, if it is set, with the episode's member of `envs`."""
    if hook is not None:
        index, members = episode.env_index, envs.members
        env = members[index if len(members) > 1 else 0]  # A vector environment may have no parts.
        hook(episode=episode, env=env, env_index=index, worker=worker, policies=worker.policy_map)
