"""The one place where the framework is chosen, and what a framework must provide."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.nests import Nest
from rollflow.core.registry import Registry
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies.hyper import Hyper
from rollflow.policies.ops import Tensor

MODELS = Registry("model")

Arrays = dict[str, np.ndarray]
Objective = Callable[[Mapping[str, Any]], tuple[Tensor, dict[str, Any]]]


def register_model(name: str, model_class: Callable[..., Any]) -> None:
    """Lets `name` be used as `model.custom_model`."""
    MODELS.register(name, model_class)


def custom_model(obs_space: Any, action_space: Any, num_outputs: int, settings: Config) -> Any:
    """It is given the `custom_model_config` entries that it names, and can read the rest."""
    model_class, own = MODELS.resolve(settings["custom_model"]), settings["custom_model_config"]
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
    """A learner met one, in the step with these statistics, and has put everything back."""

    def __init__(self, statistics: Mapping[str, Any]) -> None:
        self.statistics = statistics


class Learner(Protocol):
    """Holds batches on a device, and updates a model on rows of them."""

    @property
    def compilations(self) -> int: ...

    def load(
        self, names: frozenset[str], read: Callable[[str], Nest], buffer_index: int
    ) -> None: ...

    def train(
        self, minibatches: Sequence[np.ndarray], buffer_index: int
    ) -> list[dict[str, Any]]: ...

    def host_gradients(
        self, rows: np.ndarray, buffer_index: int
    ) -> tuple[Arrays, dict[str, Any]]: ...

    def apply_host_gradients(self, gradients: Mapping[str, np.ndarray]) -> None: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


class Backend(Protocol):
    DefaultModel: type

    def scalar(self, value: float) -> Tensor: ...

    def to_tensors(self, arrays: Nest) -> Nest: ...

    def to_arrays(self, tensors: Nest) -> Nest: ...

    def no_gradients(self) -> AbstractContextManager[Any]: ...

    def seed_generator(self, seed: int | None) -> None: ...

    def get_random_state(self) -> np.ndarray: ...

    def set_random_state(self, state: np.ndarray) -> None: ...

    def prepare_model(self, model: Any, observations: SpaceLayout) -> None: ...

    def weight_views(self, model: Any) -> Arrays: ...

    def make_learner(
        self,
        model: Any,
        objective: Objective,
        untraceable: str | None,
        hyper: Hyper,
        config: Config,
        optimizer: Any,
    ) -> Learner: ...


def load_backend(framework: str) -> Backend:
    return cast(Backend, importlib.import_module(f"rollflow.policies.{framework}.backend"))
