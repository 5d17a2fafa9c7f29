"""What each backend tells of a user's model besides its trained weights."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollflow.core.nests import Arrays
from rollflow.tensors.ops import Tensor

MOST_MEMBERS = 1000
"""A larger list or dictionary is taken for constant data, and not looked into."""

_LIBRARIES = {"gym", "gymnasium", "keras", "numpy", "ray", "rollflow", "tensorflow", "torch"}


def is_library_code(module_name: str | None) -> bool:
    """Whether a module belongs to Python, Rollflow or one of its dependencies, and not the user."""
    package = (module_name or "builtins").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


class Slot(NamedTuple):
    """The place of a value, which is `holder[key]`. `path` leads to it from the model."""

    path: str
    holder: Any
    key: Any


class ModelState(Protocol):
    """A backend's `state` module: a model's buffers, attributes and modes."""

    def as_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Converts the framework's own form of a model's state to that of a policy's weights."""

    def has_buffers(self, model: Any) -> bool:
        """Whether the model has weights that a layer may change itself, such as running moments."""

    def get_buffers(self, model: Any) -> Arrays:
        """Returns copies of those weights."""

    def get_trainable(self, model: Any) -> dict[str, bool]:
        """Returns, for each part that can be frozen, whether it is trained."""

    def set_trainable(self, model: Any, trainable: Mapping[str, bool]) -> None:
        """Freezes or thaws the parts that are named."""

    def attribute_holders(self, model: Any) -> dict[str, dict[str, Any]]:
        """Returns each module's attributes, by the module's path."""

    def attribute_slots(self, model: Any, only_users: bool = False) -> Iterator[Slot]:
        """Yields the attributes that are not the framework's own bookkeeping.

        With `only_users`, it skips the modules whose class is a library's.
        """

    def is_stateless_module(self, value: Any) -> bool:
        """Whether it is a module such as an activation, which a user may swap for another."""

    def is_plain_tensor(self, value: Any) -> bool:
        """Whether it is a tensor that has values and that no gradient reaches."""

    def assigned(self, old: Any, array: np.ndarray, model: Any) -> Tensor:
        """Returns a tensor with these values: `old` itself, if that has them or can take them."""

    def eval_mode(self, model: Any) -> None:
        """Ends any training mode that the model was left in."""

    def training_mode(self, model: Any) -> AbstractContextManager[None]:
        """Returns a context in which running the model updates its running statistics."""
