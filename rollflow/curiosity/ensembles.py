"""Bonuses from forward models: ICM (Pathak et al. 2017), an ensemble of those, and disagreement
(Pathak et al. 2019).
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from rollflow.batches import SampleBatch
from rollflow.core.settings import Fraction, Section, Sections, SmallCount
from rollflow.curiosity.model import (
    ACTION_VECTORS,
    INPUTS,
    NEXT_INPUTS,
    CuriosityModel,
    mean_square,
    prediction_loss,
    prediction_size,
)
from rollflow.learning.statistics import LossAndStatistics
from rollflow.models.layers import Weights
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class ICMConfig(Section):
    forward_share: Fraction = 0.2
    """The forward models' share of the loss. The rest is for telling the action."""


class MembersConfig(Section):
    members: Annotated[SmallCount, Field(ge=2)] = 5
    """How many forward models there are."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.2
    """The share of a member's errors that a step leaves out, so that the members stay apart."""


class MICMConfig(Section):
    combine: Literal["random", "mean", "variance"] = "random"
    """The bonus is one member's error, drawn for each row, or the errors' mean or variance."""


def variance(members: Sequence[Tensor]) -> Tensor:
    """The unbiased variance over an ensemble's members."""
    mean = sum(members) / len(members)
    return sum((member - mean) ** 2 for member in members) / (len(members) - 1)


class _ForwardModels(CuriosityModel):
    def networks(self) -> list[Any]:
        size, of_action = self.config["feature_size"], prediction_size(self.action_layout)
        self._encoder = self.encoder("encoder")
        count = self.config.get("members", 1)
        self._members = [self.dense(f"member.{n}", size + of_action, size) for n in range(count)]
        return list(self._members)

    def _features(self, weights: Weights, batch: Any) -> list[Tensor]:
        return [self._encoder.on_encoded(weights, batch[name]) for name in (INPUTS, NEXT_INPUTS)]

    def _residuals(self, weights: Weights, batch: Any, features: Sequence[Tensor]) -> list[Tensor]:
        """Each member's prediction less the next features. No gradient reaches the encoder."""
        before, after = map(ops.stop_gradient, features)
        given = ops.concat([before, batch[ACTION_VECTORS]])
        return [member(weights, given) - after for member in self._members]

    def _forward_loss(self, residuals: Sequence[Tensor]) -> Tensor:
        if dropout := self.config.get("dropout"):
            kept = (
                ops.to_float(ops.uniform_like(residual, self.rng) >= dropout)
                for residual in residuals
            )
            residuals = [m * k / (1 - dropout) ** 0.5 for m, k in zip(residuals, kept, strict=True)]
        return sum(ops.mean(mean_square(residual)) for residual in residuals)


class ICM(_ForwardModels):
    """The error in predicting the next features. Those are learned by telling the action taken."""

    own_sections: ClassVar[Sections] = (ICMConfig,)

    def networks(self) -> list[Any]:
        sizes = 2 * self.config["feature_size"], prediction_size(self.action_layout)
        self._inverse = self.dense("inverse", *sizes)
        return [*super().networks(), self._encoder, self._inverse]

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        features, layout = self._features(weights, batch), self.action_layout
        told, taken = self._inverse(weights, ops.concat(features)), batch[SampleBatch.ACTIONS]
        inverse = ops.mean(prediction_loss(layout, told, layout.flatten(taken)))
        forward = self._forward_loss(self._residuals(weights, batch, features))
        share = self.config["forward_share"]
        statistics = {"inverse_loss": inverse, "forward_loss": forward}
        return (1 - share) * inverse + share * forward, statistics

    def _errors(self, weights: Weights, batch: Any) -> list[Tensor]:
        residuals = self._residuals(weights, batch, self._features(weights, batch))
        return [mean_square(residual) for residual in residuals]

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        return self._errors(weights, batch)[0]


class MICM(ICM):
    """ICM with an ensemble of forward models."""

    own_sections = (ICMConfig, MembersConfig, MICMConfig)

    def observe(self, batch: SampleBatch) -> SampleBatch:
        drawn = self.rng.integers(self.config["members"], size=batch.count)
        return SampleBatch(super().observe(batch), member=drawn)

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        errors = self._errors(weights, batch)
        if self.config["combine"] == "random":
            return ops.pick(ops.stack(errors, 1), batch["member"])
        if self.config["combine"] == "variance":
            return variance(errors)
        return sum(errors) / len(errors)


class Disagreement(_ForwardModels):
    """The variance of the members' predictions. The features stay random."""

    own_sections = (MembersConfig,)

    def add_parts(self, rng: np.random.Generator) -> None:
        self.runner.add_weights(self._encoder.initial_weights(rng), trained=False)

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        loss = self._forward_loss(self._residuals(weights, batch, self._features(weights, batch)))
        return loss, {"forward_loss": loss}

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        spread = variance(self._residuals(weights, batch, self._features(weights, batch)))
        return ops.sum_last(spread) / spread.shape[1]
