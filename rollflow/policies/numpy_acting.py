"""Sampling in NumPy.

On a few rows, each operation costs far more than its arithmetic. So a step computes only what
its actions need, and the values and log-probabilities follow for the whole fragment at once.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rollflow.backends.backend import Runner
from rollflow.batches import SampleBatch
from rollflow.batches.columns import take_rows
from rollflow.core.nests import Nest, leaves, map_leaves
from rollflow.core.notices import warn_once
from rollflow.envs.spaces import has_action_mask
from rollflow.models import features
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
    """For the default network."""
    network, weights = policy.model.network, policy.model.arrays()
    unmasked = network.bound_outputs(weights)

    def masked(obs: Nest) -> np.ndarray:
        return features.masked_logits(unmasked(obs), obs)

    def values(obs: Nest, _: np.ndarray) -> np.ndarray | None:
        return (
            in_pieces(partial(network.values_alone, weights), obs) if network.has_critic else None
        )

    outputs = masked if has_action_mask(policy.observation_space) else unmasked
    return _actor(policy, explore, outputs, values)


class RecordingFailed(Exception):
    """A fragment's actions were not those of the model, so it must be discarded."""


class RecordedActing:
    """For a user's model. Running it for the values also shows whether the recording held."""

    def __init__(self, recorder: Any, run: Runner) -> None:
        self._recorder, self._run = recorder, run
        self.has_failed = False

    def actor(self, policy: Any, explore: bool, eager: FragmentActor) -> FragmentActor:
        """The fragment's first step decides whether this or `eager` acts."""
        replayed, chosen = self._recorder.for_a_fragment(), list[FragmentActor]()

        def outputs(obs: Nest) -> np.ndarray:
            found = replayed(obs)
            return self._run(obs)[0] if found is None else found

        def step(obs: Nest) -> Any:
            if not chosen:
                works = replayed(policy.normalizers.normalize(obs)) is not None
                chosen.append(_actor(policy, explore, outputs, self._values) if works else eager)
            return chosen[0].step(obs)

        return FragmentActor(step, lambda columns: chosen[0].finish(columns) if chosen else {})

    def _values(self, obs: Nest, replayed: np.ndarray) -> np.ndarray | None:
        outputs, values = self._run(obs)
        if not np.allclose(replayed, outputs, 1e-3, 1e-3):
            self.has_failed = True
            warn_once(
                "The model's outputs depend on more than its weights and one observation, so it "
                "acts in its framework from now on, which is slower. The fragment that showed "
                "this was discarded, and the episodes under way start again."
            )
            raise RecordingFailed
        return values


def _actor(
    policy: Any,
    explore: bool,
    outputs: Callable[[Nest], np.ndarray],
    values: Callable[[Nest, np.ndarray], np.ndarray | None],
) -> FragmentActor:
    model, dist_class, rng = policy.model, policy.dist_class, policy.rng
    normalize = policy.normalizers.normalize

    def step(obs: Nest) -> tuple[Nest, dict[str, Any]]:
        distribution = dist_class(inputs := outputs(normalize(obs)), model)
        actions = distribution.sample(rng) if explore else distribution.deterministic_sample()
        return actions, {SampleBatch.ACTION_DIST_INPUTS: inputs}

    def finish(columns: Mapping[str, Nest]) -> dict[str, Nest]:
        inputs = columns[SampleBatch.ACTION_DIST_INPUTS]
        logp = dist_class(inputs, model).logp(columns[SampleBatch.ACTIONS])
        found = values(normalize(columns[SampleBatch.OBS]), inputs)
        return {SampleBatch.ACTION_LOGP: logp} | (
            {} if found is None else {SampleBatch.VF_PREDS: found}
        )

    return FragmentActor(step, finish)
