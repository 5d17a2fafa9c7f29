"""NDIGO (Azar et al. 2019): what an observation adds to predicting a later one."""

import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from pydantic import model_validator

from rollflow.batches import SampleBatch
from rollflow.core.errors import ConfigError
from rollflow.core.settings import Section, Size
from rollflow.curiosity.model import (
    ACTION_VECTORS,
    INPUTS,
    NEXT_INPUTS,
    CuriosityModel,
    prediction_loss,
    prediction_size,
)
from rollflow.learning.statistics import LossAndStatistics
from rollflow.models.cells import GRU
from rollflow.models.layers import Weights
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

_TARGETS, _SPAN = "targets", "span"


class NDIGOConfig(Section):
    horizon: Size = 1
    """How many steps after an observation its worth is measured, and paid."""
    prediction_steps: Size = 10
    """It learns to predict from 1 to this many steps ahead."""
    belief_steps: Size = 8
    """The latest observations that a belief is made of."""
    negative_bonus: bool = False
    """Lets the bonus be negative, as the paper does. It then punishes states that are new to the
    model, where the more confident prediction is the more wrong."""

    @model_validator(mode="after")
    def _predicts_far_enough(self) -> Self:
        if self.prediction_steps <= self.horizon:
            raise ValueError("'curiosity.prediction_steps' must be more than 'curiosity.horizon'.")
        return self


class NDIGO(CuriosityModel):
    """The gain from one more observation in predicting a later one.

    Row t holds observation t, action t, and observation t + 1 as its target.
    """

    own_sections = (NDIGOConfig,)

    def networks(self) -> list[Any]:
        if any(self._encoding.is_image):
            raise ConfigError("NDIGO predicts whole observations, so not images. Use RND or ICM.")
        length = self.config.get("rollout_fragment_length") or math.inf
        if length <= self.config["horizon"] and self.config["batch_mode"] != "complete_episodes":
            raise ConfigError(
                f"NDIGO pays nothing in a fragment's first 'horizon' steps, and fragments have "
                f"{length}. Raise 'rollout_fragment_length'."
            )
        config, self._of_action = self.config, prediction_size(self.action_layout)
        self._encoder, width = self.encoder("encoder"), config["hidden_size"]
        self._memory = GRU("belief", config["feature_size"] + self._of_action, width)
        outputs = prediction_size(self.observation_layout)
        self._heads = [
            self.dense(f"ahead.{steps}", width + steps * self._of_action, outputs)
            for steps in range(1, config["prediction_steps"] + 1)
        ]
        return [self._encoder, self._memory, *self._heads]

    def observe(self, batch: SampleBatch) -> SampleBatch:
        observed, layout = super().observe(batch), self.observation_layout
        each = zip(
            layout.leaves,
            observed[NEXT_INPUTS],
            layout.flatten(batch[SampleBatch.NEXT_OBS]),
            strict=True,
        )
        observed[_TARGETS] = tuple(
            z if isinstance(leaf, spaces.Box) else raw for leaf, z, raw in each
        )
        lasts = np.flatnonzero(batch.segment_ends())
        lengths = np.diff(lasts, prepend=-1)
        observed[_SPAN] = np.stack([lasts + 1 - lengths, lasts], 1).repeat(lengths, 0)
        return observed

    def _beliefs(self, weights: Weights, batch: Any, rows: Tensor) -> Tensor:
        """Each row's belief, from its observation and the earlier ones of its segment."""
        steps, first = self.config["belief_steps"], batch[_SPAN][:, :1]
        window = rows[:, None] + ops.arange(rows, steps)[None] - (steps - 1)
        seen, earlier = (ops.reshape(ops.maximum(window - n, first), (-1,)) for n in (0, 1))
        encoded = self._encoder.on_encoded(
            weights, [ops.take_rows(x, seen) for x in batch.whole(INPUTS)]
        )
        is_real, has_action = (
            ops.reshape(ops.to_float(window >= first + n), (-1, 1)) for n in (0, 1)
        )
        x = ops.concat(
            [encoded * is_real, ops.take_rows(batch.whole(ACTION_VECTORS), earlier) * has_action]
        )
        x = ops.reshape(x, (rows.shape[0], steps, -1))
        blank = ops.pad_last(x[:, 0, :0], self._memory.width)
        return self._memory(weights, x, [blank])[1][0]

    def _losses(
        self, weights: Weights, batch: Any, beliefs: Tensor, rows: Tensor, steps: int
    ) -> Tensor:
        """The loss in predicting observation `rows + steps` from the actions that lead there."""
        ahead = ops.minimum(rows[:, None] + ops.arange(rows, steps)[None], batch[_SPAN][:, 1:])
        actions = ops.take_rows(batch.whole(ACTION_VECTORS), ops.reshape(ahead, (-1,)))
        given = ops.concat([beliefs, ops.reshape(actions, (-1, steps * self._of_action))])
        targets = [ops.take_rows(leaf, ahead[:, -1]) for leaf in batch.whole(_TARGETS)]
        return prediction_loss(
            self.observation_layout, self._heads[steps - 1](weights, given), targets
        )

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        rows, last = batch.indices, batch[_SPAN][:, 1]
        beliefs = self._beliefs(weights, batch, rows)
        each = (
            self._losses(weights, batch, beliefs, rows, steps)
            * ops.to_float(rows + steps - 1 <= last)
            for steps in range(1, len(self._heads) + 1)
        )
        loss = ops.mean(sum(each)) / len(self._heads)
        return loss, {"forward_loss": loss}

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        """Both beliefs are scored on the same observation: the one that this row reaches."""
        first, losses = batch[_SPAN][:, 0], []
        for steps in (self.config["horizon"] + 1, self.config["horizon"]):
            rows = ops.maximum(batch.indices + 1 - steps, first)
            losses.append(
                self._losses(weights, batch, self._beliefs(weights, batch, rows), rows, steps)
            )
        gain = losses[0] - losses[1]
        gain = gain if self.config["negative_bonus"] else ops.maximum(gain, 0.0)
        return gain * ops.to_float(batch.indices - self.config["horizon"] >= first)
