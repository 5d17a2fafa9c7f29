"""`ModelCatalog`: registering and making models, distributions and preprocessors."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError
from rollflow.core.settings import Config, merged
from rollflow.distributions.composite import distribution_for, input_size
from rollflow.distributions.custom import custom_distribution, register_distribution
from rollflow.envs.spaces import SpaceLayout, as_gymnasium_space
from rollflow.models.custom import MODELS, register_model
from rollflow.rllib.configs.defaults import MODEL_DEFAULTS
from rollflow.rllib.networks.base import ModelV2
from rollflow.rllib.networks.distributions import with_flat_actions
from rollflow.rllib.preprocessors import (
    PREPROCESSORS,
    NoPreprocessor,
    Preprocessor,
    preprocessor_for,
)
from rollflow.rllib.spaces import for_both_libraries


def models_of(framework: str) -> Any:
    """Returns the module with a framework's models."""
    name = "torch" if framework == "torch" else "keras"
    return importlib.import_module(f"rollflow.rllib.networks.{name}")


class ModelCatalog:
    """Holds the registered names, and makes what a model's settings describe."""

    register_custom_model = staticmethod(register_model)
    register_custom_action_dist = staticmethod(register_distribution)
    register_custom_preprocessor = staticmethod(PREPROCESSORS.register)

    @staticmethod
    def get_preprocessor_for_space(observation_space: Any, options: Any = None) -> Preprocessor:
        """Returns the preprocessor of a space."""
        return preprocessor_for(observation_space, options or {}) or NoPreprocessor(
            observation_space
        )

    @staticmethod
    def get_preprocessor(env: Any, options: Any = None) -> Preprocessor:
        """Returns the preprocessor of an environment's observations."""
        return ModelCatalog.get_preprocessor_for_space(env.observation_space, options)

    @staticmethod
    def get_action_dist(
        action_space: Any, config: Any = None, dist_type: Any = None, **_: Any
    ) -> tuple[Callable[..., Any], int]:
        """Returns the distribution's class, and how many outputs it needs of a model."""
        config = merged(MODEL_DEFAULTS, config or {})
        layout = SpaceLayout(as_gymnasium_space(action_space), "actions")
        if isinstance(dist_type, str):
            raise ConfigError(f"Give 'dist_type' as a distribution's class, not as {dist_type!r}.")
        if not (custom := config["custom_action_dist"] or dist_type):
            return distribution_for(layout), sum(map(input_size, layout.leaves))
        settings = config | {"custom_action_dist": custom}
        kind, size = custom_distribution(for_both_libraries(action_space), settings)
        is_flattened = layout.nested and not config["_disable_action_flattening"]
        return with_flat_actions(kind) if is_flattened and isinstance(kind, type) else kind, size

    @staticmethod
    def get_model_v2(
        obs_space: Any,
        action_space: Any,
        num_outputs: Any,
        model_config: Config,
        framework: str = "tf",
        name: str = "default_model",
        model_interface: type | None = None,
        default_model: type | None = None,
        **model_kwargs: Any,
    ) -> Any:
        """Returns the `custom_model` or a default one, with the methods of `model_interface`."""
        config, models = merged(MODEL_DEFAULTS, model_config), models_of(framework)
        is_image = len(obs_space.shape or ()) == 3
        kind: Any = default_model or (
            models.VisionNetwork if is_image else models.FullyConnectedNetwork
        )
        if config["custom_model"]:
            kind = MODELS.resolve(config["custom_model"])
            if not (isinstance(kind, type) and issubclass(kind, ModelV2)):
                raise ConfigError(
                    f"'custom_model' must be a TorchModelV2 or a TFModelV2, not {kind}."
                )
            if (kind.framework == "torch") != (framework == "torch"):
                raise ConfigError(
                    f"{kind.__name__} is not a model for the framework {framework!r}."
                )
        if config["use_attention"] or (
            config["use_lstm"] and (framework != "torch" or model_interface)
        ):
            raise ConfigError(
                "A model of your own can be wrapped in an LSTM, in PyTorch, and not for DQN. "
                "For anything else give it a memory itself, as a RecurrentNetwork."
            )
        own = _taken_by(kind, config["custom_model_config"]) if config["custom_model"] else {}
        if model_interface and not issubclass(kind, model_interface):
            kind, own = _with_interface(model_interface, kind, own), {}
        spaces = for_both_libraries(obs_space), for_both_libraries(action_space)
        outputs = None if config["use_lstm"] else num_outputs
        model = kind(*spaces, outputs, config, name, **own | _taken_by(kind, model_kwargs))
        return models.LSTMWrapper(model, num_outputs) if config["use_lstm"] else model


def _taken_by(kind: Any, keywords: Config) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {key: value for key, value in keywords.items() if takes_all or key in parameters}


def _with_interface(interface: type, kind: Any, own: Config) -> type:
    """Returns a class of both. The interface's constructor calls the model's, which gets `own`."""

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        kind.__init__(self, *arguments, **keywords, **own)

    inner = type(kind.__name__, (kind,), {"__init__": __init__})
    return type(f"{kind.__name__}_as_{interface.__name__}", (interface, inner), {})
