"""The dual mode of curiosity: an exploring twin beside the task's policy, in one set of weights."""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.nests import Nest
from rollflow.distributions.base import Distribution
from rollflow.envs.spaces import has_action_mask
from rollflow.learning.hyper import pure
from rollflow.learning.statistics import LossAndStatistics
from rollflow.learning.weight_groups import WeightGroup
from rollflow.losses.actor_critic import ppo_terms
from rollflow.models import features
from rollflow.models.layers import Weights
from rollflow.models.network import Network
from rollflow.policies.actor_critic import values_after
from rollflow.policies.methods.ppo import PPOPolicy
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

TWIN = "twin."
_OF_EACH = (SampleBatch.ADVANTAGES, SampleBatch.VALUE_TARGETS, SampleBatch.VF_PREDS)


class TwinNetwork:
    """One network with two sets of weights. The twin's outputs and value come last."""

    has_critic = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self.has_images = network.has_images
        self.state_shapes = 2 * network.state_shapes

    def num_weights(self) -> int:
        return 2 * self._network.num_weights()

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        own = self._network.initial_weights(rng)
        return own | {TWIN + name: array.copy() for name, array in own.items()}

    def run(
        self, weights: Weights, batch: Mapping[str, Any], state: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        half, twins = len(state) // 2, _of_twin(weights)
        outputs, values, after = self._network.run(weights, batch, state[:half])
        its_outputs, its_values, its_after = self._network.run(twins, batch, state[half:])
        return ops.concat([outputs, its_outputs, its_values[:, None]]), values, after + its_after

    def bound_outputs(self, weights: Weights) -> Callable[[Nest], np.ndarray]:
        return lambda obs: self.run(weights, {SampleBatch.OBS: obs}, [])[0]

    def values_alone(self, weights: Weights, obs: Nest) -> Tensor:
        return self._network.values_alone(weights, obs)


def _of_twin(weights: Weights) -> dict[str, Tensor]:
    return {name.removeprefix(TWIN): w for name, w in weights.items() if name.startswith(TWIN)}


class DualDistribution(Distribution):
    """Draws from the twin's distribution. Its most likely action is the task policy's."""

    def __init__(self, inputs: Tensor, model: Any = None, *, each: Any, masked: bool) -> None:
        super().__init__(inputs, model)
        own, its = ops.split(inputs[:, :-1], 2)
        self.task = each(own, model)
        self.twin = each(features.without(its, ~features.is_legal(own)) if masked else its, model)
        self.twin_values = inputs[:, -1]

    def sample(self, rng: np.random.Generator | None = None) -> Nest:
        return self.twin.sample(rng)

    def deterministic_sample(self) -> Nest:
        return self.task.deterministic_sample()

    def logp(self, actions: Nest) -> Tensor:
        return self.twin.logp(actions)


@pure
def dual_ppo_loss(
    policy: Any, model: Any, dist_class: Callable[..., Any], batch: Any
) -> LossAndStatistics:
    """Returns the sum of PPO's loss for the task's policy and for the twin, and statistics.

    Each has its own ratio and critic. The task's surrogate is weighted by min(1, π/twin).
    """
    new, old = dist_class(model(batch)[0], model), dist_class(batch[SampleBatch.ACTION_DIST_INPUTS])
    logp = old.task.logp(batch[SampleBatch.ACTIONS])
    weights = ops.exp(ops.minimum(logp - batch[SampleBatch.ACTION_LOGP], 0.0))
    weighted = {
        SampleBatch.ACTION_LOGP: logp,
        SampleBatch.ADVANTAGES: weights * batch[SampleBatch.ADVANTAGES],
    }
    values, its_columns = model.value_function(), {name: batch[f"twin_{name}"] for name in _OF_EACH}
    loss, statistics = ppo_terms(
        policy.hyper, new.task, old.task, values, ChainMap(weighted, batch)
    )
    its_loss, its = ppo_terms(
        policy.hyper, new.twin, old.twin, new.twin_values, ChainMap(its_columns, batch)
    )
    return loss + its_loss, statistics | {f"twin_{name}": value for name, value in its.items()}


class DualPPOPolicy(PPOPolicy):
    """PPO with a twin that explores, and learns from the curiosity bonus alone.

    Without exploration, the task's policy acts.
    """

    loss = dual_ppo_loss

    def _make_distribution(self) -> tuple[Callable[..., Any], int]:
        for key in ("custom_model", "custom_action_dist"):
            if self.config["model"][key] is not None:
                raise ConfigError(f"The dual mode twins the default model, so it takes no {key!r}.")
        each, size = super()._make_distribution()
        masked = has_action_mask(self.observation_space)
        return functools.partial(DualDistribution, each=each, masked=masked), size

    def _make_network(self, critic: bool = True) -> Any:
        return TwinNetwork(super()._make_network())

    def weight_groups(self) -> Sequence[WeightGroup]:
        of_values = [
            g._replace(name=f"twin_{g.name}", prefixes=tuple(TWIN + p for p in g.prefixes))
            for g in super().weight_groups()
        ]
        twin = WeightGroup("twin", (TWIN,), grad_clip=self.config["grad_clip"])
        return [*super().weight_groups(), *of_values, twin]

    def greedy_outputs(self, obs: Nest, inputs: Tensor, values: Any) -> dict[str, Nest]:
        of_task = {SampleBatch.ACTION_DIST_INPUTS: inputs[:, : self.num_outputs]}
        return super().greedy_outputs(obs, inputs, values) | of_task

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        values = batch["twin_vf_preds"] = batch[SampleBatch.ACTION_DIST_INPUTS][:, -1]
        batch["next_twin_vf_preds"] = values_after(
            self, batch, values, lambda *given: self.model_runner.forward(*given)[0][:, -1]
        )
        return super().postprocess_fragment(batch)
