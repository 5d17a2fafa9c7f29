"""The one place where the framework is chosen, and what a framework must provide."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.nests import Nest
from rollflow.core.notices import say_once
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies.hyper import Hyper
from rollflow.policies.model_attributes import Slot
from rollflow.policies.ops import Tensor
from rollflow.policies.placement import Placement
from rollflow.policies.statistics import Updates
from rollflow.policies.weight_groups import WeightGroup

MODELS = Registry("model")
_OF_A_MODEL = ("state_dict", "trainable_weights")
# Below this, threads spend longer meeting than working.
FEWEST_WEIGHTS_FOR_THREADS = 100_000

Arrays = dict[str, np.ndarray]
Runner = Callable[[Nest], tuple[Any, ...]]
"""`run_once` or its like, from arrays to arrays."""
Objective = Callable[[Mapping[str, Any]], tuple[Tensor, dict[str, Any]]]


def register_model(name: str, model_class: Callable[..., Any]) -> None:
    """Lets `name` be used as `model.custom_model`."""
    MODELS.register(name, model_class)


def custom_model(obs_space: Any, action_space: Any, num_outputs: int, settings: Config) -> Any:
    """It is given the `custom_model_config` entries that it names, and can read the rest."""
    model_class, own = MODELS.resolve(settings["custom_model"]), settings["custom_model_config"]
    if not isinstance(model_class, type) and any(hasattr(model_class, x) for x in _OF_A_MODEL):
        raise ConfigError(
            "'custom_model' is a model that has been made already, but each worker makes its own. "
            "Give a class, or a function of (obs_space, action_space, num_outputs, model_config)."
        )
    signature, name = inspect.signature(model_class), getattr(model_class, "__name__", "The model")
    parameters = signature.parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    keywords = {"name": "model"} if "name" in parameters else {}
    keywords |= {key: value for key, value in own.items() if takes_any or key in parameters}
    unset = [key for key in list(parameters)[4:] if key not in keywords]
    for key in own.keys() - keywords.keys():
        if meant := difflib.get_close_matches(key, unset, n=1, cutoff=0.75):
            raise ConfigError(
                f"{name} takes no {key!r} from 'custom_model_config'. {suggest(key, meant)}"
            )
    arguments = obs_space, action_space, num_outputs, settings
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ConfigError(
            f"{name} is given (obs_space, action_space, num_outputs, model_config) and the "
            f"keywords of 'custom_model_config', which do not fit: {error}."
        ) from None
    return model_class(*arguments, **keywords)


class NonFiniteGradient(Exception):
    """A learner met one, and has put everything back. These statistics were not finite either."""

    def __init__(self, statistics: Sequence[str] = ()) -> None:
        self.statistics = statistics


class PeerLost(RuntimeError):
    """Another process that this learner averages its gradients with has failed."""


def restore_optimizer(optimizer: Any, saved: Mapping[str, Any]) -> None:
    if saved["kind"] == optimizer.kind:
        optimizer.set_state(saved)
    else:
        say_once(f"The saved optimizer is {saved['kind']}, so {optimizer.kind} starts fresh.")


class Learner(Protocol):
    """Holds batches on each tower's device, and updates a model on rows of them."""

    @property
    def compilations(self) -> int: ...

    def place(self, placement: Placement) -> None:
        """Moves to these devices, and keeps what it has learned."""

    def load(
        self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int
    ) -> None: ...

    def add_columns(self, names: Sequence[str], buffer_index: int) -> None:
        """Loads these too, or again."""

    def loaded(self, name: str, buffer_index: int) -> Nest:
        """A column on the first device. It may have rows to spare."""

    def train(self, minibatches: Sequence[np.ndarray], buffer_index: int) -> Updates:
        """One update per minibatch. If any fails, all are undone."""

    def host_gradients(self, rows: np.ndarray, buffer_index: int) -> tuple[Arrays, Updates]: ...

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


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

    def make_blender(self, model: Any, sources: Mapping[str, str]) -> Callable[[float], None]:
        """Gives a function that moves each named weight that share of the way to its source."""

    def make_learner(
        self,
        model: Any,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
        groups: Sequence[WeightGroup],
    ) -> Learner: ...


def run_once(model: Any, obs: Nest) -> tuple[Tensor, Tensor | None]:
    """A model's distribution inputs, and its values if it has a critic."""
    inputs, _ = model({"obs": obs})
    return inputs, model.value_function() if hasattr(model, "value_function") else None


def load_backend(framework: str) -> Backend:
    return cast(Backend, importlib.import_module(f"rollflow.policies.{framework}.backend"))
