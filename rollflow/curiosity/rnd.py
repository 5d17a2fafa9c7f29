"""Random network distillation (Burda et al. 2019)."""

from typing import Any

import numpy as np

from rollflow.batches import SampleBatch
from rollflow.curiosity.model import NEXT_INPUTS, CuriosityModel, mean_square
from rollflow.learning.statistics import LossAndStatistics
from rollflow.models.layers import Weights
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class RND(CuriosityModel):
    """The error in predicting what a fixed random network makes of the next observation."""

    def networks(self) -> list[Any]:
        self._predictor, self._target = self.encoder("predictor"), self.encoder("target")
        return [self._predictor]

    def add_parts(self, rng: np.random.Generator) -> None:
        self.runner.add_weights(self._target.initial_weights(rng), trained=False)

    def _errors(self, weights: Weights, batch: Any) -> Tensor:
        both = [
            net.on_encoded(weights, batch[NEXT_INPUTS]) for net in (self._predictor, self._target)
        ]
        return mean_square(both[0] - both[1])

    def terms(self, weights: Weights, batch: Any) -> LossAndStatistics:
        loss = ops.mean(self._errors(weights, batch))
        return loss, {"forward_loss": loss}

    def bonus(self, weights: Weights, batch: Any) -> Tensor:
        return self._errors(weights, batch) * (1 - ops.to_float(batch[SampleBatch.DONES]))
