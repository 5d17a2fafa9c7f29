"""The one place where the framework is chosen, and what a framework must provide."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from rollflow.core.nests import Arrays, Nest
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.learning.hyper import Hyper
from rollflow.learning.placement import Placement
from rollflow.learning.updater import Objective, Updater
from rollflow.learning.weight_groups import WeightGroup
from rollflow.models.attributes import Slot
from rollflow.tensors.ops import Tensor

# Below this, threads spend longer meeting than working.
FEWEST_WEIGHTS_FOR_THREADS = 100_000

Runner = Callable[[Nest], tuple[Any, ...]]
"""`run_once` or its like, from arrays to arrays."""


class Backend(Protocol):
    DefaultModel: type

    def start(self, config: Config, model_is_small: bool) -> None:
        """Readies the framework for a policy with this config, or refuses it."""

    def make_hyper(self, placement: Placement) -> Hyper: ...

    def make_model(
        self, make: Callable[[], Any], observations: SpaceLayout, placement: Placement
    ) -> Any:
        """What `make` gives, checked, on the first device, and ready to be called with a batch."""

    def to_tensors(self, arrays: Nest, model: Any) -> Nest: ...

    def to_arrays(self, tensors: Nest) -> Nest: ...

    def acting(self, model: Any) -> AbstractContextManager[Any]:
        """For running a model outside its learner."""

    def make_runner(self, model: Any, may_trace: bool, run: Callable[..., Any]) -> Runner: ...

    def make_recorder(self, model: Any) -> Any:
        """What chooses actions with a user's model in NumPy, or None if the backend has none."""

    def seed_generator(self, seed: int | None) -> None: ...

    def get_random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...

    def get_weights(self, model: Any) -> Arrays:
        """Copies of the model's weights and buffers."""

    def weight_shapes(self, model: Any) -> Mapping[str, Any]:
        """For each of those, something with its `shape`."""

    def set_weights(self, model: Any, weights: Mapping[str, np.ndarray]) -> None:
        """Takes those that it has. A user's model may be given only some."""

    def as_weights(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The framework's own form of a model's state, in the form of `get_weights`."""

    def has_buffers(self, model: Any) -> bool: ...

    def get_buffers(self, model: Any) -> Arrays:
        """Copies of the weights that a layer may move itself, such as running moments."""

    def get_trainable(self, model: Any) -> dict[str, bool]: ...

    def set_trainable(self, model: Any, trainable: Mapping[str, bool]) -> None: ...

    def attribute_holders(self, model: Any) -> dict[str, dict[str, Any]]:
        """The attributes of each module, by its path."""

    def attribute_slots(self, model: Any, only_users: bool = False) -> Iterator[Slot]:
        """Those that the framework does not keep for itself."""

    def is_plain_tensor(self, value: Any) -> bool:
        """Whether it is a tensor with values, which no gradient reaches."""

    def assigned(self, old: Any, array: np.ndarray, model: Any) -> Tensor:
        """A tensor with these values: `old` itself, if that has them or can take them."""

    def eval_mode(self, model: Any) -> None:
        """Ends any training mode that the model was left in."""

    def training_mode(self, model: Any) -> AbstractContextManager[None]:
        """Within it, running the model moves its running statistics."""

    def add_weights(self, model: Any, weights: Mapping[str, np.ndarray], trained: bool) -> None:
        """Makes these part of any model, so that they are saved, sent and put on each tower."""

    def added_weights(self, model: Any) -> dict[str, Tensor]:
        """Those, as the running tower has them. For the default model, its own too."""

    def run_with(self, model: Any, weights: Mapping[str, Tensor], obs: Nest) -> Any:
        """`run_once` as when acting, with no gradient, and these in place of the model's own."""

    def make_polyak_update(self, model: Any, sources: Mapping[str, str]) -> Callable[[float], None]:
        """Gives a function that moves each named weight that share of the way to its source."""

    def make_updater(
        self,
        model: Any,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
        groups: Sequence[WeightGroup],
    ) -> Updater: ...


def load_backend(framework: str) -> Backend:
    return cast(Backend, importlib.import_module(f"rollflow.backends.{framework}.backend"))
