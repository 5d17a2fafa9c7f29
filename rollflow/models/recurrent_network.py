"""The default network with a memory between each trunk and its head."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.settings import Config
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.models.attention import GatedTransformer
from rollflow.models.cells import GRU, LSTM, Memory
from rollflow.models.layers import Weights
from rollflow.models.network import Network
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

MEMORY_KEYS = ("use_lstm", "use_gru", "use_attention")


def _memory(trunk: str, inputs: int, config: Config) -> Memory:
    if config["use_attention"]:
        return GatedTransformer(f"{trunk}.attention", inputs, config)
    cell, name = (LSTM, "lstm") if config["use_lstm"] else (GRU, "gru")
    return cell(f"{trunk}.{name}", inputs, config["lstm_cell_size"])


class RecurrentNetwork(Network):
    """A `Network` with an LSTM, a GRU or a transformer after each trunk."""

    def __init__(
        self, observations: SpaceLayout, actions: SpaceLayout, num_outputs: int, config: Config
    ) -> None:
        self._actions, self._config = actions, config
        super().__init__(observations, actions, num_outputs, config)
        self.state_shapes = [shape for one in self._memories for shape in one.state_shapes]

    def _width_before_heads(self) -> int:
        config, of_action = self._config, sum(map(features.vector_size, self._actions.leaves))
        more = config["lstm_use_prev_action"] * of_action + config["lstm_use_prev_reward"]
        self._memories = [_memory(t.name, t.width + more, config) for t in self._trunks]
        return self._memories[0].width

    def num_weights(self) -> int:
        return super().num_weights() + sum(12 * one.width**2 for one in self._memories)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = super().initial_weights(rng)
        for memory in self._memories:
            weights |= memory.initial_weights(rng)
        return weights

    def run(
        self, weights: Weights, batch: Mapping[str, Any], state: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Runs it on rows that are one sequence after another, all of the same length."""
        if not state:
            raise ValueError(
                "A model with memory needs its state. In a loss, call the `model` that is passed "
                "in, not policy.model."
            )
        inputs, previous = self._encoded(batch[SampleBatch.OBS]), []
        if self._config["lstm_use_prev_action"]:
            actions = batch[SampleBatch.PREV_ACTIONS]
            previous.append(features.flat_observations(self._actions, actions))
        if self._config["lstm_use_prev_reward"]:
            previous.append(_symlog(batch[SampleBatch.PREV_REWARDS])[:, None])
        hidden, after, parts = [], [], iter(state)
        for trunk, memory in zip(self._trunks, self._memories, strict=True):
            x = ops.concat([trunk(weights, inputs), *previous])
            own = list(itertools.islice(parts, len(memory.state_shapes)))
            x, own = memory(weights, ops.reshape(x, (own[0].shape[0], -1, x.shape[1])), own)
            hidden.append(ops.reshape(x, (-1, memory.width)))
            after += own
        return self._outputs(weights, hidden[0]), self._values(weights, hidden[-1]), after


def _symlog(rewards: Tensor) -> Tensor:
    """Compresses rewards logarithmically, since a large one would saturate every gate."""
    size = ops.log(1 + ops.abs(rewards))
    return ops.where(rewards < 0, -size, size)
