"""Calling a loss that was written for RLlib 1.x, which returns no statistics."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from rollflow.batches import SampleBatch
from rollflow.learning.hyper import is_pure, pure
from rollflow.learning.sequences import SequenceModel
from rollflow.rllib.networks.base import InputDict
from rollflow.tensors import ops
from rollflow.tensors.ops import Tensor

Loss = Callable[..., Any]


class TrainBatch(InputDict):
    """A minibatch as a loss gets it. It has no padding, so each row counts as one sequence."""

    is_training = True

    def __missing__(self, name: str) -> Any:
        if name == SampleBatch.SEQ_LENS:
            return ops.to_int(0 * self[SampleBatch.REWARDS] + 1)
        return self.maps[-1][name]


class _OnSequences:
    """Runs a model with a memory on its minibatch's sequences, whatever it is given."""

    def __init__(self, model: SequenceModel, batch: Any) -> None:
        vars(self).update(_model=model, _batch=batch)

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self._model(self._batch)

    from_batch = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def for_the_learner(loss: Loss) -> Loss:
    """Wraps a policy's `loss`. Only the learner's own call gets the model's `custom_loss`."""

    @functools.wraps(loss)
    def wrapper(policy: Any, model: Any, dist_class: Any, train_batch: Any) -> Tensor:
        if isinstance(train_batch, TrainBatch):
            return loss(policy, model, dist_class, train_batch)
        batch = TrainBatch({}, train_batch)
        if isinstance(model, SequenceModel):
            model = _OnSequences(model, train_batch)
            batch[SampleBatch.SEQ_LENS] = batch.__missing__(SampleBatch.SEQ_LENS)
        policy.train_batch, policy.loss_statistics = batch, {}
        total: Any = loss(policy, model, dist_class, batch)
        if own := policy.model_with_a_loss():
            is_listed = policy.config["framework"] == "torch" and not isinstance(total, list)
            total = own.custom_loss([total] if is_listed else total, batch)
        if isinstance(total, list | tuple):
            total = functools.reduce(operator.add, total)
        # TensorFlow's gradient is that of the sum, so RLlib took losses of any shape.
        return total if not total.shape else ops.sum_last(ops.reshape(total, (-1,)))

    return pure(wrapper) if is_pure(loss) else wrapper


def with_statistics(loss: Loss) -> Loss:
    """Turns one of Rollflow's losses into one that leaves its statistics with the policy."""

    @pure
    def scalar_loss(policy: Any, model: Any, dist_class: Any, train_batch: Any) -> Tensor:
        if isinstance(model, _OnSequences):
            model, train_batch = vars(model).values()
        total, policy.loss_statistics = loss(policy, model, dist_class, train_batch)
        return total

    return scalar_loss
