"""Returns as distributions over fixed atoms (Bellemare et al. 2017)."""

import numpy as np

from rollflow.models import features
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor


class Atoms:
    """`count` evenly spaced returns from `least` to `most`, and how a model's outputs weight them.

    The outputs are the first atom's logit for each action, then the second's, and so on. So an
    action mask, which applies to the first outputs, still shows. With `dueling`, each atom's value
    comes last.
    """

    def __init__(self, count: int, least: float, most: float, actions: int, dueling: bool) -> None:
        self.support = np.linspace(least, most, count)
        self.num_outputs = count * (actions + dueling)
        self._count, self._actions, self._dueling = count, actions, dueling

    def log_probs(self, outputs: Tensor) -> Tensor:
        """Returns the log-probabilities of the atoms, as [rows, actions, atoms]."""
        size, legal = self._count * self._actions, self._legal(outputs)[:, None]
        logits = ops.reshape(outputs[:, :size], (-1, self._count, self._actions))
        logits = ops.where(legal, logits, 0.0)
        if self._dueling:
            mean = ops.sum_last(logits) / ops.maximum(ops.sum_last(ops.to_float(legal)), 1.0)
            logits = logits + (outputs[:, size:] - mean)[:, :, None]
        return ops.log_softmax(ops.transpose(logits, (0, 2, 1)))

    def _legal(self, outputs: Tensor) -> Tensor:
        return features.is_legal(outputs[:, : self._actions])

    def q_values(self, outputs: Tensor) -> Tensor:
        """Returns each action's mean return. An illegal action's is very low."""
        means = self.mean(ops.exp(self.log_probs(outputs)))
        return ops.where(self._legal(outputs), means, outputs[:, : self._actions])

    def mean(self, probs: Tensor) -> Tensor:
        return ops.sum_last(probs * ops.constant(probs, self.support))

    def of_actions(self, log_probs: Tensor, actions: Tensor) -> Tensor:
        """Returns the `log_probs` of one action for each row, as [rows, atoms]."""
        chosen = ops.one_hot(actions, self._actions)[:, None]
        return ops.sum_last(ops.transpose(log_probs, (0, 2, 1)) * chosen)

    def projected(self, probs: Tensor, rewards: Tensor, discounts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distribution of `rewards + discounts * atom`, shared among the nearest atoms.

        It also returns each row's mass that lay beyond the first or the last atom.
        """
        least, most = float(self.support[0]), float(self.support[-1])
        moved = rewards[:, None] + discounts[:, None] * ops.constant(probs, self.support)
        places = (ops.clip(moved, least, most) - least) * ((self._count - 1) / (most - least))
        distances = ops.abs(places[:, None] - ops.constant(probs, np.arange(self._count))[:, None])
        outside = ops.to_float(moved < least) + ops.to_float(moved > most)
        return ops.sum_last(probs[:, None] * ops.relu(1 - distances)), ops.sum_last(probs * outside)
