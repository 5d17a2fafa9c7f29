"""What policies that learn from replay share: targets, bootstraps and importance weights."""

from collections.abc import Iterable, Mapping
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
from rollflow.learning.statistics import TD_ERROR
from rollflow.policies.config import PolicyConfig
from rollflow.policies.gradient_policy import GradientPolicy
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
    """The n-step target. Only termination drops the bootstrap; a time limit does not."""
    rewards, goes_on = batch[SampleBatch.REWARDS], 1 - ops.to_float(batch[SampleBatch.TERMINATEDS])
    check_one_per_row(rewards=rewards, next_values=next_values)
    discounts = gamma ** ops.to_float(batch[N_STEPS]) if N_STEPS in batch else gamma
    return ops.stop_gradient(rewards + discounts * goes_on * next_values)


def weighted_mean(batch: Mapping[str, Any], losses: Tensor) -> Tensor:
    """By the importance weights of prioritised replay, if the batch has them."""
    return ops.mean(batch[WEIGHTS] * losses if WEIGHTS in batch else losses)


class OffPolicy(GradientPolicy):
    """Its target network is weights of the model, named `target.<name>`, that no gradient moves."""

    config_sections: ClassVar[Sections] = (PolicyConfig, OffPolicyConfig)

    def _check_model(self) -> None:
        if self.recurrence is not None:
            raise ConfigError(
                f"{type(self).__name__} learns from single steps of replay, so its model cannot "
                "have a memory. Stack observations, or use PPO or IMPALA."
            )
        if self.config["normalize_rewards"]:
            raise ConfigError(
                "'normalize_rewards' scales rewards as they are sampled, so a replay buffer would "
                "hold them in many scales. Scale them in the environment, or use 'clip_rewards'."
            )
        super()._check_model()

    def add_targets(self, names: Iterable[str]) -> None:
        weights = self.backend.get_weights(self.model)
        self._sources = {TARGET + name: name for name in names if weights[name].dtype.kind == "f"}
        self.add_weights({target: weights[name] for target, name in self._sources.items()}, False)
        self._blend = self.backend.make_polyak_update(self.model, self._sources)

    def target_tensors(self) -> dict[str, Tensor]:
        """Each under the name of the weight that it follows."""
        tensors = self.tensors()
        return {name: tensors[target] for target, name in self._sources.items()}

    @locked
    def update_target(self, tau: float | None = None) -> None:
        self._blend(self.config["tau"] if tau is None else tau)

    @locked
    def compute_td_error(self, batch: SampleBatch) -> np.ndarray:
        """The loss's `td_error` for each row, without an update."""
        names = (SampleBatch.OBS, SampleBatch.NEXT_OBS)
        numeric = (n for n, c in batch.items() if getattr(c, "dtype", None) != np.dtype(object))
        columns = {name: batch[name] for name in numeric} | self.derived_columns(batch)
        columns |= {name: self.normalizers.normalize(batch[name]) for name in names}
        with self.backend.acting(self.model):
            _, statistics = self._objective(self.backend.to_tensors(columns, self.model))
        return self.backend.to_arrays(statistics[TD_ERROR])

    def postprocess_fragment(self, batch: SampleBatch) -> SampleBatch:
        if self.config["worker_side_prioritization"]:
            transitions = n_step_transitions(batch, self.config["n_step"], self.config["gamma"])
            batch[PRIORITIES] = np.abs(self.compute_td_error(transitions))
        return batch
