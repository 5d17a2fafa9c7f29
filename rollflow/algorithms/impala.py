"""IMPALA (Espeholt et al. 2018): workers sample while a thread learns, corrected by V-trace."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

from rollflow.core.settings import (
    Config,
    Count,
    CountOrZero,
    Section,
    Sections,
    Size,
    SmallCount,
    WorkerCount,
)
from rollflow.dataflow import LocalIterator
from rollflow.execution import (
    AggregatedRollouts,
    AsyncConfig,
    BroadcastUpdateLearnerWeights,
    ConcatBatches,
    Concurrently,
    CuriosityKey,
    Enqueue,
    LearnerThread,
    MultiGPULearnerThread,
    ParallelRollouts,
    SelectExperiences,
    StandardMetricsReporting,
    count_steps_by,
    train_batches,
)
from rollflow.policies import IMPALAPolicy, Policy
from rollflow.training.trainer import Trainer
from rollflow.workers import WorkerSet


class LearnerThreadConfig(Section):
    num_sgd_iter: Size = 1
    """Epochs over each batch."""
    sgd_minibatch_size: CountOrZero = 0
    """Rows per gradient step. 0 is the whole batch."""
    broadcast_interval: Count = 1
    """Fragments between snapshots of the learner's weights. With aggregators, batches."""
    num_aggregation_workers: WorkerCount = 0
    """Actors that join the workers' fragments into batches, in the driver's place."""
    learner_queue_size: Size = 2
    """Batches that may wait for the learner. Beyond that, sampling waits."""
    num_multi_gpu_tower_stacks: SmallCount = 2
    """With `num_gpus`: buffers on each device, so that one loads while another trains."""
    num_data_load_threads: SmallCount = 1
    """With `num_gpus`: threads that fill those buffers."""


def dataflow(
    workers: WorkerSet,
    config: Config,
    policies: Collection[str] | None = None,
    *,
    mix_in: Callable[[Any], list[Any]] | None = None,
) -> LocalIterator[Any]:
    """Returns IMPALA's plan without its reporting stage.

    It starts the learner thread, and gives each `info`. `mix_in`, such as a `MixInReplay`, turns
    each fragment into several.
    """
    config = IMPALATrainer.with_defaults(config)
    learner = _learner_thread(workers, config, policies)
    fragments = (
        _rollouts(workers, config, policies)
        .zip_with_source_actor()
        .for_each(BroadcastUpdateLearnerWeights(learner, workers, config["broadcast_interval"]))
        .for_each(lambda actor_and_batch: actor_and_batch[1])
    )
    fragments = fragments.combine(mix_in) if mix_in else fragments
    sampling = train_batches(fragments, workers, config, policies).for_each(
        Enqueue(learner.inqueue)
    )
    learner.start()
    return Concurrently([sampling, learner.results()], mode="async", output_indexes=[1])


def _rollouts(
    workers: WorkerSet, config: Config, policies: Collection[str] | None
) -> LocalIterator[Any]:
    """Returns fragments as they come or, with aggregators, whole batches."""
    in_flight = config["max_requests_in_flight_per_worker"]
    if not config["num_aggregation_workers"]:
        return ParallelRollouts(workers, mode="async", num_async=in_flight)
    fragments = AggregatedRollouts(workers, config["num_aggregation_workers"], num_async=in_flight)
    if policies is not None:  # Which ones are trained may change, and only the driver knows that.
        fragments = fragments.for_each(SelectExperiences(policies))
    batches = fragments.combine(ConcatBatches(config["train_batch_size"], count_steps_by(config)))
    return batches.gather_async(in_flight)


def _learner_thread(
    workers: WorkerSet, config: Config, policies: Collection[str] | None
) -> LearnerThread:
    keys = ["num_sgd_iter", "sgd_minibatch_size", "learner_queue_size"]
    if config["num_gpus"]:
        keys += ["num_gpus", "_fake_gpus", "num_multi_gpu_tower_stacks", "num_data_load_threads"]
    kind = MultiGPULearnerThread if config["num_gpus"] else LearnerThread
    return kind(workers.local_worker(), policies=policies, **{key: config[key] for key in keys})


class IMPALATrainer(Trainer):
    """Trains IMPALA, an asynchronous actor-critic that corrects for policy lag with V-trace.

    It takes any action space. In its plan, workers sample without waiting, while a thread takes one
    gradient step on each batch of their fragments.
    """

    default_policy: ClassVar[type[Policy]] = IMPALAPolicy
    config_sections: ClassVar[Sections] = (AsyncConfig, LearnerThreadConfig, CuriosityKey)
    default_config: ClassVar[Config] = {
        "num_workers": 2,
        "rollout_fragment_length": 16,
        "train_batch_size": 256,
        "timesteps_per_iteration": 4096,
        "entropy_coeff": 0.01,
        "lr": 2e-3,
    }

    @staticmethod
    def execution_plan(workers: WorkerSet, config: Config) -> LocalIterator[dict[str, Any]]:
        """Returns the results of `dataflow`."""
        return StandardMetricsReporting(dataflow(workers, config), workers, config)


__all__ = ["IMPALATrainer", "dataflow"]
