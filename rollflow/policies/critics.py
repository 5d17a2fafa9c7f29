"""Networks that value an observation together with an action."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.nests import Nest, map_leaves
from rollflow.envs.spaces import SpaceLayout
from rollflow.models import features
from rollflow.models.layers import SideNetwork, Weights
from rollflow.models.recurrent_network import SideMemory
from rollflow.policies.action_scaling import ActionScaling
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class QFunction(NamedTuple):
    """The critics at a minibatch's observations, as `Critics.at` and `Critics.after` return them.

    Its methods take unit actions, `[rows, size]`: flat, from -1 to 1, and with choices one-hot. A
    critic's values are `[rows]`. Gradients reach both the actions and the weights.
    """

    networks: list[SideNetwork]
    weights: Weights
    obs: Nest
    memory: list[Tensor]
    """What the critics remember at each row, if they have a memory."""

    def each(self, unit_actions: Tensor) -> list[Tensor]:
        """Returns a list with each critic's values of these actions."""
        extra = ops.concat([unit_actions, *self.memory])
        return [network(self.weights, self.obs, extra)[:, 0] for network in self.networks]

    def first(self, unit_actions: Tensor) -> Tensor:
        """Returns the first critic's values, without running the others."""
        return self._replace(networks=self.networks[:1]).each(unit_actions)[0]

    def lowest(self, unit_actions: Tensor) -> Tensor:
        """Returns the lowest of the critics' values."""
        return functools.reduce(ops.minimum, self.each(unit_actions))

    def fixed(self) -> "QFunction":
        """Returns the same function, with a gradient for its actions alone."""
        weights = {name: ops.stop_gradient(weight) for name, weight in self.weights.items()}
        return self._replace(weights=weights, memory=[*map(ops.stop_gradient, self.memory)])

    def repeated(self, times: int) -> "QFunction":
        """Returns it for all its rows, then all of them again, and so on."""
        obs, memory = map_leaves(lambda x: ops.concat([x] * times, 0), (self.obs, self.memory))
        return self._replace(obs=obs, memory=list(memory))


class Critics:
    """Adds `count` networks for Q(observation, action) to a policy. Make it in `add_parts`.

    `rng` is the generator that `add_parts` gets. The networks are shaped like the default one, and
    their weights' names begin with `critics.<index>.`. If the policy has a memory, they share one
    of their own.
    """

    def __init__(self, policy: Any, rng: np.random.Generator, count: int = 2) -> None:
        observations, model = policy.observation_layout, policy.config["model"]
        self._actions = SpaceLayout(policy.action_scaling.space, "actions")
        self._maps = ActionScaling(self._actions, True).maps
        size, self._memory = sum(map(features.vector_size, self._actions.leaves)), None
        if policy.model_runner.recurrence:
            self._memory = SideMemory("critics.memory", observations, self._actions, model)
            size += self._memory.width
        names = (f"critics.{index}" for index in range(count))
        self._networks = [SideNetwork(name, observations, 1, model, size) for name in names]
        for part in filter(None, [*self._networks, self._memory]):
            policy.add_weights(part.initial_weights(rng))

    def unit_actions(self, batch: Mapping[str, Any]) -> Tensor:
        """Returns a batch's actions as `[rows, size]`, from -1 to 1 and with choices one-hot."""
        parts, layout = [], self._actions
        taken = layout.flatten(batch[SampleBatch.ACTIONS])
        for leaf, affine, value in zip(layout.leaves, self._maps, taken, strict=True):
            if hasattr(leaf, "low"):  # The environment got it clipped.
                low, high = (ops.constant(value, bound) for bound in (leaf.low, leaf.high))
                value = ops.clip(ops.to_float(value), low, high)
            if affine is not None:
                value = (value - ops.constant(value, affine[0])) / ops.constant(value, affine[1])
            parts.append(features.as_vector(leaf, value))
        return ops.concat(parts)

    def at(self, weights: Weights, model: Any, batch: Mapping[str, Any]) -> QFunction:
        """In a loss: returns the critics at each row's `obs`.

        `weights` is `policy.tensors()`, or `policy.target_tensors()` for the target critics. Pass
        on the loss's own `model` and `batch`.
        """
        memory = [model.rows_of(self._unrolled(weights, model))] if self._memory else []
        return QFunction(self._networks, weights, batch[SampleBatch.OBS], memory)

    def after(self, weights: Weights, model: Any, batch: Mapping[str, Any]) -> QFunction:
        """Like `at`, at each row's `new_obs`."""
        memory = [model.next_rows_of(self._unrolled(weights, model))] if self._memory else []
        return QFunction(self._networks, weights, batch[SampleBatch.NEXT_OBS], memory)

    def _unrolled(self, weights: Weights, model: Any) -> Tensor:
        assert self._memory is not None
        return self._memory(weights, model.grid, model.num_sequences)
