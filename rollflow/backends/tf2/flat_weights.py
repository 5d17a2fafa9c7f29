"""A model's variables as plain tensors, so that an update is a pure function of them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollflow.backends.tf2 import compat, devices
from rollflow.backends.tf2.constraints import constraints_of
from rollflow.backends.tf2.models import DefaultModel, PolicyModel
from rollflow.backends.tf2.naming import NormalizationTables, refuse_untracked_variables
from rollflow.core.errors import ConfigError
from rollflow.learning.update_rules import trained_layout


def variables_of(model: PolicyModel) -> list[tuple[int, bool]]:
    """Returns each variable's id, and whether it is trained."""
    trained = {id(variable) for variable in model.trainable_variables}
    return [(id(variable), id(variable) in trained) for variable in model.variables]


class FlatWeights:
    """The trained weights as one flat tensor in the shared layout, and the rest as they are."""

    def __init__(self, model: PolicyModel, device: str, trains: Callable[[str], bool]) -> None:
        self._model, self.device = model, device
        refuse_untracked_variables(model)  # Again, now that its layers have been built.
        self._variables = variables_of(model)
        self._tables = NormalizationTables(model)
        # Keras forgets the added losses when its outermost layer returns.
        self._around = model if isinstance(model, DefaultModel) else PolicyModel("loss")
        is_trained, named = dict(self._variables), model.named_weights()
        is_trained |= {id(weight.variable): False for n, weight in named.items() if not trains(n)}
        self.trained = {n: weight for n, weight in named.items() if is_trained[id(weight.variable)]}
        self.layout = trained_layout(model, self.trained)
        self.untrained = [v for v in model.variables if not is_trained[id(v)]]
        weights = {id(weight.variable) for weight in named.values()}
        self.seeds = [variable for variable in self.untrained if id(variable) not in weights]
        # One call each, in place of one for every variable.
        self.read: Callable[[], tuple[tf.Tensor, list[tf.Tensor]]] = compat.traced(self._read)
        self._write_at_once = compat.traced(self._write, *self.read())
        self._constraints = constraints_of(model)
        if self._constraints:  # Or the first step would change the outputs, whatever its size.
            flat, untrained = self.read()
            self.write(self.constrained(flat), untrained)

    def are_current(self) -> bool:
        """False once a variable has been added, replaced, frozen or thawed."""
        return variables_of(self._model) == self._variables and not self._tables.have_changed()

    def split(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Returns each trained weight, in its variable's own layout."""
        parts = zip(self.trained.values(), tf.split(flat, self.layout.sizes), strict=True)
        return [weight.to_own(tf.reshape(part, weight.shape)) for weight, part in parts]

    def join(self, tensors: Sequence[Any]) -> tf.Tensor:
        """The inverse of `split`."""
        parts = zip(self.trained.values(), tensors, strict=True)
        return tf.concat([tf.reshape(weight.to_shared(part), [-1]) for weight, part in parts], 0)

    def upload(self, array: np.ndarray) -> tf.Tensor:
        return devices.upload(array, self.device)

    def download(self, tensor: tf.Tensor) -> np.ndarray:
        return tensor.numpy()

    def constrained(self, flat: tf.Tensor) -> tf.Tensor:
        """Returns the flat weights with each layer's constraints applied."""
        if not self._constraints:
            return flat
        values = self.split(flat)
        for index, weight in enumerate(self.trained.values()):
            for constraint in self._constraints.get(id(weight.variable), ()):
                values[index] = constraint(values[index])
        return self.join(values)

    def _read(self) -> tuple[tf.Tensor, list[tf.Tensor]]:
        flat = self.join([weight.variable for weight in self.trained.values()])
        return flat, [tf.convert_to_tensor(variable) for variable in self.untrained]

    def _write(self, flat: tf.Tensor, untrained: Sequence[tf.Tensor]) -> None:
        variables = [*(weight.variable for weight in self.trained.values()), *self.untrained]
        for variable, value in zip(variables, [*self.split(flat), *untrained], strict=True):
            variable.assign(value)

    def write(self, flat: tf.Tensor, untrained: Sequence[tf.Tensor]) -> None:
        """Assigns the model's variables."""
        self._write_at_once(flat, list(untrained))
        self._model.on_assigned(self.layout.split(flat.numpy()))

    def train_on(
        self,
        weights: Sequence[tf.Tensor],
        untrained: list[tf.Tensor],
        tower: int,
        function: Callable[[], Any],
    ) -> Any:
        """Calls a loss while the model holds these tensors. Its assignments go to `untrained`."""
        seeds = {id(variable) for variable in self.seeds}
        mapping = list(zip((w.variable for w in self.trained.values()), weights, strict=True))
        for variable, value in zip(self.untrained, untrained, strict=True):
            if tower and id(variable) in seeds:  # Or every tower would drop out the same units.
                value += tf.constant([tower, 0], value.dtype)
            mapping.append((variable, value))
        compat.make_global_seed_generator()  # Made within the scope, it would have no value.
        scope = _ScopeOfOneModel(mapping, collect_losses=True)
        with scope, _functions_inlined():
            compat.clear_losses(self._model)
            result = self._around.in_keras(lambda: self._model.with_regularizers(function))
        if len(self._model.variables) != len(self._variables):
            self._refuse_new_weights()
        untrained[:] = [scope.get_current_value(variable) for variable in self.untrained]
        return result

    def _refuse_new_weights(self) -> None:
        known, named = dict(self._variables), self._model.named_weights()
        new = [name for name, weight in named.items() if id(weight.variable) not in known]
        raise ConfigError(
            f"The model made {', '.join(new)} only when the loss ran, so the workers have no such "
            "weights. Call that layer's build() in the model's __init__."
        )


_inlining = threading.RLock()


@contextlib.contextmanager
def _functions_inlined() -> Iterator[None]:
    """Runs users' `tf.function`s as plain Python. They would keep their first call's tensors."""
    with _inlining:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)


class _ScopeOfOneModel(keras.StatelessScope):
    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        """Assigns at once to a variable outside the model. Keras would drop that update."""
        variable, value = update
        if id(variable) in self.state_mapping:
            super().add_update(update)
        else:
            compat.assign_directly(variable, value)
