"""A policy whose model is trained on a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.errors import NonFiniteError
from rollflow.core.locks import locked
from rollflow.core.nests import Nest
from rollflow.distributions.base import (
    Distribution,
)
from rollflow.learning.hyper import is_pure, pure
from rollflow.learning.placement import Placement
from rollflow.learning.sequences import GRID, SequenceModel, Sequences
from rollflow.learning.statistics import flat_statistics
from rollflow.learning.updater import NonFiniteGradient
from rollflow.learning.weight_groups import WeightGroup, check_groups
from rollflow.models.calls import run_once
from rollflow.policies import checks
from rollflow.policies.model_policy import ModelPolicy
from rollflow.policies.numpy_acting import RecordedActing
from rollflow.policies.policy import Weights
from rollflow.policies.randomness import generators_kept
from rollflow.policies.subclassing import updated_policy_class
from rollflow.tensors.ops import Tensor

# For `learn_on_batch` and `compute_gradients`, so that they leave loaded batches alone.
_OWN_BUFFER = -1


class GradientPolicy(ModelPolicy):
    """Subclasses define `loss`. Batches hold raw observations; the model sees normalised ones."""

    supports_towers = True
    """Set it to false if the loss is no mean over rows, and so cannot be split among towers."""
    late_columns: tuple[str, ...] = ()
    """Columns that depend on the learner's weights, and so are computed just before an update."""

    def _finish_init(self) -> None:
        impure = [hook.__name__ for hook in (self.loss, self.stats) if not is_pure(hook)]
        untraceable = self.buffers and self.buffers.attributes.untraceable
        if impure:
            untraceable = f"{type(self).__name__}'s {impure[0]} is not marked @pure"
        optimizer, groups = self.make_optimizer(), self.weight_groups()
        names = list(self.backend.weight_shapes(self.model))
        check_groups(groups, names, self.hyper, optimizer is not None)
        self.learner = self.backend.make_updater(
            self.model,
            self._objective,
            untraceable,
            self.hyper,
            self.config,
            optimizer,
            groups,
        )
        may_trace = not untraceable and self.config["compile"] is not False
        self._runner = self._make_runner(self.model, may_trace)
        # Callbacks may look at what the model keeps of each step.
        is_own = type(self.model) is not self.backend.DefaultModel
        wanted = may_trace and is_own and not self.config.get("callbacks")
        if wanted and (recorder := self.backend.make_recorder(self.model)):
            self._recorded = RecordedActing(recorder, self._runner)
        self._beside: dict[int, dict[str, Nest]] = {}
        """What is loaded with each buffer's batch, but has no row for each of its own."""
        self._sequences: dict[int, Sequences] = {}
        self._unobserved: tuple[SampleBatch, int] | None = None
        """A batch that the running statistics have yet to see, and the size of its minibatches."""
        self._is_in_epochs = False

    @locked
    def _move_to(self, placement: Placement) -> None:
        self.learner.place(placement)
        self._in_numpy = self._can_act_in_numpy()

    def loss(
        self, model: Any, dist_class: Callable[..., Distribution], batch: Mapping[str, Any], /
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """A scalar that is a mean over rows, alone or with a dictionary of statistics."""
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    @pure
    def stats(self, train_batch: Mapping[str, Any]) -> dict[str, Any]:
        """More statistics. Called right after each `loss`."""
        return {}

    def make_optimizer(self) -> Any:
        """An optimizer of the backend's, or None for the built-in Adam, which compiles."""
        return None

    def weight_groups(self) -> Sequence[WeightGroup]:
        """Weights that have a learning rate or a gradient clip of their own."""
        return ()

    def _objective(self, train_batch: Any) -> tuple[Tensor, dict[str, Any]]:
        model = SequenceModel(self.model, train_batch) if self.recurrence else self.model
        result = self.loss(model, self.dist_class, train_batch)
        loss, statistics = result if isinstance(result, tuple) else (result, {})
        checks.check_loss(self, loss)
        return loss, flat_statistics({"total_loss": loss, **statistics, **self.stats(train_batch)})

    def load_batch_into_buffer(self, batch: SampleBatch, buffer_index: int = 0) -> int:
        count = super().load_batch_into_buffer(batch, buffer_index)
        batch = self._loaded[buffer_index]
        batch.update(self.derived_columns(batch))
        observations = (SampleBatch.OBS, SampleBatch.NEXT_OBS)
        beside = self._beside[buffer_index] = {}
        if self.recurrence is not None:
            self._sequences[buffer_index] = Sequences(batch, self.recurrence.num_states)
            beside |= self._sequences[buffer_index].columns()

        def read(name: str) -> Nest:
            if name in beside:
                return beside[name]
            return self.normalizers.normalize(batch[name]) if name in observations else batch[name]

        on_demand = [name for name in (SampleBatch.NEXT_OBS, SampleBatch.DONES) if name in batch]
        names = frozenset([*batch.keys(), *on_demand, *beside]) - set(self.late_columns)
        self.learner.load(names, read, buffer_index)
        return count

    def derived_columns(self, batch: SampleBatch) -> dict[str, np.ndarray]:
        """Columns for the loss that NumPy makes from the whole batch, when that is loaded."""
        return {}

    def compute_late_columns(
        self, batch: SampleBatch, dist_inputs: np.ndarray, values: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The `late_columns`, from the model's outputs for `batch` with the weights of now."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_late_columns.")

    def _prepare(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> None:
        """Loads whatever depends on the weights of now, or on these minibatches."""
        if self.recurrence is not None:
            sizes = self.placement.towers, self.config["model"]["max_seq_len"]
            grid = self._sequences[buffer_index].grid_for(minibatches, *sizes)
            self._load_more({GRID: grid}, buffer_index)
        if self.late_columns:
            self._add_late_columns(buffer_index)

    def _load_more(self, columns: Mapping[str, Nest], buffer_index: int) -> None:
        self._beside[buffer_index] |= columns
        self.learner.add_columns(list(columns), buffer_index)

    def _add_late_columns(self, buffer_index: int) -> None:
        batch = self._loaded[buffer_index]
        if self.placement.gpus and not self.recurrence:  # The observations are there already.
            with self.backend.acting(self.model):
                loaded = self.learner.loaded(SampleBatch.OBS, buffer_index)
                outputs = run_once(self.model, take_rows(loaded, slice(batch.count)))
            inputs, values = map(self.backend.to_arrays, outputs)
        else:
            inputs, values = self.compute_outputs(batch)
        batch.update(self.compute_late_columns(batch, inputs, values))
        self.learner.add_columns(self.late_columns, buffer_index)

    @locked
    def learn_on_batch(self, batch: SampleBatch) -> dict[str, Any]:
        rows = [np.arange(self.load_batch_into_buffer(batch, _OWN_BUFFER))]
        info = self._train(rows, _OWN_BUFFER)
        self.weights_version = self.learned_version = self.weights_version + 1
        if not self._is_in_epochs:
            self._update_statistics(self._loaded[_OWN_BUFFER], len(rows[0]))
        return info

    @locked
    def learn_epochs(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        info = super().learn_epochs(*arguments, **keywords)
        self.finish_learning()
        return info

    @locked
    def _learn(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        """The running statistics wait, so that every minibatch is seen as it was sampled."""
        batch = self._loaded[buffer_index]
        if self._unobserved is not None and self._unobserved[0] is not batch:
            self.finish_learning()
        self._is_in_epochs = True
        try:
            info = super()._learn(minibatches, buffer_index)
        finally:
            self._is_in_epochs = False
        if self.buffers is not None:
            self._unobserved = self._unobserved or (batch, len(minibatches[0]))
        return info

    def finish_learning(self) -> None:
        if self.buffers is not None:
            with self.lock:
                self.backend.eval_mode(self.model)
                if self._unobserved is not None:
                    unobserved, self._unobserved = self._unobserved, None
                    self._update_statistics(*unobserved)

    def _update_statistics(self, batch: SampleBatch, minibatch_size: int) -> None:
        """Shows the model each row once in training mode. One row alone has no variance."""
        if self.buffers is None or batch.count < 2 or not self.buffers.may_move():
            return
        run = self._make_runner(self.model, may_trace=False)
        obs = self._normalized(batch[SampleBatch.OBS])
        # Neighbouring rows are alike, so each part takes its rows from all over the batch.
        parts = max(batch.count // max(minibatch_size, 2), 1)

        def forward() -> None:
            if self.recurrence is not None:
                self.compute_outputs(batch)
                return
            for first in range(parts):
                run(take_rows(obs, slice(first, None, parts)))

        self.buffers.update(forward)

    def _update_on(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        if type(self).learn_on_batch is not GradientPolicy.learn_on_batch:
            return super()._update_on(minibatches, buffer_index)
        return self._train(minibatches, buffer_index)

    def _train(self, minibatches: list[np.ndarray], buffer_index: int) -> dict[str, Any]:
        self._prepare(minibatches, buffer_index)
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
        self._prepare([rows], _OWN_BUFFER)
        gradients, updates = self.learner.host_gradients(rows, _OWN_BUFFER)
        if not all(np.isfinite(gradient).all() for gradient in gradients.values()):
            raise self._non_finite(updates.non_finite(), _OWN_BUFFER)
        self._update_statistics(self._loaded[_OWN_BUFFER], len(rows))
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
        self.weights_version = self.learned_version = self.weights_version + 1

    @locked
    def get_state(self) -> dict[str, Any]:
        self.finish_learning()
        state = {**super().get_state(), "learner": self.learner.get_state()}
        if self.buffers is not None:
            state["trainable"] = self.buffers.get_trainable()
            state["unchanged_attributes"] = self.buffers.attributes.unchanged()
        return state

    @locked
    def set_state(self, state: Mapping[str, Any]) -> None:
        weights = state["weights"]
        if self.buffers is not None:  # What a constructor makes of its settings is a setting too.
            with generators_kept([self]):
                names, twin = state.get("unchanged_attributes", ()), self._new_model
                own = self.buffers.attributes.as_made(
                    names, weights, lambda: self._attributes_of(twin())
                )
            weights = {name: weight for name, weight in weights.items() if name not in own}
        super().set_state({**state, "weights": weights})
        if self.buffers is not None:
            self.buffers.attributes.reset(keeping=weights)
            self.buffers.set_trainable(state.get("trainable", {}))
            self._unobserved = None
        if state["learner"] is not None:
            self.learner.set_state(state["learner"])

    @classmethod
    def with_updates(cls, name: str | None = None, **changes: Any) -> type[Self]:
        """A subclass with other values for any of `build_policy_class`'s arguments."""
        return updated_policy_class(cls, name, changes)
