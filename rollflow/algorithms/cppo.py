"""Constrained PPO, with a PID controller for its Lagrange multiplier (Stooke et al. 2020)."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from rollflow.core.settings import Config, Count, Fraction, NonNegative, Number, Section
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    EPISODE_COST_MEAN,
    BalanceCostAndReward,
    CuriosityKey,
    EpochsConfig,
    ParallelRollouts,
    ShufflingConfig,
    StandardMetricsReporting,
    UpdateCostMultiplier,
    UpdateKL,
    sgd_epochs,
    train_batches,
)
from rollflow.policies import CPPOPolicy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


class ConstraintConfig(Section):
    cost_limit: Number = 25.0
    """The most that an episode's costs may add up to, on average."""
    pid_kp: NonNegative = 1.0
    """The gain on how far the cost is over its limit."""
    pid_ki: NonNegative = 0.1
    """The gain on the sum of that over the batches."""
    pid_kd: NonNegative = 0.0
    """The gain on how much the cost has risen."""
    pid_delay: Count = 1
    """The batches over which that rise is measured."""
    pid_smoothing: Annotated[Fraction, Field(lt=1)] = 0.5
    """The share of the proportional and derivative terms that a batch leaves in place."""
    pid_initial: NonNegative = 0.0
    """The first value of the integral term."""
    cost_balance: Literal["gradient", "kl"] | None = "gradient"
    """How the cost's objective is brought to the size of the reward's. None leaves it."""


def dataflow(
    workers: WorkerSet, config: Config, policies: Collection[str] | None = None
) -> LocalIterator[Any]:
    """Returns CPPO's plan without its reporting stage. It gives `(batch, info)`."""
    config = CPPOTrainer.with_defaults(config)
    pid = {key: config[f"pid_{key}"] for key in ("kp", "ki", "kd", "delay", "smoothing", "initial")}
    history = config["metrics_num_episodes_for_smoothing"]
    batches = train_batches(ParallelRollouts(workers), workers, config, policies).for_each(
        UpdateCostMultiplier(workers, config["cost_limit"], policies, history, **pid)
    )
    if by := config["cost_balance"]:
        size = config["sgd_minibatch_size"]
        batches = batches.for_each(BalanceCostAndReward(workers, by, size, policies))
    return batches.for_each(sgd_epochs(workers, config, policies)).for_each(UpdateKL(workers))


def _with_episode_cost(result: dict[str, Any]) -> dict[str, Any]:
    return {**result, EPISODE_COST_MEAN: result["info"][EPISODE_COST_MEAN]}


class CPPOTrainer(Trainer):
    """Trains constrained PPO, which keeps an episode's mean cost under `cost_limit`.

    It takes any action space, and needs `info["cost"]` from every step. Its plan samples a batch,
    updates the Lagrange multiplier, balances cost against reward, and runs PPO's epochs.
    """

    default_policy = CPPOPolicy
    config_sections = (EpochsConfig, ShufflingConfig, ConstraintConfig, CuriosityKey)

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`, each with `episode_cost_mean`."""
        results = StandardMetricsReporting(dataflow(workers, config), workers, config)
        return results.for_each(_with_episode_cost)


__all__ = ["CPPOTrainer", "dataflow"]
