"""`TorchPolicy` and `TFPolicy`: Rollflow's `GradientPolicy` with RLlib 1.x's methods."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow import policies
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.nests import Nest
from rollflow.core.settings import Config
from rollflow.learning.hyper import pure
from rollflow.models.network import Network
from rollflow.models.normalizers import PREFIX
from rollflow.policies.env_actions import raw_actions_from
from rollflow.policies.exploration import Exploration, RandomWarmUp, logp_and_values
from rollflow.rllib.configs.translation import NETWORK, as_rllib
from rollflow.rllib.networks.base import ModelV2, scratch_of, shifted_views
from rollflow.rllib.networks.catalog import ModelCatalog, models_of
from rollflow.rllib.networks.default import default_network
from rollflow.rllib.policies.base import Policy, state_columns, state_in
from rollflow.rllib.policies.losses import for_the_learner
from rollflow.rllib.policies.views import History
from rollflow.rllib.sample_batch import SampleBatch
from rollflow.rllib.spaces import for_both_libraries
from rollflow.tensors.ops import Tensor

_Choice = tuple[Nest, list[Any], dict[str, Any]]


def _scalar(name: str) -> property:
    """A number in `hyper`, which follows the config's schedule for it."""

    def value(policy: Any) -> float:
        return policy.hyper.value(name) if name in policy.hyper else policy.config[name]

    return property(value, lambda policy, number: policy.hyper.__setitem__(name, number))


class GradientPolicy(Policy, policies.GradientPolicy):
    """What `TorchPolicy` and `TFPolicy` share. A subclass defines `loss`, returning a tensor."""

    cur_lr, entropy_coeff, kl_coeff = map(_scalar, ("lr", "entropy_coeff", "kl_coeff"))
    explorations: tuple[str, ...] = ("StochasticSampling",)
    """The types of `exploration_config` that it has."""
    makes_own_model = False
    train_batch: Any = None
    loss_statistics: dict[str, Any]
    _history: History | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        if "loss" in vars(cls):
            cls.loss = for_the_learner(cls.loss)  # type: ignore[method-assign]
        if "extra_grad_info" in vars(cls):  # It is a user's code, which must not be traced.
            cls.stats = lambda self, batch: GradientPolicy.stats(self, batch)  # type: ignore[method-assign,assignment]
        super().__init_subclass__(**options)

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        config: Config,
        *,
        model: Any = None,
        loss: Callable[..., Any] | None = None,
        action_distribution_class: Any = None,
        max_seq_len: int | None = None,
    ) -> None:
        self._given_model, self._given_distribution = model, action_distribution_class
        if loss is not None:
            vars(self)["loss"] = for_the_learner(loss).__get__(self)
        self.loss_statistics = {}
        super().__init__(observation_space, action_space, config)
        if (rule := self.config["exploration_config"]["type"]) not in self.explorations:
            raise ConfigError(
                f"{type(self).__name__} explores by {self.explorations}, not {rule!r}."
            )
        self.config["model"]["conv_filters"] = self.config[NETWORK]["conv_filters"]
        self.framework = self.config["framework"]
        if self.model_runner.is_default:
            tower_stats = scratch_of(self.model, "tower_stats")
            vars(self.model).update(tower_stats=tower_stats, view_requirements={})
            vars(self.model)["from_batch"] = lambda batch, is_training=True: self.model(batch)

    # The model.

    def _overrides(self, method: str) -> bool:
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(GradientPolicy, method) or (
            method == "compute_actions" and (self._history is not None or self._acts_its_own_way())
        )

    def _acts_its_own_way(self) -> bool:
        ways = "compute_actions", "compute_actions_from_input_dict"
        return any(getattr(type(self), way) is not getattr(GradientPolicy, way) for way in ways)

    def model_config(self) -> dict[str, Any]:
        """Returns the model's settings in RLlib's form."""
        own = "custom_model", "custom_action_dist", "custom_model_config"
        return self.config[NETWORK] | {key: self.config["model"][key] for key in own}

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        if self._given_distribution is not None and self._given_model is not None:
            self.config["model"]["custom_action_dist"] = self._given_distribution
            return self._given_distribution, self._given_model.num_outputs
        usual = super()._make_distribution()
        if self.config["model"]["custom_action_dist"] is None:
            return usual
        return ModelCatalog.get_action_dist(self.action_scaling.space, self.model_config())

    def _make_network(self, critic: bool = True) -> Network:
        theirs = self.config[NETWORK] | ({"free_log_std": False} if self.distribution else {})
        layouts = self.observation_layout, self.action_layout
        has_critic = critic and self.has_value_head
        return default_network(self.config["model"], theirs, *layouts, self.num_outputs, has_critic)

    def _users_model(self) -> Any:
        spaces, framework = (self.observation_space, self.action_space), self.config["framework"]
        return ModelCatalog.get_model_v2(*spaces, self.num_outputs, self.model_config(), framework)

    def make_model(self) -> Any:
        """Returns the model that was given, the `custom_model`, or the default network."""
        if not (self._given_model or self.makes_own_model or self.config["model"]["custom_model"]):
            return super().make_model()
        model, settings = self._given_model or self._users_model(), self.config["model"]
        views = shifted_views(model)
        if model.get_initial_state():
            for part in ("action", "reward"):
                settings[f"lstm_use_prev_{part}"] = bool(views.pop(f"prev_{part}s", None))
            if views:
                raise ConfigError(f"With a memory, a model cannot have the views {list(views)}.")
        self._history = History(self, views) if views else None
        inner = getattr(model, "wrapped", model)
        if any(
            getattr(type(inner), m) is not getattr(ModelV2, m) for m in ("custom_loss", "metrics")
        ):
            self.config["compile"] = False
        return models_of(self.config["framework"]).for_a_policy(model)

    def model_with_a_loss(self) -> Any:
        """Returns the user's model, whose `custom_loss` and `metrics` count, or None."""
        return (
            None if self.model_runner.is_default else getattr(self.model, "users_model", self.model)
        )

    @property
    def device(self) -> Any:
        """The device that it learns on."""
        return self.learner.updater.device

    @property
    def model_gpu_towers(self) -> list[Any]:
        """A list of the model, which stands for each tower in turn."""
        return [self.model]

    # Acting.

    def make_exploration(self) -> Exploration:
        rule, steps = (
            super().make_exploration(),
            self.config["exploration_config"].get("random_timesteps"),
        )
        return RandomWarmUp(self, steps, rule) if steps else rule

    def get_initial_state(self) -> list[np.ndarray]:
        return (
            copy.deepcopy(self._history.initial) if self._history else super().get_initial_state()
        )

    def state_with_rewards(self, state: Sequence[Any], rewards: Any) -> list[np.ndarray]:
        if self._history:
            return self._history.with_rewards(state, rewards)
        return super().state_with_rewards(state, rewards)

    def compute_raw_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> _Choice:
        if self._acts_its_own_way():
            return super().compute_raw_actions(obs, state, explore)
        return self._choose(obs, state, explore)

    @locked
    def _choose(self, obs: Nest, state: Any, explore: bool, views: Config | None = None) -> _Choice:
        if history := self._history:
            views = history.views(obs := self.normalizers.normalize(obs), state) | dict(views or {})
            actions, extras = self.model_runner.in_backend(
                lambda given: self._draw(given, explore), {SampleBatch.OBS: obs, **views}
            )
            return actions, history.after(obs, state, actions), extras | views
        with raw_actions_from(self):
            actions, after, extras = super(Policy, self).compute_actions(obs, state, explore)
        recurrence = self.model_runner.recurrence
        if (
            recurrence
            and state
            and type(self).postprocess_trajectory is not Policy.postprocess_trajectory
        ):
            for name, parts in (("state_in", state), ("state_out", after)):
                extras |= state_columns(name, parts[: recurrence.num_states])
        return actions, after, extras

    def _draw(self, columns: Config, explore: bool) -> tuple[Nest, dict[str, Any]]:
        inputs, values = self._outputs_on(columns)
        distribution = self.dist_class(inputs, self.model)
        actions = distribution.sample() if explore else distribution.deterministic_sample()
        extras = logp_and_values(distribution, actions, values)
        return actions, extras | {SampleBatch.ACTION_DIST_INPUTS: inputs}

    def _outputs_on(self, columns: Config) -> tuple[Tensor, Tensor | None]:
        inputs, _ = self.model(columns)
        return inputs, self.model.value_function() if hasattr(
            self.model, "value_function"
        ) else None

    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        if self._history is None:
            return super().compute_values(obs, state)
        return self._choose(obs, state, False)[2][SampleBatch.VF_PREDS]

    def compute_outputs(self, batch: Any) -> tuple[Any, ...]:
        if self._history is None:
            return super().compute_outputs(batch)
        columns = {name: batch[name] for name in self._history.names}
        columns[SampleBatch.OBS] = self.normalizers.normalize(batch[SampleBatch.OBS])
        return self.model_runner.in_backend(self._outputs_on, columns)

    def _whole_state(self, state: Any, prev_actions: Any, prev_rewards: Any, rows: int) -> Any:
        """Returns a state as RLlib has it, with the last actions and rewards that ours includes."""
        recurrence = self.model_runner.recurrence
        if not recurrence:
            return state or None
        if not state:
            raise ValueError(
                "This policy has a memory, so pass its state: first get_initial_state()."
            )
        state = [*state, *(part[None].repeat(rows, 0) for part in recurrence.initial[len(state) :])]
        if prev_actions is not None and SampleBatch.PREV_ACTIONS in recurrence.input_columns:
            parts = self.action_layout.flatten(prev_actions)
            state[recurrence.num_states : recurrence.num_states + len(parts)] = parts
        return state if prev_rewards is None else self.state_with_rewards(state, prev_rewards)

    def compute_actions(  # type: ignore[override]
        self,
        obs_batch: Any,
        state_batches: Any = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Any = None,
        episodes: Any = None,
        explore: bool | None = None,
        timestep: Any = None,
        views: Config | None = None,
        **_: Any,
    ) -> _Choice:
        layout, backend = self.observation_layout, self.backend
        obs = layout.stack(obs_batch) if type(obs_batch) is list else layout.flatten(obs_batch)
        obs = layout.cast([backend.to_arrays(leaf) for leaf in obs])
        state = [backend.to_arrays(part) for part in state_batches or ()]
        whole = self._whole_state(state, prev_action_batch, prev_reward_batch, len(obs[0]))
        explore = self.config["explore"] if explore is None else explore
        actions, after, extras = self._choose(layout.unflatten(obs), whole, explore, views)
        if SampleBatch.ACTION_LOGP in extras:
            extras[SampleBatch.ACTION_PROB] = np.exp(extras[SampleBatch.ACTION_LOGP])
        if hasattr(self, "compute_q_values"):
            extras["q_values"] = self.compute_q_values(
                layout.unflatten(obs), *[whole] if whole else []
            )
        return actions, after[: len(state)], extras

    def compute_actions_from_input_dict(
        self,
        input_dict: Mapping[str, Any],
        explore: bool | None = None,
        timestep: Any = None,
        **more: Any,
    ) -> Any:
        if self._history:
            more["views"] = {n: input_dict[n] for n in self._history.names if n in input_dict}
        return super().compute_actions_from_input_dict(input_dict, explore, timestep, **more)

    def compute_log_likelihoods(
        self,
        actions: Any,
        obs_batch: Any,
        state_batches: Any = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        actions_normalized: bool = True,
    ) -> np.ndarray:
        """Returns the log-probability of each row's action."""
        given = obs_batch, state_batches, prev_action_batch, prev_reward_batch
        inputs = self.compute_actions(*given, explore=False)[2][SampleBatch.ACTION_DIST_INPUTS]
        layout = self.action_layout
        taken = layout.stack(actions) if type(actions) is list else layout.flatten(actions)
        taken = taken if actions_normalized else self.action_scaling.unscaled(taken)
        return self.logp_of(inputs, layout.unflatten(list(taken)))

    def _value(self, **input_dict: Any) -> float:
        """Returns the value of the one step in `input_dict`."""
        return float(
            self.compute_values(input_dict[SampleBatch.OBS], state_in(input_dict) or None)[0]
        )

    # Learning.

    @pure
    def stats(self, train_batch: Mapping[str, Any]) -> dict[str, Any]:
        statistics = dict(self.extra_grad_info(self.train_batch or train_batch))
        self.train_batch, self.loss_statistics = None, {}
        return statistics

    def extra_grad_info(self, train_batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the statistics of the loss that has just run."""
        return self.loss_statistics

    def get_tower_stats(self, stats_name: str) -> list[Tensor]:
        """Returns a list of what the loss left in `model.tower_stats`."""
        return [self.model.tower_stats[stats_name]]

    def optimizer(self) -> Any:
        """Override it to return an optimizer. By default the built-in one is used."""
        return None

    def make_optimizer(self) -> Any:
        made = self.optimizer()
        if isinstance(made, list | tuple) and len(made) != 1:
            raise ConfigError("For several optimizers, define the policy's objectives().")
        return made[0] if isinstance(made, list | tuple) else made

    def _after_update(self, info: Any, updates: int) -> None:
        super()._after_update(info, updates)
        if "entropy_coeff" in self.hyper:
            info["learner_stats"]["entropy_coeff"] = self.entropy_coeff
        if (model := self.model_with_a_loss()) and (metrics := model.metrics()):
            info["model"] = self.backend.to_arrays(metrics)
            info["learner_stats"]["model"] = info["model"]

    def _initialize_loss_from_dummy_batch(self, *_: Any, **__: Any) -> None:
        """Does nothing, since no trial batch is needed."""

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """As in RLlib, weights from a trainer with another filter leave this one's as it is."""
        own = self.normalizers.get_weights()
        given = {n: w for n, w in weights.items() if n in own or not n.startswith(PREFIX)}
        super().set_weights(own | given)


class TorchPolicy(GradientPolicy):
    """The base of PyTorch policies."""

    framework = "torch"


class TFPolicy(GradientPolicy):
    """The base of TensorFlow policies, which run eagerly."""

    framework = "tf2"


def spaces_and_config(policy: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Returns what RLlib gives the functions that a policy is built from."""
    spaces = map(for_both_libraries, (policy.observation_space, policy.action_space))
    return *spaces, as_rllib(policy.config)  # type: ignore[return-value]
