"""A policy whose model is trained on a loss."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import Space

from rollflow.backends.backend import FEWEST_WEIGHTS_FOR_THREADS, load_backend
from rollflow.batches.columns import take_rows
from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.nests import Arrays, Nest
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, Sections
from rollflow.distributions.base import Distribution
from rollflow.distributions.composite import distribution_for, input_size
from rollflow.distributions.custom import custom_distribution, for_space
from rollflow.envs.global_state import ENV_STATE
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.hyper import pure
from rollflow.learning.objectives import Objective
from rollflow.learning.placement import Placement
from rollflow.learning.schedules import schedule_section
from rollflow.learning.weight_groups import WeightGroup
from rollflow.models import features
from rollflow.models.calls import run_once
from rollflow.models.config import widest_key
from rollflow.models.custom import custom_model
from rollflow.models.network import Network, for_a_critic_with_state, resolve_model_config
from rollflow.models.recurrent_network import MEMORY_KEYS, RecurrentNetwork, RecurrentQNetwork
from rollflow.policies.acting import (
    ActionSampler,
    RecordedModel,
    TensorActor,
    default_forward,
    draw_in_backend,
    make_action_sampler,
    step_on_tensors,
)
from rollflow.policies.building import updated_policy_class
from rollflow.policies.exploration import DistributionExploration, Exploration
from rollflow.policies.losses import make_learner, objectives_of, why_untraceable
from rollflow.policies.model_runner import ModelRunner
from rollflow.policies.policy import Policy
from rollflow.policies.randomness import generators_kept
from rollflow.policies.running_statistics import RunningStatistics
from rollflow.tensors.ops import Tensor

# For `learn_on_batch` and `compute_gradients`, so that they leave loaded batches alone.
_OWN_BUFFER = -1
# A weight, its gradient, the optimizer's moments and their copies, in single precision.
_BYTES_PER_WEIGHT = 4 * 8


class GradientPolicy(Policy):
    """A policy that trains a model on the `loss`, or the `objectives`, that a subclass defines.

    It takes the arguments of `Policy`. Batches hold raw observations, and the model sees normalised
    ones. A subclass may also override these methods:

    - `postprocess_fragment`, `derived_columns` or `compute_late_columns`, to add columns.
    - `make_model`, or `add_parts` for further weights such as critics.
    - `make_exploration`, to choose actions in another way.
    - `make_optimizer` or `weight_groups`, to change how the weights are stepped.

    `model` is the network, `dist_class` makes its action distribution, and `num_outputs` is the
    number of that distribution's inputs. `hyper` holds `lr` and the `hyper_keys` as scalar tensors.
    A loss reads `hyper[name]`. Other code reads `hyper.value(name)`, and may assign a number.
    """

    uses_normalizers = True
    rescales_actions: ClassVar[bool] = True
    supports_towers = True
    """Set it to false if the loss is no mean over rows, and so cannot be split among towers."""
    needs_critic: ClassVar[bool] = False
    """Whether a model without `value_function` is refused."""
    has_value_head: ClassVar[bool] = True
    """Whether the default network gives a value."""
    distribution: ClassVar[type[Distribution] | None] = None
    """A distribution, written with `ops`, to use in place of the action space's usual one."""
    noise_state: np.ndarray | None = None
    """What an exploration rule keeps from step to step. It is saved with the policy."""
    hyper_keys: tuple[str, ...] = ()
    """The config keys besides `lr` that become scalars in `hyper`, unless they are None."""
    late_columns: tuple[str, ...] = ()
    """Columns that depend on the learner's weights, and so are computed just before an update."""

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        super().__init__(observation_space, action_space, config)
        settings, seed = self.config["model"], self.config["seed"]
        if self.sees_state:
            settings = for_a_critic_with_state(settings, self.observation_space)
        self.config["model"] = resolve_model_config(settings, self.observation_layout)
        self.dist_class, self.num_outputs = self._make_distribution()
        features.check_action_mask(self.observation_layout, self.action_layout, self._choices())
        is_default = not (settings["custom_model"] or self._overrides("make_model"))
        is_small = is_default and self._make_network().num_weights() < FEWEST_WEIGHTS_FOR_THREADS
        self.backend = load_backend(self.config["framework"])
        self.backend.start(self.config, is_small)
        self._make_hyper()
        self.backend.seed_generator(derive_seed(seed, "weights"))
        self.before_init()
        self._make_runner()
        self.reseed(self.config.get("worker_index", 0))
        self.add_parts(np.random.default_rng(derive_seed(seed, "parts")))
        self._make_learner()
        self.after_init()
        if self.model is not self.model_runner.model:
            raise ConfigError(f"{type(self).__name__} replaces its model. Do that in make_model.")
        self.on_global_var_update({})

    @classmethod
    def all_sections(cls) -> Sections:
        return *cls.config_sections, schedule_section(tuple(cls.hyper_keys))

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """Returns a subclass with other values for any of `build_policy_class`'s arguments."""
        return updated_policy_class(cls, name, changes)

    def _overrides(self, method: str) -> bool:
        """Whether a subclass or this object replaces the method, so that no shortcut applies."""
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(GradientPolicy, method)

    # Building the parts.

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        """`dist_class`, and how many inputs it takes."""
        model, space = self.config["model"], self.action_scaling.space
        if self.distribution is not None:
            for key in filter(model.get, ("custom_action_dist", "log_std_init")):
                raise ConfigError(
                    f"{type(self).__name__}'s model gives all the inputs of a "
                    f"{self.distribution.__name__}, so leave out 'model.{key}'."
                )
            return for_space(self.distribution, space, model)
        if model["custom_action_dist"] is not None:
            return custom_distribution(space, model)
        size = sum(map(input_size, self.action_layout.leaves))
        return distribution_for(SpaceLayout(space, "actions")), size

    def _choices(self) -> int:
        """How many of the model's outputs an action mask applies to."""
        return self.num_outputs

    def _make_network(self, critic: bool = True) -> Network:
        model, layouts = self.config["model"], (self.observation_layout, self.action_layout)
        recurrent = RecurrentQNetwork if self.learns_from_replay else RecurrentNetwork
        kind = recurrent if any(model[key] for key in MEMORY_KEYS) else Network
        options = critic and self.has_value_head, self.distribution is None
        return kind(*layouts, self.num_outputs, model, *options)

    def _make_hyper(self) -> None:
        self.hyper = self.backend.make_hyper(self.placement)
        self.hyper.lock = self.lock
        for key in ("lr", *self.hyper_keys):
            if key not in self.config:
                raise ConfigError(f"{key!r} is in hyper_keys, so it needs a default in the config.")
            if self.config[key] is not None or self.config[f"{key}_schedule"]:
                self.hyper[key] = self.config[key] or 0
        self.on_global_var_update({})

    def _make_runner(self) -> None:
        layouts = self.observation_layout, self.action_layout
        self.model_runner = ModelRunner(
            self.make_model, self.backend, *layouts, self.normalizers, self.config, self.placement
        )
        self.model = self.model_runner.model
        if not self.model_runner.is_default:
            self.model_runner.inspect_custom_model(self.action_space, self.num_outputs)
            if self.sees_state:
                self.model_runner.check_ignores(ENV_STATE)
        if self.needs_critic and not hasattr(self.model, "value_function"):
            raise ConfigError(
                f"{type(self).__name__} has a critic, so {type(self.model).__name__} needs a "
                "value_function() method."
            )
        self.buffers = self.model_runner.buffers
        self._statistics = RunningStatistics(
            self.model_runner, tuple(self.config["frozen_weights"])
        )

    def _make_learner(self) -> None:
        runner, config = self.model_runner, self.config
        self._objectives = objectives_of(self)
        self.learner: Any = make_learner(
            self, self._objectives, self._current_hyper, self._late_columns
        )
        untraceable = any(why_untraceable(self, one) for one in self._objectives)
        if self._needs_tensors_to_act() and self._overrides("make_exploration"):
            raise ConfigError(
                f"{type(self).__name__} has an exploration rule, which would never run with a "
                "'model.custom_action_dist' or extra_action_out. Set `distribution` on the class, "
                "or override compute_actions."
            )
        runner.note_placement(self.placement)
        self._recorded: RecordedModel | None = None
        if not untraceable and config["compile"] is not False:
            runner.allow_tracing(None if config["num_threads"] == "auto" else config["num_threads"])
            # Callbacks may look at what the model keeps of each step.
            may_record = not (runner.is_default or config.get("callbacks"))
            if may_record and (recorder := self.backend.make_recorder(self.model)):
                self._recorded = RecordedModel(recorder, runner)

    @locked
    def _move_to(self, placement: Placement) -> None:
        self.learner.place(placement)
        self.model_runner.note_placement(placement)

    # What a subclass may define.

    def before_init(self) -> None:
        """Called when `config` and `hyper` are ready, before the model is made."""

    def make_model(self) -> Any:
        """Returns a new model: `model.custom_model` if that is set, else the default network."""
        settings = self.config["model"]
        if settings["custom_model"] is not None:
            spaces = self.observation_space, self.action_scaling.space
            return custom_model(*spaces, self.num_outputs, settings)
        network = self._make_network()
        check_fits_in_memory(
            _BYTES_PER_WEIGHT * network.num_weights(),
            f"A model of {network.num_weights():,} weights",
            lambda _: f"Make 'model.{widest_key(settings)}' narrower.",
        )
        rng = np.random.default_rng(derive_seed(self.config["seed"], "weights"))
        return self.backend.DefaultModel(network, network.initial_weights(rng))

    def add_parts(self, rng: np.random.Generator) -> None:
        """Override it to add weights, such as `Critics`, a `TargetNetwork` or any by `add_weights`.

        It is called after the model is made and before the optimizer is. Draw initial weights from
        the seeded generator `rng`.
        """

    def make_optimizer(self) -> Any:
        """Returns an optimizer of the backend's, or None for the built-in one, which compiles."""
        return None

    def objectives(self) -> Sequence[Objective]:
        """Override it to return a list of `Objective`s, which take the place of `loss`.

        It is called once, after `add_parts`. By default there are none.
        """
        return ()

    def make_exploration(self) -> Exploration:
        """Returns the rule that chooses actions from the model's outputs.

        It is called for each fragment. The default rule draws from the action distribution.
        """
        return DistributionExploration(self)

    def weight_groups(self) -> Sequence[WeightGroup]:
        """Returns the weights that have a learning rate or a gradient clip of their own."""
        return ()

    def after_init(self) -> None:
        """Called when the model and the optimizer are ready."""

    def loss(
        self, model: Any, dist_class: Callable[..., Distribution], batch: Mapping[str, Any], /
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Override it to return a scalar that is a mean over rows, or `(scalar, statistics)`.

        `batch` maps column names to a minibatch's tensors, with normalised observations.
        `model(batch)` returns `(dist_inputs, state)`, and `model.value_function()` then returns the
        values. `dist_class(dist_inputs, model)` makes the action distribution.

        `statistics` maps names to tensors, whose means are reported. A name that begins with `min_`
        or `max_` reports the extreme, and `td_error` stays per row. Mark the method `@pure` so that
        it may be compiled.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    @pure
    def stats(self, train_batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns more statistics by name. It is called right after each `loss`."""
        return {}

    def derived_columns(self, batch: SampleBatch) -> dict[str, np.ndarray]:
        """Returns columns for the loss that NumPy makes from a whole batch, as that is loaded."""
        return {}

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: np.ndarray, values: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Override it to return the `late_columns` by name, just before an update.

        `dist_inputs` and `values` are the current model's outputs for the whole `batch`, as arrays.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_late_columns.")

    def extra_action_out(
        self, input_dict: Mapping[str, Any], state: list[Any], model: Any, action_dist: Any
    ) -> dict[str, Tensor]:
        """Override it to return more columns by name, as tensors with one entry for each row.

        It is called just after `model` has run on `input_dict`, which holds `obs`. `action_dist` is
        the distribution from which the actions were drawn.
        """
        return {}

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        """Returns an exported policy's outputs by name, with raw actions under `actions`.

        It gets normalised `obs` and the model's outputs, as tensors. Override it if you override
        `compute_actions`.
        """
        actions = self.dist_class(inputs, self.model).deterministic_sample()
        outputs = {SampleBatch.ACTIONS: actions, SampleBatch.ACTION_DIST_INPUTS: inputs}
        return outputs if values is None else {**outputs, "values": values}

    # Acting.

    def get_initial_state(self) -> list[np.ndarray]:
        recurrence = self.model_runner.recurrence
        return [part.copy() for part in recurrence.initial] if recurrence else []

    def state_with_rewards(self, state: Sequence[Any], rewards: Any) -> list[np.ndarray]:
        recurrence = self.model_runner.recurrence
        return recurrence.with_rewards(state, rewards) if recurrence else list(state)

    @locked
    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        runner, recurrence = self.model_runner, self.model_runner.recurrence
        if self._needs_tensors_to_act():
            given = (
                recurrence.given(runner.normalize(obs), state)
                if recurrence
                else runner.normalize(obs)
            )
            draw = functools.partial(draw_in_backend, self, explore)
            actions, after, extras = runner.in_backend(draw, given)
        else:
            inputs, values, *after = (self._noisy_forward(explore) or runner.forward)(obs, state)
            exploration = self.make_exploration()
            actions, extras = exploration.choose(obs, inputs, self.rng if explore else None)
            extras |= exploration.describe(inputs, actions, values)
        if recurrence is None:
            return actions, [], extras
        if recurrence.input_columns:
            columns = recurrence.given(obs, state)[0]
            extras |= {name: columns[name] for name in recurrence.input_columns}
        return actions, recurrence.after(after, actions), extras

    def _noisy_forward(self, explore: bool) -> Callable[..., tuple[Any, ...]] | None:
        """The model's forward function with noise on its weights, in a policy that explores so."""
        return None

    def with_actions(
        self, actions: Nest, state: list[Any], extras: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        if SampleBatch.ACTION_LOGP in extras:
            logp = self.logp_of(extras[SampleBatch.ACTION_DIST_INPUTS], actions)
            extras = extras | {SampleBatch.ACTION_LOGP: logp}
        recurrence = self.model_runner.recurrence
        return recurrence.after(
            state[: recurrence.num_states], actions
        ) if recurrence else [], extras

    def _needs_tensors_to_act(self) -> bool:
        has_own = self.config["model"]["custom_action_dist"] is not None
        return has_own or self._overrides("extra_action_out")

    def action_sampler(self, explore: bool) -> ActionSampler:
        self.finish_learning()
        runner, recorded = self.model_runner, self._recorded
        if runner.recurrence or self._overrides("compute_actions") or self._needs_tensors_to_act():
            return super().action_sampler(explore)
        exploration, rng = self.make_exploration(), self.rng if explore else None
        if noisy := self._noisy_forward(explore):
            return ActionSampler(lambda obs: exploration.choose(obs, noisy(obs)[0], rng))
        if runner.in_numpy or runner.is_small:
            forward = default_forward(runner, self.learner.updater.is_long_run)
            return make_action_sampler(forward, exploration, rng, self.normalizers.normalize)
        plain = super().action_sampler(explore)
        # A recording is checked against stored distribution inputs, which only this rule keeps.
        can_check = isinstance(exploration, DistributionExploration)
        if recorded and can_check and not recorded.has_failed:
            return recorded.action_sampler(exploration, rng, plain)
        return plain

    def tensor_actor(self, explore: bool) -> TensorActor | None:
        own_ways = "compute_actions", "action_sampler", "state_with_rewards"
        if self.config["framework"] != "torch" or any(map(self._overrides, own_ways)):
            return None
        self.finish_learning()
        runner, updater = self.model_runner, self.learner.updater
        exploration, is_users = self.make_exploration(), self._needs_tensors_to_act()
        if exploration.key is None:
            return None
        return TensorActor(
            step=functools.partial(
                step_on_tensors, self, explore, None if is_users else exploration
            ),
            initial_state=self.get_initial_state(),
            affine=self.normalizers.affine,
            exploration=exploration,
            key=(self, explore, exploration.key, updater.device),
            model=self.model,
            device=updater.device,
            rng=self.rng,
            action_maps=self.action_scaling.maps,
            may_trace=runner.may_trace and not is_users,
            fuses_kernels=updater.fuses_gpu_kernels,
            threads=runner.threads,
        )

    @property
    def takes_tensors(self) -> bool:
        return self.config["framework"] == "torch" and self.placement.gpus > 0

    @locked
    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        """Returns the critic's value for each row of raw observations."""
        if (values := self.model_runner.values(obs, state)) is None:
            raise ConfigError(
                f"{type(self).__name__}'s model gives no values. "
                "A model of your own needs a value_function() method."
            )
        return values

    @locked
    def compute_outputs(self, batch: SampleBatch) -> tuple[Any, ...]:
        """Returns the distribution inputs and the values of a batch, by the current weights."""
        return self.model_runner.outputs(batch)

    def logp_of(self, dist_inputs: np.ndarray, actions: Nest) -> np.ndarray:
        """Returns the log-probability of each row's action, given its distribution inputs."""
        return self._on_distributions(lambda of, x, taken: of(x).logp(taken), dist_inputs, actions)

    def kl_between(self, old_inputs: np.ndarray, new_inputs: np.ndarray) -> np.ndarray:
        """Returns KL(old ‖ new) for each row, given the inputs of both distributions."""
        return self._on_distributions(lambda of, p, q: of(p).kl(of(q)), old_inputs, new_inputs)

    def _on_distributions(self, function: Callable[..., Tensor], *arrays: Nest) -> np.ndarray:
        bound = functools.partial(function, lambda inputs: self.dist_class(inputs, self.model))
        if self.config["model"]["custom_action_dist"] is None:
            return bound(*arrays)
        return self.model_runner.in_backend(bound, *arrays)  # A user's may take only tensors.

    # Learning.

    def _current_hyper(self) -> dict[str, float]:
        return self.hyper.current()

    def load_batch_into_buffer(self, batch: SampleBatch, buffer_index: int = 0) -> int:
        count = super().load_batch_into_buffer(batch, buffer_index)
        batch = self._loaded[buffer_index]
        batch.update(self.derived_columns(batch))
        self.learner.load(batch, buffer_index, self.late_columns)
        return count

    def _shares(self) -> int:
        return self.learner.updater.shares

    def _late_columns(self, batch: SampleBatch, buffer_index: int) -> dict[str, np.ndarray]:
        is_loaded = self.placement.gpus and self._shares() == 1 and batch.device is None
        if is_loaded and not self.model_runner.recurrence and len(self._objectives) == 1:
            # The observations need not cross again.
            obs = self.learner.updater.loaded(SampleBatch.OBS, buffer_index)
            rows = take_rows(obs, slice(batch.count))
            outputs = self.model_runner.in_backend(lambda: run_once(self.model, rows))
        else:
            outputs = self.compute_outputs(batch)
        return self.compute_late_columns(batch, *outputs)

    def _stepping(self, objective: str | None) -> AbstractContextManager[None]:
        """Has the updates of a block step only this objective, if one is named."""
        if objective is None:
            return contextlib.nullcontext()
        self.check_objective(objective)
        return self.learner.choosing(objective)

    def objective_names(self) -> list[str]:
        return [objective.name for objective in self._objectives if objective.name]

    @locked
    def learn_on_batch(self, batch: SampleBatch, objective: str | None = None) -> dict[str, Any]:
        count = self.load_batch_into_buffer(batch, _OWN_BUFFER)
        with self._stepping(objective):
            self._after_update(info := self.learner.train([np.arange(count)], _OWN_BUFFER), 1)
        self.weights_version = self.learned_version = self.weights_version + 1
        self._statistics.update(self._loaded[_OWN_BUFFER], count)
        return info

    @locked
    def learn_epochs(
        self, *arguments: Any, objective: str | None = None, **keywords: Any
    ) -> dict[str, Any]:
        with self._stepping(objective):
            info = super().learn_epochs(*arguments, **keywords)
        self.finish_learning()
        return info

    def _update_on(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        with self._statistics.deferred(self._loaded[buffer_index], len(minibatches[0])):
            if self._overrides("learn_on_batch"):
                return super()._update_on(minibatches, buffer_index)
            info = self.learner.train(minibatches, buffer_index)
            self._after_update(info, len(minibatches))
            return info

    def _after_update(self, info: Mapping[str, Any], updates: int) -> None:
        """Called after so many `updates`, for a method that moves a scalar of `hyper` by them."""

    def finish_learning(self) -> None:
        if self.buffers:
            with self.lock:
                self._statistics.flush()

    @locked
    def compute_gradients(
        self, batch: SampleBatch, objective: str | None = None
    ) -> tuple[Arrays, dict[str, Any]]:
        """Returns the unclipped gradient of each trained weight, by name, and an `info`.

        The gradients are NumPy arrays, and no step is taken. `info["learner_stats"]` holds the
        statistics. With `objective`, only the loss and the weights of that objective count.
        """
        count = self.load_batch_into_buffer(batch, _OWN_BUFFER)
        with self._stepping(objective):
            gradients, info = self.learner.gradients(_OWN_BUFFER)
        self._statistics.update(self._loaded[_OWN_BUFFER], count)
        return gradients, info

    @locked
    def apply_gradients(
        self, gradients: Mapping[str, np.ndarray], objective: str | None = None
    ) -> None:
        """Clips gradients such as `compute_gradients` returns, and takes one step."""
        with self._stepping(objective):
            self.learner.apply(gradients)
        self.weights_version = self.learned_version = self.weights_version + 1

    # Weights and state.

    def add_weights(self, weights: Mapping[str, np.ndarray], trained: bool = True) -> None:
        """Makes these arrays weights of the model, under their names. Call it in `add_parts`.

        A loss reads them from `tensors()`. Unless they are `trained`, no optimizer moves them.
        """
        self.model_runner.add_weights(weights, trained)

    def tensors(self) -> dict[str, Tensor]:
        """In a loss: returns the weights that `add_weights` added, as tensors by name."""
        return self.model_runner.tensors()

    @locked
    def run_parts(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        """Returns `function(tensors(), *arrays)` outside a loss, from arrays to arrays."""
        return self.model_runner.with_tensors(function, *arrays)

    def copy_of_model(self) -> Any:
        """Returns another model with the same weights, such as for a target network."""
        return self.model_runner.copy_of_model()

    @locked
    def get_weights(self) -> Arrays:
        """Returns copies of the model's weights, buffers and attributes, and the filters'."""
        return self.model_runner.get_weights()

    def weights_to_copy(self) -> Arrays:
        if getattr(self.get_weights, "__func__", None) is not GradientPolicy.get_weights:
            return self.get_weights()
        return self.model_runner.get_weights(copy=False)

    @locked
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes all of them, or raises and takes none. A leading `module.` is dropped."""
        self.model_runner.set_weights(weights)
        self.weights_version += 1

    @locked
    def get_state(self) -> dict[str, Any]:
        self.finish_learning()
        return (
            super().get_state()
            | {"learner": self.learner.get_state(), "noise": self.noise_state}
            | self.model_runner.get_state()
        )

    @locked
    def set_state(self, state: Mapping[str, Any]) -> None:
        with generators_kept([self]):
            state = {**state, "weights": self.model_runner.weights_to_restore(state)}
        super().set_state(state)
        self.model_runner.set_state(state)
        self._statistics.pending, self.noise_state = None, state.get("noise")
        if state["learner"] is not None:
            self.learner.set_state(state["learner"])


def build_policy_class(
    name: str, framework: str | None = None, *, loss_fn: Callable[..., Any], **parts: Any
) -> type[GradientPolicy]:
    """Returns a `GradientPolicy` class called `name` that is made of plain functions.

    `framework` None means any. `loss_fn(policy, model, dist_class, train_batch)` is required.
    The other `parts` are optional:

    - `stats_fn(policy, train_batch)`
    - `postprocess_fn(policy, batch, other_agent_batches, episode)`
    - `extra_action_out_fn(policy, input_dict, state, model, action_dist)`
    - `optimizer_fn(policy, config)`
    - `make_model`, `before_init` and `after_init`, of `(policy, obs_space, action_space, config)`
    - `get_default_config()`, `hyper_keys` and `mixins`
    """
    return GradientPolicy.with_updates(name, framework=framework, loss_fn=loss_fn, **parts)
