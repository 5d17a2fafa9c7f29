"""RLlib 1.x's `Policy`: one of Rollflow's that takes RLlib's config and has its methods."""

from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from rollflow import policies
from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest, map_leaves
from rollflow.core.settings import Config, merged
from rollflow.rllib.callbacks import Episode
from rollflow.rllib.configs.defaults import COMMON_CONFIG
from rollflow.rllib.configs.keys import check_keys
from rollflow.rllib.configs.translation import KEPT, as_rllib, for_rollflow
from rollflow.rllib.members import refuse_uncalled_hooks, with_advice
from rollflow.rllib.networks.base import ViewRequirement
from rollflow.rllib.preprocessors import preprocessor_for
from rollflow.rllib.sample_batch import add_rllibs_columns
from rollflow.rllib.spaces import for_both_libraries

ORIGINAL_SPACE = "original_observation_space"
# These are the run's. They may hold secrets, and a policy's config is in every export.
_OF_THE_RUN = """
    extra_python_environs_for_driver extra_python_environs_for_worker input_config logger_config
    env_task_fn custom_eval_function before_learn_on_batch after_train_step
""".split()


class _Preprocessing(ABCMeta):
    """Gives a policy's constructor a whole config and the preprocessed space, as RLlib does."""

    def __call__(
        cls: Any,
        observation_space: Any,
        action_space: Any,
        config: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        config = cls.completed(config or {})
        space = (
            config.get(ORIGINAL_SPACE) or observation_space
        )  # A checkpoint has only the flat one.
        if preprocessor := preprocessor_for(space, config["model"] | _preprocessing(config)):
            space = preprocessor.observation_space
            config[ORIGINAL_SPACE] = space.original_space
        spaces = for_both_libraries(space), for_both_libraries(action_space)
        policy = ABCMeta.__call__(cls, *spaces, config, *more, **named)
        policy.preprocessor = preprocessor
        return policy


def _preprocessing(config: Config) -> dict[str, bool]:
    key = "_disable_preprocessor_api"
    return {key: config[key] or config["model"][key]}


@with_advice
class Policy(policies.Policy, metaclass=_Preprocessing):
    """The base of policies. A subclass defines RLlib's `compute_actions`, on a list or an array."""

    rllib_defaults: ClassVar[Config] = COMMON_CONFIG
    """The config that it completes a given one with."""
    framework: Any = None
    rescales_actions = True
    exploration: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        if (method := vars(cls).get("compute_actions")) is not None:
            method._rollflow_wrapper = method  # It has RLlib's signature, and gives raw actions.
        if (method := vars(cls).get("postprocess_trajectory")) is not None:
            cls.postprocess_trajectory = _with_rllibs_arguments(method)  # type: ignore[method-assign]
        if (getter := vars(cls).get("get_weights")) is not None:  # A heuristic's may give None.
            cls.get_weights = lambda self: getter(self) or {}  # type: ignore[method-assign]
        refuse_uncalled_hooks(cls, "Policy")
        super().__init_subclass__(**options)

    @classmethod
    def completed(cls, config: Config) -> dict[str, Any]:
        """Returns a config in RLlib's form, with the class's defaults and framework."""
        if KEPT not in config:
            check_keys(config, None)
        config = merged(merged(COMMON_CONFIG, cls.rllib_defaults), as_rllib(config))
        return config | ({"framework": cls.framework} if cls.framework else {})

    def __init__(self, observation_space: Any, action_space: Any, config: Config) -> None:
        config = for_rollflow(self.completed(config))
        config = {k: v for k, v in config.items() if k not in (*_OF_THE_RUN, "input_creator")}
        config[KEPT] = [
            entry for entry in config[KEPT] if entry[0] in (None, "model") and entry[1] != "input"
        ]
        self.view_requirements: dict[str, ViewRequirement] = {}
        super().__init__(observation_space, action_space, {"worker_index": 0, **config})

    def compute_actions(self, obs_batch: Any, *arguments: Any, **keywords: Any) -> Any:
        """Returns `(actions, state, extras)`. The actions are not yet rescaled or clipped."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_actions.")

    compute_actions._rollflow_wrapper = compute_actions  # type: ignore[attr-defined]

    def compute_actions_from_input_dict(
        self,
        input_dict: Mapping[str, Any],
        explore: bool | None = None,
        timestep: Any = None,
        **more: Any,
    ) -> Any:
        """Calls `compute_actions` with the columns `obs`, `state_in_0`, and so on."""
        return self.compute_actions(
            input_dict[SampleBatch.OBS],
            state_in(input_dict),
            prev_action_batch=input_dict.get(SampleBatch.PREV_ACTIONS),
            prev_reward_batch=input_dict.get(SampleBatch.PREV_REWARDS),
            explore=self.config["explore"] if explore is None else explore,
            timestep=self.global_timestep if timestep is None else timestep,
            **more,
        )

    def compute_raw_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        given = {SampleBatch.OBS: obs} | state_columns("state_in", state)
        actions, after, extras = self.compute_actions_from_input_dict(given, explore)
        layout = self.action_layout
        if isinstance(actions, list):  # One action for each row.
            actions = layout.unflatten(layout.stack(actions))
        return actions, [np.asarray(part) for part in after], extras

    def compute_single_action(  # type: ignore[override]
        self,
        obs: Any = None,
        state: Any = None,
        *,
        prev_action: Any = None,
        prev_reward: Any = None,
        input_dict: Mapping[str, Any] | None = None,
        explore: bool | None = None,
        timestep: Any = None,
        **_: Any,
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """Like `compute_actions`, for one preprocessed observation."""
        given = {SampleBatch.PREV_ACTIONS: prev_action, SampleBatch.PREV_REWARDS: prev_reward}
        given |= {SampleBatch.OBS: obs, **state_columns("state_in", state), **(input_dict or {})}
        layout = self.observation_layout
        rows = {SampleBatch.OBS: layout.unflatten(layout.stack([given.pop(SampleBatch.OBS)]))}
        for name, value in given.items():
            if value is not None:
                is_nested = name == SampleBatch.PREV_ACTIONS and self.action_layout.nested
                rows[name] = map_leaves(_one_row, value) if is_nested else _one_row(value)
        actions, after, extras = self.compute_actions_from_input_dict(rows, explore, timestep)
        layout = self.action_layout
        action = actions[0] if isinstance(actions, list) else layout.row(layout.flatten(actions), 0)
        return action, [part[0] for part in after], map_leaves(lambda x: x[0], extras)

    def is_recurrent(self) -> bool:
        """Returns whether it has a state."""
        return bool(self.get_initial_state())

    def num_state_tensors(self) -> int:
        """Returns how many parts its state has."""
        return len(self.get_initial_state())

    def get_exploration_state(self) -> dict[str, Any]:
        """Returns how far exploration has come."""
        rate = {"cur_epsilon": self.epsilon} if hasattr(self, "epsilon") else {}
        return rate | {"last_timestep": self.global_timestep}

    def get_session(self) -> None:
        """Returns None, as there are no TensorFlow 1 graphs."""

    def loss_initialized(self) -> bool:
        """Returns True, since no trial batch goes through postprocessing."""
        return True

    def _create_exploration(self) -> None:
        """A policy that chooses its own actions explores as it likes."""


def _one_row(value: Any) -> np.ndarray:
    return np.asarray(value)[None]


def state_columns(prefix: str, state: Sequence[Any] | None) -> dict[str, Any]:
    """Returns a state's parts under the names `<prefix>_0`, and so on."""
    return {f"{prefix}_{index}": part for index, part in enumerate(() if state is None else state)}


def state_in(columns: Mapping[str, Any]) -> list[Any]:
    """Returns the columns `state_in_0`, and so on."""
    return [
        columns[name] for n in range(len(list(columns))) if (name := f"state_in_{n}") in columns
    ]


def _with_rllibs_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    def postprocess_trajectory(
        policy: Any, sample_batch: Any, other_agent_batches: Any = None, episode: Any = None
    ) -> Any:
        episode = Episode.of(episode)
        return method(
            policy, add_rllibs_columns(sample_batch, episode), other_agent_batches, episode
        )

    return postprocess_trajectory
