"""A policy made of a model, an action distribution and a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.errors import ConfigError, NonFiniteError
from rollflow.core.locks import locked
from rollflow.core.memory import check_fits_in_memory
from rollflow.core.nests import Nest
from rollflow.core.seeding import derive_seed
from rollflow.core.settings import Config, Sections
from rollflow.envs.spaces import has_action_mask
from rollflow.policies import checks, features
from rollflow.policies.backend import (
    FEWEST_WEIGHTS_FOR_THREADS,
    NonFiniteGradient,
    custom_model,
    load_backend,
    run_once,
)
from rollflow.policies.distributions import (
    Distribution,
    custom_distribution,
    distribution_for,
    input_size,
)
from rollflow.policies.hyper import is_pure, pure
from rollflow.policies.network import Network, resolve_model_config
from rollflow.policies.numpy_acting import in_pieces, numpy_actor
from rollflow.policies.ops import Tensor
from rollflow.policies.placement import Placement
from rollflow.policies.policy import FragmentActor, Policy, Weights
from rollflow.policies.schedules import schedule_section
from rollflow.policies.statistics import flat_statistics
from rollflow.policies.subclassing import updated_policy_class

# The weights, Adam's two moments, a gradient, and the copies kept in case an update fails.
_BYTES_PER_WEIGHT = 4 * 8
# For `learn_on_batch` and `compute_gradients`, so that they leave loaded batches alone.
_OWN_BUFFER = -1


class GradientPolicy(Policy):
    """Subclasses define `loss`. Batches hold raw observations; the model sees normalised ones."""

    uses_normalizers = True
    supports_towers = True
    """Set it to false if the loss is no mean over rows, and so cannot be split among towers."""
    late_columns: tuple[str, ...] = ()
    """Columns that depend on the learner's weights, and so are computed just before an update."""
    hyper_keys: tuple[str, ...] = ()
    """The config keys besides `lr` that become scalars in `hyper`, unless they are None."""

    def __init__(
        self, observation_space: Space, action_space: Space, config: Config | None = None
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._masked = has_action_mask(self.observation_space)
        self.config["model"] = resolve_model_config(self.config["model"], self.observation_layout)
        self.dist_class = distribution_for(self.action_layout)
        self.num_outputs = sum(map(input_size, self.action_layout.leaves))
        if self.config["model"]["custom_action_dist"] is not None:
            self.dist_class, self.num_outputs = custom_distribution(
                self.action_space, self.config["model"]
            )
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
        self.model = self.backend.make_model(
            self.make_model, self.observation_layout, self.placement
        )
        self._in_numpy = False
        self._runner = self.backend.make_runner(self.model, may_trace=False)
        checks.check_model_outputs(self, self._run_model)  # Lazy layers make their weights here.
        self.reseed(self.config.get("worker_index", 0))
        impure = [hook.__name__ for hook in (self.loss, self.stats) if not is_pure(hook)]
        self.learner = self.backend.make_learner(
            self.model,
            self._objective,
            f"{type(self).__name__}'s {impure[0]} is not marked @pure" if impure else None,
            self.hyper,
            self.config,
            self.make_optimizer(),
        )
        may_trace = not impure and self.config["compile"] is not False
        self._runner = self.backend.make_runner(self.model, may_trace)
        self._in_numpy = self._can_act_in_numpy()
        self._acts_in_backend = (
            self.config["model"]["custom_action_dist"] is not None
            or type(self).extra_action_out is not GradientPolicy.extra_action_out
        )
        self.after_init()
        self.on_global_var_update({})

    @classmethod
    def all_sections(cls) -> Sections:
        return *cls.config_sections, schedule_section(tuple(cls.hyper_keys))

    def _is_known_to_be_small(self) -> bool:
        settings = self.config["model"]
        if settings["custom_model"] or type(self).make_model is not GradientPolicy.make_model:
            return False
        network = Network(self.observation_layout, self.action_layout, self.num_outputs, settings)
        return network.num_weights() < FEWEST_WEIGHTS_FOR_THREADS

    def _can_act_in_numpy(self) -> bool:
        return type(self.model) is self.backend.DefaultModel and self.model.acts_in_numpy()

    @locked
    def _move_to(self, placement: Placement) -> None:
        self.learner.place(placement)
        self._in_numpy = self._can_act_in_numpy()

    def before_init(self) -> None:
        """Called when `config` and `hyper` are ready, before the model is made."""

    def after_init(self) -> None:
        """Called when the model and the optimizer are ready."""

    def loss(
        self, model: Any, dist_class: Callable[..., Distribution], batch: Mapping[str, Any], /
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """A scalar that is a mean over rows, alone or with a dictionary of statistics."""
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    @pure
    def stats(self, train_batch: Mapping[str, Any]) -> dict[str, Any]:
        """More statistics. Called right after each `loss`."""
        return {}

    def make_model(self) -> Any:
        settings = self.config["model"]
        if settings["custom_model"] is not None:
            return custom_model(
                self.observation_space, self.action_space, self.num_outputs, settings
            )
        network = Network(self.observation_layout, self.action_layout, self.num_outputs, settings)
        check_fits_in_memory(
            _BYTES_PER_WEIGHT * network.num_weights(),
            f"A model of {network.num_weights():,} weights",
            lambda _: "Make 'model.fcnet_hiddens' narrower.",
        )
        rng = np.random.default_rng(derive_seed(self.config["seed"], "weights"))
        return self.backend.DefaultModel(network, network.initial_weights(rng))

    def copy_of_model(self) -> Any:
        """Another model with the same weights, such as for a target network."""
        copy = self.backend.make_model(self.make_model, self.observation_layout, self.placement)
        checks.check_model_outputs(self, self.backend.make_runner(copy, may_trace=False))
        self.backend.set_weights(copy, self.backend.get_weights(self.model))
        return copy

    def make_optimizer(self) -> Any:
        """An optimizer of the backend's, or None for the built-in Adam, which compiles."""
        return None

    @locked
    def compute_actions(
        self, obs: Nest, state: Sequence[Any] | None = None, explore: bool = True
    ) -> tuple[Nest, list[Any], dict[str, Any]]:
        if self._acts_in_backend:
            with self.backend.acting(self.model):
                obs = self.backend.to_tensors(self._normalized(obs), self.model)
                batch, (inputs, values) = {SampleBatch.OBS: obs}, run_once(self.model, obs)
                distribution = self.dist_class(inputs, self.model)
                actions = distribution.sample() if explore else distribution.deterministic_sample()
                extras = _extras(distribution, actions, inputs, values)
                extras |= self.extra_action_out(batch, [], self.model, distribution)
            return self.backend.to_arrays(actions), [], self.backend.to_arrays(extras)
        inputs, values = self._run_model(obs)
        distribution = self.dist_class(inputs, self.model)
        actions = distribution.sample(self.rng) if explore else distribution.deterministic_sample()
        return actions, [], _extras(distribution, actions, inputs, values)

    def fragment_actor(self, explore: bool) -> FragmentActor:
        is_stock = getattr(self.compute_actions, "__func__", None) is GradientPolicy.compute_actions
        if self._in_numpy and is_stock and not self._acts_in_backend:
            return numpy_actor(self, explore)
        return super().fragment_actor(explore)

    def extra_action_out(
        self, input_dict: Mapping[str, Any], state: list[Any], model: Any, action_dist: Any
    ) -> dict[str, Tensor]:
        """More columns, from the model as it stands after choosing these actions."""
        return {}

    @locked
    def compute_values(self, obs: Nest) -> np.ndarray:
        if self._in_numpy:
            return self.model.network.values_alone(self.model.arrays(), self._normalized(obs))
        values = self._run_model(obs)[1]
        if values is None:
            raise ConfigError(f"{type(self.model).__name__} needs a value_function() method.")
        return values

    def logp_of(self, dist_inputs: np.ndarray, actions: Nest) -> np.ndarray:
        if self.config["model"]["custom_action_dist"] is None:
            return self.dist_class(dist_inputs, self.model).logp(actions)
        with self.backend.acting(self.model):
            inputs, actions = self.backend.to_tensors((dist_inputs, actions), self.model)
            return self.backend.to_arrays(self.dist_class(inputs, self.model).logp(actions))

    def _run_model(self, obs: Nest) -> tuple[np.ndarray, np.ndarray | None]:
        obs = self._normalized(obs)
        if not self._in_numpy:
            return self._runner(obs)
        inputs, values = self.model.network(self.model.arrays(), obs)
        return features.masked_logits(inputs, obs) if self._masked else inputs, values

    def _normalized(self, obs: Nest) -> Nest:
        return self.normalizers.normalize(np.asarray(obs) if type(obs) is list else obs)

    def _objective(self, train_batch: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        result = self.loss(self.model, self.dist_class, train_batch)
        loss, statistics = result if isinstance(result, tuple) else (result, {})
        checks.check_loss(self, loss)
        return loss, flat_statistics({"total_loss": loss, **statistics, **self.stats(train_batch)})

    def load_batch_into_buffer(self, batch: SampleBatch, buffer_index: int = 0) -> int:
        count = super().load_batch_into_buffer(batch, buffer_index)
        batch = self._loaded[buffer_index]
        observations = (SampleBatch.OBS, SampleBatch.NEXT_OBS)

        def read(name: str) -> Nest:
            return self.normalizers.normalize(batch[name]) if name in observations else batch[name]

        on_demand = [name for name in (SampleBatch.NEXT_OBS, SampleBatch.DONES) if name in batch]
        names = frozenset([*batch.keys(), *on_demand]) - set(self.late_columns)
        self.learner.load(names, read, buffer_index)
        return count

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: np.ndarray, values: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The `late_columns`, from the model's outputs for `batch` with the weights of now."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_late_columns.")

    def _add_late_columns(self, buffer_index: int) -> None:
        if not self.late_columns:
            return
        batch = self._loaded[buffer_index]
        if self.placement.gpus:  # The observations are on the device already.
            with self.backend.acting(self.model):
                loaded = self.learner.loaded(SampleBatch.OBS, buffer_index)
                outputs = run_once(self.model, take_rows(loaded, slice(batch.count)))
            inputs, values = map(self.backend.to_arrays, outputs)
        elif self._in_numpy:
            inputs, values = in_pieces(self._run_model, batch[SampleBatch.OBS])
        else:
            inputs, values = self._run_model(batch[SampleBatch.OBS])
        batch.update(self.compute_late_columns(batch, inputs, values))
        self.learner.add_columns(self.late_columns, buffer_index)

    @locked
    def learn_on_batch(self, batch: SampleBatch) -> dict[str, Any]:
        rows = [np.arange(self.load_batch_into_buffer(batch, _OWN_BUFFER))]
        info = self._train(rows, _OWN_BUFFER)
        self.weights_version += 1
        return info

    def _update_on(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        if type(self).learn_on_batch is not GradientPolicy.learn_on_batch:
            return super()._update_on(minibatches, buffer_index)
        return self._train(minibatches, buffer_index)

    def _train(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        self._add_late_columns(buffer_index)
        try:
            updates = self.learner.train(minibatches, buffer_index)
        except NonFiniteGradient as failure:
            raise self._non_finite(failure.statistics, buffer_index) from None
        return updates.info(minibatches, self._current_hyper())

    def _current_hyper(self) -> dict[str, float]:
        return {f"cur_{name}": value for name, value in self.hyper.numbers().items()}

    def _non_finite(self, statistics: Sequence[str], buffer_index: int) -> NonFiniteError:
        source = checks.non_finite_source(self._loaded[buffer_index], statistics)
        return NonFiniteError(
            f"{type(self).__name__}'s gradient is not finite: {source}. "
            "The weights and the optimizer are as they were before this batch."
        )

    @locked
    def compute_gradients(self, batch: SampleBatch) -> tuple[Weights, dict[str, Any]]:
        """The unclipped gradient of each trained weight, by name, and an `info`."""
        rows = np.arange(self.load_batch_into_buffer(batch, _OWN_BUFFER))
        self._add_late_columns(_OWN_BUFFER)
        gradients, updates = self.learner.host_gradients(rows, _OWN_BUFFER)
        if not all(np.isfinite(gradient).all() for gradient in gradients.values()):
            raise self._non_finite(updates.non_finite(), _OWN_BUFFER)
        return gradients, updates.info([rows], self._current_hyper())

    @locked
    def apply_gradients(self, gradients: Mapping[str, np.ndarray]) -> None:
        """Clips the gradients and takes one step."""
        try:
            self.learner.apply_host_gradients(gradients)
        except NonFiniteGradient:
            bad = [name for name, g in gradients.items() if not np.isfinite(g).all()]
            raise NonFiniteError(
                f"The gradient given for {', '.join(bad) or 'the weights'} has no finite norm. "
                "The weights and the optimizer are as they were."
            ) from None
        self.weights_version += 1

    @locked
    def get_weights(self) -> Weights:
        """A copy of each of the model's weights and buffers, and of the normalisers' moments."""
        return self.backend.get_weights(self.model) | self.normalizers.get_weights()

    @locked
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Takes all of them, or raises and takes none. A leading `module.` is dropped."""
        own = {**self.backend.weight_shapes(self.model), **self.normalizers.get_weights()}
        weights = checks.fitting_weights(weights, own, self.backend.to_arrays)
        self.backend.set_weights(self.model, weights)
        self.normalizers.set_weights(weights)
        self.weights_version += 1

    @locked
    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "learner": self.learner.get_state()}

    @locked
    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if state["learner"] is not None:
            self.learner.set_state(state["learner"])

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """A subclass with other values for any of `build_policy_class`'s arguments."""
        return updated_policy_class(cls, name, changes)


def _extras(distribution: Any, actions: Nest, inputs: Tensor, values: Any) -> dict[str, Any]:
    extras = {
        SampleBatch.ACTION_LOGP: distribution.logp(actions),
        SampleBatch.ACTION_DIST_INPUTS: inputs,
    }
    if values is not None:
        extras[SampleBatch.VF_PREDS] = values
    return extras
