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
from rollflow.models.layers import SideNetwork, Trunk, Weights, initial_weights, layer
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
        self,
        observations: SpaceLayout,
        actions: SpaceLayout,
        num_outputs: int,
        config: Config,
        *options: bool,
    ) -> None:
        self._actions, self._config = actions, config
        super().__init__(observations, actions, num_outputs, config, *options)
        self.state_shapes = [shape for one in self._memories for shape in one.state_shapes]

    def _width_before_heads(self) -> int:
        config, more = self._config, previous_size(self._actions, self._config)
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
        inputs = self._encoded(batch[SampleBatch.OBS])
        previous = previous_inputs(self._actions, self._config, batch)
        hidden, after, parts = [], [], iter(state)
        for trunk, memory in zip(self._trunks, self._memories, strict=True):
            now = ops.concat([trunk(weights, inputs), *previous])
            own = list(itertools.islice(parts, len(memory.state_shapes)))
            x, own = memory(weights, ops.reshape(now, (own[0].shape[0], -1, now.shape[1])), own)
            hidden.append(
                self._for_the_head(weights, trunk, now, ops.reshape(x, (-1, memory.width)))
            )
            after += own
        return self._outputs(weights, hidden[0]), self._values(weights, hidden[-1]), after

    def _for_the_head(self, weights: Weights, trunk: Trunk, now: Tensor, past: Tensor) -> Tensor:
        return past


class RecurrentQNetwork(RecurrentNetwork):
    """Has a dense layer before each head, which sees the memory's input as well as its output.

    A memory's outputs are bounded. Made to give large values alone, it would saturate.
    """

    def _width_before_heads(self) -> int:
        width = super()._width_before_heads()
        inputs = width + previous_size(self._actions, self._config)
        self._joining = {
            t.name: layer(f"{t.name}.joined", (2 * width, inputs + t.width)) for t in self._trunks
        }
        return 2 * width

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return super().initial_weights(rng) | initial_weights([*self._joining.values()], rng)

    def _for_the_head(self, weights: Weights, trunk: Trunk, now: Tensor, past: Tensor) -> Tensor:
        return ops.relu(self._joining[trunk.name](weights, ops.concat([now, past])))


def previous_size(actions: SpaceLayout, config: Config) -> int:
    """Returns how many numbers `previous_inputs` gives for a row."""
    of_action = sum(map(features.vector_size, actions.leaves))
    return config["lstm_use_prev_action"] * of_action + config["lstm_use_prev_reward"]


def previous_inputs(actions: SpaceLayout, config: Config, batch: Mapping[str, Any]) -> list[Tensor]:
    """Returns the last action and reward as a memory takes them, if the config asks for them."""
    inputs = []
    if config["lstm_use_prev_action"]:
        inputs.append(features.flat_observations(actions, batch[SampleBatch.PREV_ACTIONS]))
    if config["lstm_use_prev_reward"]:
        inputs.append(_symlog(batch[SampleBatch.PREV_REWARDS])[:, None])
    return inputs


class SideMemory:
    """A GRU over the inputs of a policy's own memory, for a network that it adds, such as a critic.

    Its output at each step is also its state. Its weights' names begin with `name`.
    """

    def __init__(
        self, name: str, observations: SpaceLayout, actions: SpaceLayout, config: Config
    ) -> None:
        self._actions, self._config, self.width = actions, config, config["lstm_cell_size"]
        settings, more = {**config, "fcnet_hiddens": []}, previous_size(actions, config)
        self._encoder = SideNetwork(f"{name}.encoder", observations, self.width, settings, more)
        self._cell = GRU(f"{name}.gru", self.width, self.width)

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self._encoder.initial_weights(rng) | self._cell.initial_weights(rng)

    def __call__(
        self, weights: Weights, grid: Mapping[str, Any], sequences: int, state: Tensor = None
    ) -> Tensor:
        """Runs on rows that are so many `sequences` of one length, from `state` or from zeros."""
        previous = previous_inputs(self._actions, self._config, grid)
        extra = [ops.concat(previous)] if previous else []
        x = ops.relu(self._encoder(weights, grid[SampleBatch.OBS], *extra))
        x = ops.reshape(x, (sequences, -1, self.width))
        outputs, _ = self._cell(weights, x, [0 * x[:, 0] if state is None else state])
        return ops.reshape(outputs, (-1, self.width))


def _symlog(rewards: Tensor) -> Tensor:
    """Compresses rewards logarithmically, since a large one would saturate every gate."""
    size = ops.log(1 + ops.abs(rewards))
    return ops.where(rewards < 0, -size, size)
