"""What policies that learn from replay share: targets, bootstraps and importance weights."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch
from rollflow.batches.columns import check_one_per_row
from rollflow.batches.replay.buffer import WEIGHTS
from rollflow.batches.replay.rows import PRIORITIES
from rollflow.batches.returns import N_STEPS, n_step_transitions
from rollflow.core.errors import ConfigError
from rollflow.core.locks import locked
from rollflow.core.settings import Positive, Section, Size
from rollflow.learning.statistics import TD_ERROR
from rollflow.policies.model_runner import ModelRunner
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

TARGET = "target."


class OffPolicyConfig(Section):
    n_step: Size = 1
    """How many rewards a target adds up before it bootstraps."""
    tau: Annotated[Positive, Field(le=1)] = 1.0
    """The share of the way that an update moves the target network. 1 is a copy."""
    worker_side_prioritization: bool = False
    """Workers give new rows their errors as first priorities, not the largest so far."""


def bootstrapped(batch: Mapping[str, Any], gamma: float, next_values: Tensor) -> Tensor:
    """Returns each row's n-step target. Only termination drops the bootstrap."""
    rewards, goes_on = batch[SampleBatch.REWARDS], 1 - ops.to_float(batch[SampleBatch.TERMINATEDS])
    check_one_per_row(rewards=rewards, next_values=next_values)
    discounts = gamma ** ops.to_float(batch[N_STEPS]) if N_STEPS in batch else gamma
    return ops.stop_gradient(rewards + discounts * goes_on * next_values)


def weighted_mean(batch: Mapping[str, Any], losses: Tensor) -> Tensor:
    """Averages the losses, by the batch's importance weights if it has any."""
    return ops.mean(batch[WEIGHTS] * losses if WEIGHTS in batch else losses)


class TargetNetwork:
    """Copies of some of a model's weights, named `target.<name>`, that follow them slowly."""

    def __init__(self, runner: ModelRunner, names: Iterable[str]) -> None:
        weights = runner.backend.weights.read(runner.model)
        self._runner = runner
        self._sources = {TARGET + name: name for name in names if weights[name].dtype.kind == "f"}
        runner.add_weights({target: weights[name] for target, name in self._sources.items()}, False)
        self.update = runner.backend.weights.make_polyak_update(runner.model, self._sources)
        """Takes `tau`, and moves each weight that share of the way to the one that it follows."""

    def tensors(self) -> dict[str, Tensor]:
        """Each under the name of the weight that it follows."""
        tensors = self._runner.tensors()
        return {name: tensors[target] for target, name in self._sources.items()}


def check_suits_replay(policy: Any) -> None:
    """Refuses settings under which single stored steps would be learned from wrongly."""
    if policy.model_runner.recurrence is not None:
        raise ConfigError(
            f"{type(policy).__name__} learns from single steps of replay, so its model cannot "
            "have a memory. Stack observations, or use PPO or IMPALA."
        )
    if policy.config["normalize_rewards"]:
        raise ConfigError(
            "'normalize_rewards' scales rewards as they are sampled, so a replay buffer would "
            "hold them in many scales. Scale them in the environment, or use 'clip_rewards'."
        )


def target_tensors(policy: Any) -> dict[str, Tensor]:
    """Returns the target network's weights, each under the name of the weight that it follows."""
    return policy._target_network.tensors()


@locked
def update_target(policy: Any, tau: float | None = None) -> None:
    """Moves the target network `tau` of the way to the model: by default, the config's `tau`."""
    policy._target_network.update(policy.config["tau"] if tau is None else tau)


@locked
def compute_td_error(policy: Any, batch: SampleBatch) -> np.ndarray:
    """Returns the loss's `td_error` for each row of the batch, without an update."""
    numeric = (n for n, c in batch.items() if getattr(c, "dtype", None) != np.dtype(object))
    columns = {name: batch[name] for name in numeric} | policy.derived_columns(batch)
    for name in (SampleBatch.OBS, SampleBatch.NEXT_OBS):
        columns[name] = policy.normalizers.normalize(batch[name])
    return policy.model_runner.in_backend(
        lambda given: policy._objective(given)[1][TD_ERROR], columns
    )


def add_priorities(policy: Any, batch: SampleBatch) -> SampleBatch:
    """With `worker_side_prioritization`, adds each row's absolute error as `priorities`."""
    if policy.config["worker_side_prioritization"]:
        transitions = n_step_transitions(batch, policy.config["n_step"], policy.config["gamma"])
        batch[PRIORITIES] = abs(policy.compute_td_error(transitions))
    return batch
