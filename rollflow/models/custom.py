"""Finding and constructing the model that `custom_model` names."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError, suggest
from rollflow.core.registry import Registry
from rollflow.core.settings import Config

MODELS = Registry("model")


_OF_A_MODEL = ("state_dict", "trainable_weights")


def register_model(name: str, model_class: Callable[..., Any]) -> None:
    """Lets `name` be used as `model.custom_model`."""
    MODELS.register(name, model_class)


def custom_model(obs_space: Any, action_space: Any, num_outputs: int, settings: Config) -> Any:
    """Constructs the model that `settings["custom_model"]` names.

    Its constructor is given the `custom_model_config` entries that it names as parameters.
    """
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
