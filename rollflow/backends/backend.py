"""What a framework must provide, and the one place where the framework is chosen."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Arrays, Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement
from rollflow.learning.updater import Updater
from rollflow.models.state import ModelState
from rollflow.tensors.ops import Tensor

# With fewer, synchronising the threads costs more than they save.
FEWEST_WEIGHTS_FOR_THREADS = 100_000

Runner = Callable[[Nest], tuple[Any, ...]]
"""A function of a model, such as `run_once`, that takes arrays and returns arrays."""


class ModelWeights(Protocol):
    """A backend's `weights` module. Names and layouts are the same in every backend."""

    def read(self, model: Any, copy: bool = True) -> Arrays:
        """Returns the model's weights and buffers. Without `copy` they may share its memory."""

    def shapes(self, model: Any) -> Mapping[str, Any]:
        """Returns, for each name that `read` gives, an object with its `shape`."""

    def write(self, model: Any, weights: Mapping[str, np.ndarray]) -> None:
        """Assigns those of the weights that the model has. A user's model may get only some."""

    def add(self, model: Any, weights: Mapping[str, np.ndarray], trained: bool) -> None:
        """Makes these part of any model, so that they are saved, sent and put on each tower."""

    def added(self, model: Any) -> dict[str, Tensor]:
        """Returns the added weights on the running tower. The default model's own count too."""

    def current(self, model: Any, names: Iterable[str]) -> dict[str, Tensor]:
        """Returns any of the model's weights as the running tower has them."""

    def run_with(self, model: Any, weights: Mapping[str, Tensor], run: Callable[[], Any]) -> Any:
        """Calls `run` while these weights stand in for the model's own. Gradients reach them."""

    def without_gradient(self, run: Callable[[], Any]) -> Any:
        """Returns the tensors that `run` gives, with no gradient through them."""

    def make_polyak_update(self, model: Any, sources: Mapping[str, str]) -> Callable[[float], None]:
        """Returns a function that moves each named weight some share of the way to its source."""


class Backend(Protocol):
    """A framework's `backend` module."""

    DefaultModel: type
    make_updater: type[Updater]
    weights: ModelWeights
    state: ModelState

    def start(self, config: Config, model_is_small: bool) -> None:
        """Configures the framework for a policy with this config, or raises `ConfigError`."""

    def make_hyper(self, placement: Placement) -> Hyper:
        """Returns an empty `Hyper` whose scalars are on the first device."""

    def make_model(
        self, make: Callable[[], Any], observations: SpaceLayout, placement: Placement
    ) -> Any:
        """Returns the model that `make` gives: checked, on the first device and ready to call."""

    def to_tensors(self, arrays: Nest, model: Any) -> Nest:
        """Copies arrays to the model's device."""

    def to_arrays(self, tensors: Nest) -> Nest:
        """Converts tensors to arrays, and leaves other values as they are."""

    def acting(self, model: Any) -> AbstractContextManager[Any]:
        """Returns the context for running a model outside its loss."""

    def make_runner(self, model: Any, may_trace: bool, run: Callable[..., Any]) -> Runner:
        """Returns `run(model, inputs)` as a function of arrays, traced if that is allowed."""

    def compile_forward(
        self, model: Any, result: int, threads: int | None
    ) -> Callable[[Nest, Arrays], Any]:
        """Returns a function from observations and `model.arrays()` to its outputs or values.

        `result` is 0 or 1 for those. The function returns None where NumPy has to do it.
        """

    def make_recorder(self, model: Any) -> Any:
        """Returns an object that replays a user's model in NumPy, or None if there is none."""

    def seed_generator(self, seed: int | None) -> None:
        """Seeds the framework's global random generators, unless `seed` is None."""

    def get_random_state(self) -> Any:
        """Returns the state of those generators."""

    def set_random_state(self, state: Any) -> None:
        """Restores what `get_random_state` returned."""


def load_backend(framework: str) -> Backend:
    """Imports the backend of "torch" or "tf2"."""
    return cast(Backend, importlib.import_module(f"rollflow.backends.{framework}.backend"))


def name_taken(model: Any, weight: str, attribute: str) -> ConfigError:
    """Returns the error for an added weight whose name the model already uses."""
    return ConfigError(
        f"The policy adds the weight {weight}, but {type(model).__name__} has a {attribute!r} of "
        "its own. Rename that."
    )
