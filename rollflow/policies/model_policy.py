"""A policy that acts with a model and an action distribution."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space

from rollflow.backends.backend import FEWEST_WEIGHTS_FOR_THREADS, Runner, load_backend
from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.nests import Nest
from rollflow.core.seeding import derive_seed, global_generators_kept, global_random_state
from rollflow.core.settings import Config, Sections
from rollflow.distributions.catalog import custom_distribution, distribution_for
from rollflow.distributions.composite import input_size
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.learning.schedules import schedule_section
from rollflow.learning.sequences import Sequences
from rollflow.models import features
from rollflow.models.attributes import ModelAttributes, generators_moved
from rollflow.models.buffers import ModelBuffers
from rollflow.models.calls import run_once
from rollflow.models.custom import custom_model
from rollflow.models.network import Network, resolve_model_config
from rollflow.models.recurrence import Recurrence, run_step
from rollflow.models.recurrent_network import MEMORY_KEYS, RecurrentNetwork
from rollflow.policies import checks
from rollflow.policies.numpy_acting import RecordedActing, in_pieces, numpy_actor
from rollflow.policies.policy import FragmentActor, Policy, Weights
from rollflow.tensors.ops import Tensor

# The weights, Adam's two moments, a gradient, and the copies kept in case an update fails.
_BYTES_PER_WEIGHT = 4 * 8


class ModelPolicy(Policy):
    """The half of `GradientPolicy` that makes the model, acts with it and has its weights."""

    uses_normalizers = True
    rescales_actions: ClassVar[bool] = True
    hyper_keys: tuple[str, ...] = ()
    """The config keys besides `lr` that become scalars in `hyper`, unless they are None."""

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._masked = has_action_mask(self.observation_space)
        self.config["model"] = resolve_model_config(self.config["model"], self.observation_layout)
        self.dist_class, self.num_outputs = self._make_distribution()
        features.check_action_mask(self.observation_layout, self.action_layout, self.num_outputs)
        self.backend = load_backend(self.config["framework"])
        self.backend.start(self.config, self._is_known_to_be_small())
        self.hyper = self.backend.make_hyper(self.placement)
        self.hyper.lock = self.lock
        for key in ("lr", *self.hyper_keys):
            if key not in self.config:
                raise ConfigError(f"{key!r} is in hyper_keys, so it needs a default in the config.")
            if self.config[key] is not None or self.config[f"{key}_schedule"]:
                self.hyper[key] = self.config[key] or 0
        self.on_global_var_update({})

        seed = self.config["seed"]
        self.backend.seed_generator(derive_seed(seed, "weights"))
        self.before_init()
        generators = global_random_state()
        self.model = self.backend.make_model(
            self.make_model, self.observation_layout, self.placement
        )
        drew_in_python, drew_in_numpy = generators_moved(generators)
        self._in_numpy = False
        self._recorded: RecordedActing | None = None
        self.recurrence: Recurrence | None = Recurrence.of(
            self.model, self.action_layout, self.config["model"], self.backend
        )
        self._runner = self._make_runner(self.model, may_trace=False)
        self._check_model()
        if type(self.model) is not self.backend.DefaultModel:
            # Keras draws its own seeds from Python's generator.
            is_random = drew_in_numpy or (drew_in_python and self.config["framework"] == "torch")
            self.buffers = self._find_buffers(is_random)
        self.reseed(self.config.get("worker_index", 0))
        self.add_parts(np.random.default_rng(derive_seed(seed, "parts")))
        self._finish_init()
        self._in_numpy = self._can_act_in_numpy()
        self._acts_in_backend = (
            self.config["model"]["custom_action_dist"] is not None
            or type(self).extra_action_out is not ModelPolicy.extra_action_out
        )
        self.after_init()
        self.on_global_var_update({})

    @classmethod
    def all_sections(cls) -> Sections:
        return *cls.config_sections, schedule_section(tuple(cls.hyper_keys))

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        """`dist_class`, and how many inputs it takes."""
        if self.config["model"]["custom_action_dist"] is not None:
            return custom_distribution(self.action_scaling.space, self.config["model"])
        size = sum(map(input_size, self.action_layout.leaves))
        return distribution_for(SpaceLayout(self.action_scaling.space, "actions")), size

    def _make_network(self, **options: Any) -> Network:
        layouts = self.observation_layout, self.action_layout
        if any(self.config["model"][key] for key in MEMORY_KEYS):
            return RecurrentNetwork(*layouts, self.num_outputs, self.config["model"])
        return Network(*layouts, self.num_outputs, self.config["model"], **options)

    def _make_runner(self, model: Any, may_trace: bool) -> Runner:
        return self.backend.make_runner(model, may_trace, run_step if self.recurrence else run_once)

    def _check_model(self) -> None:
        """Lazy layers make their weights here."""
        checks.check_model_outputs(self, self._run_model)

    def _find_buffers(self, is_random: bool) -> ModelBuffers:
        def forward() -> None:
            self._run_model(checks.trial_observations(self.observation_layout))

        with global_generators_kept():
            attributes = ModelAttributes(
                self.model, self.backend, forward, checks.TRIAL_ROWS, is_random
            )
            return ModelBuffers(self.model, self.backend, attributes, forward)

    def _finish_init(self) -> None:
        """Called when the model has all its weights."""

    def _is_known_to_be_small(self) -> bool:
        settings = self.config["model"]
        if settings["custom_model"] or type(self).make_model is not ModelPolicy.make_model:
            return False
        return self._make_network().num_weights() < FEWEST_WEIGHTS_FOR_THREADS

    def _can_act_in_numpy(self) -> bool:
        return type(self.model) is self.backend.DefaultModel and self.model.acts_in_numpy()

    def before_init(self) -> None:
        """Called when `config` and `hyper` are ready, before the model is made."""

    def add_parts(self, rng: np.random.Generator) -> None:
        """Called when the model is made, and the optimizer not yet. The place for `add_weights`."""

    def add_weights(self, weights: Mapping[str, np.ndarray], trained: bool = True) -> None:
        """Makes them part of the model, whoever wrote it. A loss reads them from `tensors()`."""
        self.backend.add_weights(self.model, weights, trained)

    def tensors(self) -> dict[str, Tensor]:
        """The weights that `add_weights` added, by name."""
        return self.backend.added_weights(self.model)

    @locked
    def run_parts(self, function: Callable[..., Nest], *arrays: Nest) -> Nest:
        """`function(tensors(), *arrays)` outside a loss. It takes arrays, and gives arrays."""
        if self._in_numpy:
            return function(self.model.arrays(), *arrays)
        with self.backend.acting(self.model):
            given = (self.backend.to_tensors(nest, self.model) for nest in arrays)
            return self.backend.to_arrays(function(self.tensors(), *given))

    def after_init(self) -> None:
        """Called when the model and the optimizer are ready."""

    def make_model(self) -> Any:
        settings = self.config["model"]
        if settings["custom_model"] is not None:
            return custom_model(
                self.observation_space, self.action_scaling.space, self.num_outputs, settings
            )
        network = self._make_network()
        check_fits_in_memory(
            _BYTES_PER_WEIGHT * network.num_weights(),
            f"A model of {network.num_weights():,} weights",
            lambda _: "Make 'model.fcnet_hiddens' narrower.",
        )
        rng = np.random.default_rng(derive_seed(self.config["seed"], "weights"))
        return self.backend.DefaultModel(network, network.initial_weights(rng))

    def copy_of_model(self) -> Any:
        """Another model with the same weights, such as for a target network."""
        copy = self._new_model()
        self.backend.set_weights(copy, self.backend.get_weights(self.model))
        if self.buffers is not None:
            self._attributes_of(copy).set(self.buffers.attributes.get())
        return copy

    def _attributes_of(self, model: Any) -> ModelAttributes:
        return ModelAttributes(model, self.backend, lambda: None, 0, is_random=False)

    def _new_model(self) -> Any:
        copy = self.backend.make_model(self.make_model, self.observation_layout, self.placement)
        run, memory = self._make_runner(copy, may_trace=False), self.recurrence
        checks.check_model_outputs(
            self, lambda obs: run(memory.given(obs, None) if memory else obs)
        )
        return copy

    def get_initial_state(self) -> list[np.ndarray]:
        return [part.copy() for part in self.recurrence.initial] if self.recurrence else []

    def state_with_rewards(self, state: Sequence[Any], rewards: Any) -> list[np.ndarray]:
        return self.recurrence.with_rewards(state, rewards) if self.recurrence else list(state)

    @locked
    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        if self._acts_in_backend:
            actions, after, extras = self._act_in_backend(obs, state, explore)
        else:
            inputs, values, *after = self._run_model(obs, state)
            distribution = self.dist_class(inputs, self.model)
            actions = (
                distribution.sample(self.rng) if explore else distribution.deterministic_sample()
            )
            extras = _extras(distribution, actions, inputs, values)
        if (memory := self.recurrence) is None:
            return actions, [], extras
        if memory.input_columns:
            given = memory.given(obs, state)[0]
            extras |= {name: given[name] for name in memory.input_columns}
        return actions, memory.after(after, actions), extras

    def _act_in_backend(self, obs: Nest, state: Any, explore: bool) -> tuple[Nest, Any, Any]:
        obs, memory = self._normalized(obs), self.recurrence
        with self.backend.acting(self.model):
            given = self.backend.to_tensors(memory.given(obs, state) if memory else obs, self.model)
            inputs, values, *after = (run_step if memory else run_once)(self.model, given)
            batch, before = given if memory else ({SampleBatch.OBS: given}, [])
            distribution = self.dist_class(inputs, self.model)
            actions = distribution.sample() if explore else distribution.deterministic_sample()
            extras = _extras(distribution, actions, inputs, values)
            extras |= self.extra_action_out(batch, before, self.model, distribution)
        to_arrays = self.backend.to_arrays
        return to_arrays(actions), to_arrays(after), to_arrays(extras)

    def fragment_actor(self, explore: bool) -> FragmentActor:
        self.finish_learning()
        is_stock = getattr(self.compute_actions, "__func__", None) is ModelPolicy.compute_actions
        if is_stock and not (self._acts_in_backend or self.recurrence):
            if self._in_numpy:
                return numpy_actor(self, explore)
            if self._recorded and not (self._recorded.has_failed or self.placement.gpus):
                return self._recorded.actor(self, explore, super().fragment_actor(explore))
        return super().fragment_actor(explore)

    def extra_action_out(
        self, input_dict: Mapping[str, Any], state: list[Any], model: Any, action_dist: Any
    ) -> dict[str, Tensor]:
        """More columns, from the model as it stands after choosing these actions."""
        return {}

    @locked
    def compute_values(self, obs: Nest, state: Sequence[Any] | None = None) -> np.ndarray:
        if self._in_numpy and not self.recurrence:
            values = self.model.network.values_alone(self.model.arrays(), self._normalized(obs))
        else:
            values = self._run_model(obs, state)[1]
        if values is None:
            raise ConfigError(
                f"{type(self).__name__}'s model gives no values. "
                "A model of your own needs a value_function() method."
            )
        return values

    @locked
    def compute_outputs(self, batch: SampleBatch) -> tuple[np.ndarray, np.ndarray | None]:
        """The distribution inputs and the values of a batch's rows, with the weights of now."""
        obs = batch[SampleBatch.OBS]
        if (memory := self.recurrence) is None:
            return in_pieces(self._run_model, obs) if self._in_numpy else self._run_model(obs)
        columns = {name: batch[name] for name in memory.input_columns}
        columns[SampleBatch.OBS] = self._normalized(obs)
        return Sequences(batch, memory.num_states).run_all(self._run_sequences, columns)

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        """What an exported policy gives, in `ops`, from normalised `obs` and the model's answer."""
        actions = self.dist_class(inputs, self.model).deterministic_sample()
        outputs = {SampleBatch.ACTIONS: actions, SampleBatch.ACTION_DIST_INPUTS: inputs}
        return outputs if values is None else {**outputs, "values": values}

    def logp_of(self, dist_inputs: np.ndarray, actions: Nest) -> np.ndarray:
        return self._with_distributions(
            lambda of, x, taken: of(x).logp(taken), dist_inputs, actions
        )

    def kl_between(self, old_inputs: np.ndarray, new_inputs: np.ndarray) -> np.ndarray:
        return self._with_distributions(lambda of, p, q: of(p).kl(of(q)), old_inputs, new_inputs)

    def _with_distributions(self, function: Callable[..., Tensor], *arrays: Nest) -> np.ndarray:
        """A user's distribution may take only its backend's tensors."""

        def distribution(inputs: Tensor) -> Any:
            return self.dist_class(inputs, self.model)

        if self.config["model"]["custom_action_dist"] is None:
            return function(distribution, *arrays)
        with self.backend.acting(self.model):
            tensors = self.backend.to_tensors(arrays, self.model)
            return self.backend.to_arrays(function(distribution, *tensors))

    def _run_model(self, obs: Nest, state: Sequence[Any] | None = None) -> Any:
        """The distribution inputs, the values, and each part of the model's new state."""
        obs = self._normalized(obs)
        given = self.recurrence.given(obs, state) if self.recurrence else None
        if not self._in_numpy:
            return self._runner(given or obs)
        return self._run_in_numpy(*(given or ({SampleBatch.OBS: obs}, [])))

    def _run_in_numpy(self, columns: Mapping[str, Nest], state: Sequence[Any]) -> tuple[Any, ...]:
        inputs, values, after = self.model.network.run(self.model.arrays(), columns, state)
        if self._masked:
            inputs = features.masked_logits(inputs, columns[SampleBatch.OBS])
        return inputs, values, *after

    def _run_sequences(self, columns: Mapping[str, Nest], state: Any, lengths: np.ndarray) -> Any:
        if self._in_numpy:
            return self._run_in_numpy(columns, state)
        return self._make_runner(self.model, may_trace=False)((columns, state, lengths))

    def _normalized(self, obs: Nest) -> Nest:
        return self.normalizers.normalize(np.asarray(obs) if type(obs) is list else obs)

    @locked
    def get_weights(self) -> Weights:
        """A copy of the model's weights, buffers and attributes, and the normalisers' moments."""
        attributes = {} if self.buffers is None else self.buffers.attributes.get()
        return self.backend.get_weights(self.model) | attributes | self.normalizers.get_weights()

    @locked
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes all of them, or raises and takes none. A leading `module.` is dropped."""
        own = {**self.backend.weight_shapes(self.model), **self.normalizers.get_weights()}
        if self.buffers is not None and isinstance(weights, Mapping):
            weights = self.backend.as_weights(weights)
        fitting = checks.fitting_weights(weights, own, self.backend.to_arrays)
        if self.buffers is not None:
            self.buffers.attributes.set(weights, is_whole=True)
        self.backend.set_weights(self.model, fitting)
        self.normalizers.set_weights(fitting)
        self.weights_version += 1


def _extras(distribution: Any, actions: Nest, inputs: Tensor, values: Any) -> dict[str, Any]:
    extras = {
        SampleBatch.ACTION_LOGP: distribution.logp(actions),
        SampleBatch.ACTION_DIST_INPUTS: inputs,
    }
    if values is not None:
        extras[SampleBatch.VF_PREDS] = values
    return extras
