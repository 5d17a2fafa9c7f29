"""The state of a user's model that no gradient changes, such as its running statistics.

A loss runs the model as sampling does: dropout is off, and batch norm uses its running moments.
Otherwise the learner's outputs would differ from the sampler's with the very same weights. The
running statistics move afterwards, in a pass of their own in training mode.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollflow.core.nests import Arrays
from rollflow.models.attributes import ModelAttributes


class ModelBuffers:
    """Reads, writes and updates a model's buffers and attributes, and tracks what is frozen.

    `forward` runs the model on a few rows, to find out whether training mode changes it.
    """

    def __init__(
        self, model: Any, backend: Any, attributes: ModelAttributes, forward: Callable[[], Any]
    ) -> None:
        self._model, self._backend, self.attributes = model, backend, attributes
        self._first_trainable = backend.state.get_trainable(model)
        self._ever_toggled: set[str] = set()
        before = self._all()
        with backend.state.training_mode(model):
            forward()
        moved = _differing(before, self._all())
        undone = {name: before[name] for name in moved.keys() & before.keys()}
        backend.weights.write(model, undone)
        attributes.set(undone, is_change=False)
        self._moves_attributes = bool(moved)
        self._moved: Arrays = {}
        self.ever_moved: set[str] = set()
        """The names of those that this copy of the model keeps up to date itself."""

    def get(self) -> Arrays:
        """Returns copies of the buffers and of the attributes' entries."""
        return self._backend.state.get_buffers(self._model) | self.attributes.get()

    def set(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Takes all or some of what `get` returns."""
        self._backend.weights.write(self._model, buffers)
        self.attributes.set(buffers)

    def _all(self) -> Arrays:
        return self._backend.state.get_buffers(self._model) | self.attributes.peek()

    def may_move(self) -> bool:
        """Whether `update` could change anything."""
        return self._moves_attributes or self._backend.state.has_buffers(self._model)

    def update(self, forward: Callable[[], Any], frozen: tuple[str, ...] = ()) -> None:
        """Runs `forward` in training mode, which moves the statistics not under `frozen`."""
        before = self._all()
        with self._backend.state.training_mode(self._model):
            forward()
        if kept := {name: value for name, value in before.items() if name.startswith(frozen)}:
            self.set(kept)
        self._moved |= _differing(before, self._all())
        self.ever_moved |= self._moved.keys()

    def take_moved(self) -> Arrays:
        """Returns what `update` has changed since the last call."""
        moved, self._moved = self._moved, {}
        return moved

    def get_trainable(self) -> dict[str, bool]:
        """Returns whether it is trained, for each part that has ever been frozen or thawed."""
        now = self._backend.state.get_trainable(self._model)
        self._ever_toggled |= {n for n in now if now[n] != self._first_trainable.get(n, True)}
        return {name: value for name, value in now.items() if name in self._ever_toggled}

    def set_trainable(self, trainable: Mapping[str, bool]) -> None:
        """Restores what `get_trainable` returned."""
        self._backend.state.set_trainable(self._model, trainable)


def _differing(before: Arrays, after: Arrays) -> Arrays:
    return {
        name: array
        for name, array in after.items()
        if name not in before or not np.array_equal(array, before[name], equal_nan=True)
    }
