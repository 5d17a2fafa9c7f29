"""What policies that learn from replay share: targets, bootstraps and importance weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch
from rollflow.batches.columns import check_one_per_row
from rollflow.batches.replay.buffer import WEIGHTS
from rollflow.batches.replay.rows import PRIORITIES
from rollflow.batches.returns import N_STEPS, n_step_transitions
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.settings import Positive, Section, Sections, Size
from rollflow.learning.sequences import SequenceModel
from rollflow.learning.statistics import TD_ERROR
from rollflow.models.calls import run_once
from rollflow.models.layers import Weights
from rollflow.policies.config import PolicyConfig
from rollflow.policies.gradient_policy import GradientPolicy
from rollflow.policies.losses import run_loss
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

TARGET = "target."


class OffPolicyConfig(Section):
    n_step: Size = 1
    """How many rewards a target adds up before it bootstraps."""
    tau: Annotated[Positive, Field(le=1)] = 1.0
    """The share of the way that an update moves the target network. 1 is a copy."""
    worker_side_prioritization: bool = False
    """Workers give new rows their errors as first priorities, not the largest so far. A policy
    with a memory never does."""


def bootstrapped(batch: Mapping[str, Any], gamma: float, next_values: Tensor) -> Tensor:
    """Returns each row's n-step target, as `[rows]`, with no gradient.

    The target is `rewards + gamma ** n * next_values`, where `n` is the number of steps that the
    row spans. `next_values` is `[rows]`, and holds the values at `new_obs`. Only a termination
    drops the next value, so a time limit keeps it.
    """
    rewards = batch[SampleBatch.REWARDS]
    check_one_per_row(rewards=rewards, next_values=next_values)
    return ops.stop_gradient(rewards + discounts(batch, gamma) * next_values)


def discounts(batch: Mapping[str, Any], gamma: float) -> Tensor:
    """Returns what each row's next value counts for."""
    goes_on = 1 - ops.to_float(batch[SampleBatch.TERMINATEDS])
    return (gamma ** ops.to_float(batch[N_STEPS]) if N_STEPS in batch else gamma) * goes_on


def weighted_mean(batch: Mapping[str, Any], losses: Tensor) -> Tensor:
    """Returns the mean of `losses`, `[rows]`, by the batch's importance weights if it has any."""
    return ops.mean(batch[WEIGHTS] * losses if WEIGHTS in batch else losses)


class _Copies(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ConfigError(
            f"The target network has no copy of {name!r}. Make it after the part with that weight."
        )


class TargetNetwork:
    """Copies of a policy's weights, named `target.<name>`, that follow them slowly.

    Make it in `add_parts`, and store it as `policy.target_network`. It copies the weights that are
    there by then, or those whose names begin with one of `prefixes`. The copies are saved and sent
    with the other weights, and no gradient moves them.
    """

    def __init__(self, policy: GradientPolicy, prefixes: Sequence[str] = ("",)) -> None:
        self._runner = runner = policy.model_runner
        weights = runner.backend.weights.read(runner.model)
        begins = prefixes if isinstance(prefixes, str) else tuple(prefixes)
        names = [n for n in weights if n.startswith(begins) and not n.startswith(TARGET)]
        self._sources = {TARGET + name: name for name in names if weights[name].dtype.kind == "f"}
        if not self._sources:
            raise ConfigError(f"No weight's name begins with {prefixes}, so there is no target.")
        runner.add_weights({target: weights[name] for target, name in self._sources.items()}, False)
        self._update = runner.backend.weights.make_polyak_update(runner.model, self._sources)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the copies, each under the name of the weight that it follows."""
        tensors = self._runner.tensors()
        return _Copies({name: tensors[target] for target, name in self._sources.items()})

    def update(self, tau: float) -> None:
        """Moves each copy this share of the way to the weight that it follows."""
        self._update(tau)


class ReplayPolicy(GradientPolicy):
    """The base of policies that learn from a replay buffer, with a memory or without.

    A subclass makes its `Critics` and its `TargetNetwork` in `add_parts`, and defines `loss` or
    `objectives`. A loss that returns the statistic `td_error`, as `[rows]`, sets the replay
    priorities. If `add_parts` sets `target_network`, `update_target` moves it by the config's
    `tau`.
    """

    config_sections: ClassVar[Sections] = (PolicyConfig, OffPolicyConfig)
    learns_from_replay = True
    target_network: TargetNetwork

    def _make_runner(self) -> None:
        super()._make_runner()
        if self.config["normalize_rewards"]:
            raise ConfigError(
                "'normalize_rewards' scales rewards as they are sampled, so a replay buffer would "
                "hold them in many scales. Scale them in the environment, or use 'clip_rewards'."
            )

    def outputs(
        self, model: Any, batch: Mapping[str, Any], weights: Weights | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """In a loss: returns the model's `(dist_inputs, values)` at each row's `obs`.

        Pass on the loss's own `model` and `batch`. `weights`, such as `target_tensors()`, take the
        place of the model's. `values` is `[rows]`, or None if the model gives none.
        """
        if isinstance(model, SequenceModel):
            padded = model.padded_outputs(self.backend.weights.run_with, weights)
            return _both(model.rows_of, padded)
        run = functools.partial(run_once, model, batch[SampleBatch.OBS])
        return self.backend.weights.run_with(model, weights, run) if weights else run()

    def next_outputs(
        self, model: Any, batch: Mapping[str, Any], weights: Weights | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Like `outputs`, at `new_obs` and with no gradient."""
        if isinstance(model, SequenceModel):
            padded = model.padded_outputs(self.backend.weights.run_with, weights)
            return _both(lambda x: ops.stop_gradient(model.next_rows_of(x)), padded)
        return self._outputs_at(batch[SampleBatch.NEXT_OBS], weights or {})

    def _outputs_at(self, obs: Any, weights: Weights) -> tuple[Tensor, Tensor | None]:
        backend, run = self.backend.weights, functools.partial(run_once, self.model, obs)
        return backend.without_gradient(lambda: backend.run_with(self.model, weights, run))

    def target_tensors(self) -> dict[str, Tensor]:
        """Returns the target network's weights, each under the name of the one that it follows."""
        return self._targets().tensors()

    def _targets(self) -> TargetNetwork:
        if not hasattr(self, "target_network"):
            raise ConfigError(
                f"{type(self).__name__} has no target network. In add_parts, set "
                "self.target_network = TargetNetwork(self)."
            )
        return self.target_network

    @locked
    def update_target(self, tau: float | None = None) -> None:
        """Moves the target network `tau` of the way to the model: by default, the config's."""
        self._targets().update(self.config["tau"] if tau is None else tau)

    @locked
    def compute_td_error(self, batch: SampleBatch) -> np.ndarray:
        """Returns the loss's `td_error` for each row of the batch, without an update."""
        if self.model_runner.recurrence:
            raise ConfigError("With a memory, errors come from an update or compute_gradients.")
        numeric = (n for n, c in batch.items() if getattr(c, "dtype", None) != np.dtype(object))
        columns = {name: batch[name] for name in numeric} | self.derived_columns(batch)
        for name in (SampleBatch.OBS, SampleBatch.NEXT_OBS):
            columns[name] = self.normalizers.normalize(batch[name])

        def errors(given: Mapping[str, Any]) -> Tensor:
            for objective in self._objectives:
                if TD_ERROR in (statistics := run_loss(self, objective, given)[1]):
                    return statistics[TD_ERROR]
            raise ConfigError(f"No loss of {type(self).__name__} gives a 'td_error'.")

        return self.model_runner.in_backend(errors, columns)

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        """With `worker_side_prioritization`, adds each row's absolute error as `priorities`."""
        if self.config.get("worker_side_prioritization") and not self.model_runner.recurrence:
            transitions = n_step_transitions(batch, self.config["n_step"], self.config["gamma"])
            batch[PRIORITIES] = abs(self.compute_td_error(transitions))
        return batch


def _both(function: Any, pair: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    return function(pair[0]), None if pair[1] is None else function(pair[1])
