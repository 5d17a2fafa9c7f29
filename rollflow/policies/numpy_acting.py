"""Sampling with the default network in NumPy.

On a few rows, each operation costs far more than its arithmetic. So a step computes only what
its actions need, and the values and log-probabilities follow for the whole fragment at once.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.envs.spaces import has_action_mask
from rollflow.policies import features
from rollflow.policies.policy import FragmentActor

# With more, OpenBLAS wakes its threads for a small network, and they then spin on a core each.
_ROWS_AT_A_TIME = 64


def in_pieces(function: Callable[[Nest], Nest], obs: Nest) -> Nest:
    starts = range(0, len(leaves(obs)[0]), _ROWS_AT_A_TIME)
    if len(starts) <= 1:
        return function(obs)
    pieces = [function(take_rows(obs, slice(at, at + _ROWS_AT_A_TIME))) for at in starts]
    return map_leaves(lambda *parts: None if parts[0] is None else np.concatenate(parts), *pieces)


def numpy_actor(policy: Any, explore: bool) -> FragmentActor:
    model, dist_class, rng = policy.model, policy.dist_class, policy.rng
    weights, normalize = model.arrays(), policy.normalizers.normalize
    outputs = model.network.bound_outputs(weights)
    masked = has_action_mask(policy.observation_space)

    def step(obs: Nest) -> tuple[Nest, dict[str, Any]]:
        inputs = outputs(normalize(obs))
        if masked:
            inputs = features.masked_logits(inputs, obs)
        distribution = dist_class(inputs, model)
        actions = distribution.sample(rng) if explore else distribution.deterministic_sample()
        return actions, {SampleBatch.ACTION_DIST_INPUTS: inputs}

    def finish(columns: Mapping[str, Nest]) -> dict[str, Nest]:
        distribution = dist_class(columns[SampleBatch.ACTION_DIST_INPUTS], model)
        extras = {SampleBatch.ACTION_LOGP: distribution.logp(columns[SampleBatch.ACTIONS])}
        if model.network.has_critic:
            values = partial(model.network.values_alone, weights)
            extras[SampleBatch.VF_PREDS] = in_pieces(values, normalize(columns[SampleBatch.OBS]))
        return extras

    return FragmentActor(step, finish)
