"""From a policy's loss, or its objectives, to the learner that steps them."""

import functools
from collections.abc import Callable
from typing import Any

from rollflow.core.errors import ConfigError, describe, suggest
from rollflow.learning.hyper import is_pure
from rollflow.learning.learner import Learner
from rollflow.learning.objectives import Learners, Objective, check_prefixes, selectors
from rollflow.learning.sequences import SequenceModel
from rollflow.learning.statistics import LossAndStatistics, flat_statistics
from rollflow.learning.weight_groups import check_groups


def run_loss(policy: Any, objective: Objective, train_batch: Any) -> LossAndStatistics:
    """Returns an objective's checked loss on a minibatch of tensors, with all its statistics."""
    model = policy.model
    model = SequenceModel(model, train_batch) if policy.model_runner.recurrence else model
    loss = objective.loss if objective.name else policy.loss
    result = loss(model, policy.dist_class, train_batch)
    total, statistics = result if isinstance(result, tuple) else (result, {})
    if (shape := getattr(total, "shape", None)) is None or len(shape):
        got = describe(total) if shape is None else f"shape {tuple(shape)}"
        raise TypeError(f"{_owner(policy, objective)}'s loss must be a scalar tensor, not {got}.")
    return total, flat_statistics({"total_loss": total, **statistics, **policy.stats(train_batch)})


def _owner(policy: Any, objective: Objective) -> str:
    return type(policy).__name__ + (f"'s {objective.name}" if objective.name else "")


def objectives_of(policy: Any) -> list[Objective]:
    """Returns a policy's objectives or, if it has none, one without a name for its `loss`."""
    objectives, optimizer = list(policy.objectives()), policy.make_optimizer()
    if not objectives:
        return [Objective("", policy.loss, optimizer=optimizer)]
    if optimizer is not None:
        raise ConfigError("Each objective has its own optimizer, so leave out make_optimizer.")
    for one in objectives:
        if not (isinstance(one, Objective) and one.name and callable(one.loss)):
            raise ConfigError(f"objectives() must give Objective(name, loss), not {describe(one)}.")
        if one.lr not in (rates := [*policy.hyper, *policy.hyper_keys]):
            hint = suggest(one.lr, rates)
            raise ConfigError(f"The {one.name}'s rate, {one.lr!r}, is not in hyper_keys. {hint}")
    return objectives


def why_untraceable(policy: Any, objective: Objective) -> str | None:
    """Returns the reason why an objective must not be compiled, or None."""
    for hook in (objective.loss, policy.stats):
        if not is_pure(hook):
            name = getattr(hook, "__name__", "loss")
            return f"{type(policy).__name__}'s {name} is not marked @pure"
    return policy.buffers.attributes.untraceable if policy.buffers else None


def _is_trained(selects: Callable[[str], bool], frozen: tuple[str, ...], name: str) -> bool:
    return selects(name) and not name.startswith(frozen)


def make_learner(
    policy: Any, objectives: list[Objective], hyper_now: Callable[[], Any], late_columns: Any
) -> Learner | Learners:
    """Returns what trains the policy's model on these objectives."""
    backend, config, recurrence = policy.backend, policy.config, policy.model_runner.recurrence
    groups, weights = policy.weight_groups(), list(backend.weights.shapes(policy.model))
    has_own_optimizer = any(one.optimizer is not None for one in objectives)
    check_groups(groups, weights, policy.hyper, has_own_optimizer)
    learners, frozen = {}, tuple(config["frozen_weights"])
    check_prefixes(frozen, weights, "'frozen_weights' has")
    for one, selects in zip(objectives, selectors(objectives, weights), strict=True):
        trains = functools.partial(_is_trained, selects, frozen)
        if frozen and not any(map(trains, weights)):
            raise ConfigError(f"'frozen_weights' leaves {_owner(policy, one)} nothing to train.")
        loss = functools.partial(run_loss, policy, one), why_untraceable(policy, one)
        stepping = one.optimizer, groups, trains, one.lr if one.lr in policy.hyper else "lr"
        updater = backend.make_updater(policy.model, *loss, policy.hyper, config, *stepping)
        normalize, states = policy.normalizers.normalize, recurrence.num_states if recurrence else 0
        learner = Learner(updater, _owner(policy, one), config, hyper_now, normalize, states)
        learners[one.name], learner.late_columns = learner, late_columns
    return learners[""] if "" in learners else Learners(learners)
