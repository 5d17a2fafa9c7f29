"""Choosing actions during a fragment, from a forward function and an exploration rule.

On a few rows, each operation costs far more than its arithmetic. So a step computes in NumPy only
what its actions need, and the values and log-probabilities follow for the whole fragment at once.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollflow.batches.sample_batch import SampleBatch
from rollflow.core.nests import Nest, leaves
from rollflow.core.notices import warn_once
from rollflow.models import features
from rollflow.models.calls import run_once
from rollflow.models.recurrence import run_step
from rollflow.policies.exploration import Exploration, logp_and_values
from rollflow.policies.model_runner import ModelRunner, in_chunks

# From these numbers of rows on, compiled code wins back the time of compiling even in a short run.
_FEWEST_COMPILED_ACTIONS = 256
_FEWEST_COMPILED_VALUES = 8192

Choice = tuple[Nest, list[Any], dict[str, Any]]
"""Actions, the state after them, and further columns."""


class ActionSampler(NamedTuple):
    """How a policy acts during one fragment."""

    step: Callable[[Nest], Any]
    """Observations → `(actions, columns)`."""
    finish: Callable[[Mapping[str, Nest]], Mapping[str, Nest]] = lambda columns: {}
    """The fragment's columns → those that are cheaper to compute for all its rows at once."""


class TensorActor(NamedTuple):
    """How a policy acts during one fragment on an environment's tensors."""

    step: Callable[..., Choice]
    """Takes observations, the policy's state, a copy of `affine`, and an `rng` for `ops`."""
    initial_state: Sequence[np.ndarray]
    """If it has one part more than `step` returns, that part is the last reward."""
    affine: Sequence[Any]
    """That of the normalisers, which a trace must not freeze."""
    exploration: Exploration
    key: Hashable
    """Equal for two actors if their steps do the same."""
    model: Any
    device: Any
    rng: np.random.Generator
    action_maps: Sequence[Any]
    may_trace: bool
    fuses_kernels: bool
    threads: int | None


class Forward(NamedTuple):
    """A model in NumPy. Both functions take normalised observations."""

    outputs: Callable[[Nest], np.ndarray]
    """One step's observations → the distribution inputs."""
    values: Callable[[Nest, np.ndarray], np.ndarray | None]
    """(a fragment's observations, what `outputs` gave for them) → the values."""


def make_action_sampler(
    forward: Forward, exploration: Exploration, rng: Any, normalize: Callable[[Nest], Nest]
) -> ActionSampler:
    """Combines a forward function and an exploration rule, for raw observations."""
    outputs, choose = forward.outputs, exploration.choose

    def finish(columns: Mapping[str, Nest]) -> dict[str, Nest]:
        if (inputs := columns.get(SampleBatch.ACTION_DIST_INPUTS)) is None:
            return {}
        values = forward.values(normalize(columns[SampleBatch.OBS]), inputs)
        return exploration.describe(inputs, columns[SampleBatch.ACTIONS], values)

    return ActionSampler(lambda obs: choose(obs, outputs(normalize(obs)), rng), finish)


def default_forward(runner: ModelRunner, is_long_run: bool) -> Forward:
    """The forward function of the default network: compiled where that pays, and else in NumPy."""
    network, weights = runner.model.network, runner.model.arrays()
    compiled = runner.compiled if runner.in_numpy else []
    # For a few rows of a large network, NumPy's products are the faster.
    fewest_rows = 1 if is_long_run and runner.is_small else _FEWEST_COMPILED_ACTIONS
    dense = None

    def outputs(obs: Nest) -> np.ndarray:
        nonlocal dense
        pays = compiled and len(leaves(obs)[0]) >= fewest_rows
        if not pays or (found := compiled[0](obs, weights)) is None:
            dense = dense or network.bound_outputs(weights)
            found = dense(obs)
        return features.masked_logits(found, obs) if runner.is_masked else found

    def values(obs: Nest, inputs: np.ndarray) -> np.ndarray | None:
        if not network.has_critic:
            return None
        pays = compiled and (fewest_rows == 1 or len(inputs) >= _FEWEST_COMPILED_VALUES)
        if pays and (found := compiled[1](obs, weights)) is not None:
            return found
        return in_chunks(functools.partial(network.values_alone, weights), obs)

    return Forward(outputs, values)


class RecordingFailed(Exception):
    """A fragment's actions were not those of the model, so it must be discarded."""


class RecordedModel:
    """A user's model whose operations are recorded, and replayed in NumPy.

    The model itself computes each fragment's values, which also checks the replayed outputs.
    """

    def __init__(self, recorder: Any, runner: ModelRunner) -> None:
        self._recorder, self._runner = recorder, runner
        self.has_failed = False

    def action_sampler(
        self, exploration: Exploration, rng: Any, fallback: ActionSampler
    ) -> ActionSampler:
        """If the fragment's first step cannot be recorded, `fallback` acts instead."""
        replay, normalize = self._recorder.for_a_fragment(), self._runner.normalizers.normalize
        chosen: list[ActionSampler] = []

        def outputs(obs: Nest) -> np.ndarray:
            replayed = replay(obs)
            return self._runner.run(obs)[0] if replayed is None else replayed

        def step(obs: Nest) -> Any:
            if not chosen:
                recorded = make_action_sampler(
                    Forward(outputs, self._values), exploration, rng, normalize
                )
                chosen.append(fallback if replay(normalize(obs)) is None else recorded)
            return chosen[0].step(obs)

        return ActionSampler(step, lambda columns: chosen[0].finish(columns) if chosen else {})

    def _values(self, obs: Nest, replayed: np.ndarray) -> np.ndarray | None:
        outputs, values = self._runner.run(obs)
        if not np.allclose(replayed, outputs, 1e-3, 1e-3):
            self.has_failed = True
            warn_once(
                "The model's outputs depend on more than its weights and one observation, so it "
                "acts in its framework from now on, which is slower. The fragment that showed "
                "this was discarded, and the episodes under way start again."
            )
            raise RecordingFailed
        return values


def step_on_tensors(
    policy: Any, explore: bool, rule: Any, obs: Nest, state: list[Any], affine: Any, rng: Any
) -> Choice:
    """The `step` of a `TensorActor`. Without an exploration `rule`, a user's code chooses."""
    runner, recurrence = policy.model_runner, policy.model_runner.recurrence
    given = runner.normalizers.normalize(obs, affine)
    given = recurrence.split(given, state) if recurrence else given
    given = runner.backend.to_tensors(given, runner.model)
    if rule is None:
        actions, after, columns = draw_in_backend(policy, explore, given)
    else:
        outputs, values, *after = (run_step if recurrence else run_once)(runner.model, given)
        actions, columns = rule.choose(obs, outputs, rng if explore else None)
        columns |= rule.describe(outputs, actions, values)
    if recurrence:
        inputs = recurrence.split(obs, state)[0]
        columns |= {name: inputs[name] for name in recurrence.input_columns}
        if SampleBatch.PREV_ACTIONS in inputs:
            after += policy.action_layout.flatten(actions)
    return actions, after, columns


def draw_in_backend(policy: Any, explore: bool, given: Any) -> Choice:
    """Chooses with a user's code that works on tensors only. The state is the model's own."""
    model, recurrence = policy.model, policy.model_runner.recurrence
    inputs, values, *after = (run_step if recurrence else run_once)(model, given)
    batch, before = given if recurrence else ({SampleBatch.OBS: given}, [])
    distribution = policy.dist_class(inputs, model)
    actions = distribution.sample() if explore else distribution.deterministic_sample()
    columns = logp_and_values(distribution, actions, values)
    columns[SampleBatch.ACTION_DIST_INPUTS] = inputs
    return (
        actions,
        after,
        {**columns, **policy.extra_action_out(batch, before, model, distribution)},
    )
