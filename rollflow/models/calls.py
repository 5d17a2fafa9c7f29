"""What a user's model is given, and what is made of its answer, in every backend."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium import Space

from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.models import features
from rollflow.tensors.ops import Tensor


def flat_size(obs_space: Space) -> int:
    return sum(map(features.vector_size, SpaceLayout(obs_space).leaves))


class ModelCalls:
    """Gives a model `obs_flat` on the way in, and applies the action mask on the way out."""

    def __init__(self, observations: SpaceLayout, forward: Callable[..., Any]) -> None:
        self._observations = observations
        self._masked = has_action_mask(observations.space)
        parameters = inspect.signature(forward).parameters.values()
        self._arity = sum(
            p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters
        )

    def before(self, model: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # A model ported from RLlib also wants `state` and `seq_lens`.
        padding: tuple[Any, ...] = ([], None)[len(arguments) - 1 : self._arity - 1]
        return _ModelInput(arguments[0], self._observations), *arguments[1:], *padding

    def after(self, model: Any, arguments: tuple[Any, ...], result: Any) -> Any:
        if not isinstance(result, tuple) or len(result) != 2:
            raise ConfigError(
                f"{type(model).__name__}.forward must return (dist_inputs, state), "
                f"such as (logits, []), not a {type(result).__name__}."
            )
        inputs, state = result
        if str(getattr(inputs, "dtype", "")) == "torch.bfloat16":  # Too coarse for a distribution.
            inputs = inputs.float()
        return features.masked_logits(
            inputs, arguments[0]["obs"]
        ) if self._masked else inputs, state


class _ModelInput(Mapping[str, Any]):
    def __init__(self, batch: Mapping[str, Any], observations: SpaceLayout) -> None:
        self._batch = batch
        self._observations = observations

    def __getitem__(self, name: str) -> Any:
        if name == "obs_flat":
            return features.flat_observations(self._observations, self._batch["obs"])
        return self._batch[name]

    def __contains__(self, name: object) -> bool:
        return name == "obs_flat" or name in self._batch

    def __iter__(self) -> Iterator[str]:
        return iter([*self._batch, "obs_flat"])

    def __len__(self) -> int:
        return len(self._batch)


def run_once(model: Any, obs: Nest) -> tuple[Tensor, Tensor | None]:
    """A model's distribution inputs, and its values if it has a critic."""
    inputs, _ = model({"obs": obs})
    return inputs, model.value_function() if hasattr(model, "value_function") else None
