"""The default PyTorch model, and the checks and hooks that every model gets."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollflow.backends.torch import devices, weights
from rollflow.backends.torch.state import adopt_modes, check_extra_state
from rollflow.backends.torch.towers import join
from rollflow.core.arrays import to_numpy
from rollflow.core.errors import ConfigError, describe
from rollflow.envs.spaces import SpaceLayout, has_action_mask
from rollflow.learning.placement import Placement
from rollflow.learning.update_rules import FlatLayout
from rollflow.models.calls import ModelCalls
from rollflow.models.network import Network


class DefaultModel(nn.Module):
    """Holds the weights of a `Network`, each under its own name."""

    def __init__(self, network: Network, arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.network = network
        weights.add(self, arrays, trained=True)
        self._values = torch.empty(0)
        self._rollflow_views: tuple[list[int], dict[str, np.ndarray]] = [], {}

    def acts_in_numpy(self) -> bool:
        return not self.network.has_images and next(self.parameters()).is_cpu

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns NumPy views of the weights, made anew if any has been given other memory.

        From a GPU it returns copies, which come in one transfer.
        """
        own = [holder[key] for holder, key in weights.holders(self).values()]
        if not own[0].is_cpu:
            layout = FlatLayout(
                dict(zip(weights.holders(self), map(Tensor.size, own), strict=True))
            )
            return layout.split(to_numpy(join(own)))
        addresses = [*map(Tensor.data_ptr, own)]
        if addresses != self._rollflow_views[0]:
            views = {name: tensor.numpy() for name, tensor in self.state_dict().items()}
            self._rollflow_views = addresses, views
        return self._rollflow_views[1]

    def get_initial_state(self) -> list[np.ndarray]:
        return [np.zeros(shape, np.float32) for shape in self.network.state_shapes]

    def forward(
        self, batch: Mapping[str, Any], state: Any = (), seq_lens: Any = None
    ) -> tuple[Tensor, list[Tensor]]:
        outputs, self._values, after = self.network.run(weights.added(self), batch, state)
        return outputs, after

    def value_function(self) -> Tensor:
        return self._values

    def __getstate__(self) -> dict[str, Any]:
        # The last values belong to a graph, and `deepcopy` refuses those.
        return {**super().__getstate__(), "_values": torch.empty(0), "_rollflow_views": ([], {})}


def make_model(make: Callable[[], Any], observations: SpaceLayout, placement: Placement) -> Any:
    model = make()
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"With framework='torch', a model must be a torch.nn.Module, not {describe(model)}."
        )
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        # The learner keeps all weights in one vector, so its advice would not last.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    adopt_modes(model)
    check_extra_state(model)
    calls = ModelCalls(observations, model.forward)
    if type(model) is not DefaultModel:
        model.register_forward_pre_hook(calls.before)
    if type(model) is not DefaultModel or has_action_mask(observations.space):
        model.register_forward_hook(calls.after)
    return model.to(devices.for_towers(placement)[0])
