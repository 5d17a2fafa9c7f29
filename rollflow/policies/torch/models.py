"""PyTorch models: the default one, a base for users' own, and what every model is given."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rollflow.core.errors import ConfigError, describe
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.policies import features
from rollflow.policies.network import Network


class TorchModel(nn.Module):
    """A base for your own model.

    Define `forward(batch)`, which returns `(dist_inputs, state)`, and for a critic
    `value_function()`, which returns the values of the last `forward` with the shape [rows].
    `batch["obs"]` has the space's structure; `batch["obs_flat"]` is [rows, `obs_flat_size`].
    """

    def __init__(
        self,
        obs_space: Space,
        action_space: Space,
        num_outputs: int,
        model_config: Mapping[str, Any],
        name: str = "model",
    ) -> None:
        super().__init__()
        self.obs_space = obs_space
        self.action_space = action_space
        self.num_outputs = num_outputs
        self.model_config = model_config
        self.name = name
        self.obs_flat_size = sum(map(features.vector_size, SpaceLayout(obs_space).leaves))


class DefaultModel(nn.Module):
    """Holds the weights of a `Network`, each under its own name."""

    def __init__(self, network: Network, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.network = network
        self._holders: list[tuple[str, Any, str]] = []
        for name, array in weights.items():
            *path, attribute = name.split(".")
            holder: nn.Module = self
            for part in path:
                if not hasattr(holder, part):
                    holder.add_module(part, nn.Module())
                holder = getattr(holder, part)
            holder.register_parameter(attribute, nn.Parameter(torch.from_numpy(array)))
            self._holders.append((name, holder, attribute))
        self._values = torch.empty(0)
        self._addresses: list[int] = []

    def arrays(self) -> dict[str, np.ndarray]:
        """NumPy views of the weights, made anew if any weight has been given other memory."""
        weights = [holder._parameters[attribute] for _, holder, attribute in self._holders]
        if (addresses := [weight.data_ptr() for weight in weights]) != self._addresses:
            self._arrays = {name: tensor.numpy() for name, tensor in self.state_dict().items()}
            self._addresses = addresses
        return self._arrays

    def forward(self, batch: Mapping[str, Any]) -> tuple[Tensor, list[Tensor]]:
        weights = {name: getattr(holder, attribute) for name, holder, attribute in self._holders}
        outputs, self._values = self.network(weights, batch["obs"])
        return outputs, []

    def value_function(self) -> Tensor:
        return self._values

    def __getstate__(self) -> dict[str, Any]:
        # The last values belong to a graph, and `deepcopy` refuses those.
        return {**super().__getstate__(), "_values": torch.empty(0), "_addresses": []}


def prepare_model(model: Any, observations: SpaceLayout) -> None:
    """Gives any module `obs_flat` on the way in, and the action mask on the way out."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"A PyTorch model must be a torch.nn.Module, not {describe(model)}.")
    model.eval()
    hooks = _Hooks(observations, model)
    if type(model) is not DefaultModel:
        model.register_forward_pre_hook(hooks.before)
    if type(model) is not DefaultModel or has_action_mask(observations.space):
        model.register_forward_hook(hooks.after)


class _Hooks:
    def __init__(self, observations: SpaceLayout, model: nn.Module) -> None:
        self._observations = observations
        self._masked = has_action_mask(observations.space)
        parameters = inspect.signature(model.forward).parameters.values()
        self._arity = sum(
            p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters
        )

    def before(self, model: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # A model ported from RLlib also wants `state` and `seq_lens`.
        padding: tuple[Any, ...] = ([], None)[len(arguments) - 1 : self._arity - 1]
        return _ModelInput(arguments[0], self._observations), *arguments[1:], *padding

    def after(self, model: nn.Module, arguments: tuple[Any, ...], result: Any) -> Any:
        if not isinstance(result, tuple) or len(result) != 2:
            raise ConfigError(
                f"{type(model).__name__}.forward must return (dist_inputs, state), "
                f"such as (logits, []), not a {type(result).__name__}."
            )
        if self._masked:
            return features.masked_logits(result[0], arguments[0]["obs"]), result[1]
        return result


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
