"""Four plans as one would have written them for RLlib 1.x, with our imports."""

from rollflow.batches import MultiAgentReplayBuffer
from rollflow.execution import (
    STEPS_TRAINED_COUNTER,
    ApplyGradients,
    AsyncGradients,
    BroadcastUpdateLearnerWeights,
    ConcatBatches,
    Concurrently,
    Dequeue,
    Enqueue,
    LearnerThread,
    MixInReplay,
    ParallelRollouts,
    Replay,
    SelectExperiences,
    StandardizeFields,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    TrainOneStep,
    UpdateKL,
    UpdateTargetNetwork,
    _get_shared_metrics,
)


def ppo(workers, config, **kwargs):
    trained = workers.local_worker().get_policies_to_train()
    steps = ParallelRollouts(workers, mode="bulk_sync").for_each(SelectExperiences(trained))
    steps = steps.combine(ConcatBatches(min_batch_size=config["train_batch_size"]))
    steps = steps.for_each(StandardizeFields(["advantages"]))
    epochs = {key: config[key] for key in ("num_sgd_iter", "sgd_minibatch_size")}
    infos = steps.for_each(TrainOneStep(workers, **epochs)).for_each(lambda pair: pair[1])
    return StandardMetricsReporting(infos.for_each(UpdateKL(workers)), workers, config)


def a3c(workers, config, **kwargs):
    applied = AsyncGradients(workers).for_each(ApplyGradients(workers, update_all=False))
    return StandardMetricsReporting(applied, workers, config)


def dqn(workers, config, **kwargs):
    buffer = MultiAgentReplayBuffer(
        num_shards=1,
        learning_starts=config["learning_starts"],
        buffer_size=config["buffer_size"],
        replay_batch_size=config["train_batch_size"],
    )

    def reprioritize(pair):
        drawn, info = pair
        indexes = {name: drawn.policy_batches[name].get("batch_indexes") for name in info}
        buffer.update_priorities({name: (indexes[name], info[name]["td_error"]) for name in info})
        return info

    filling = ParallelRollouts(workers).for_each(StoreToReplayBuffer(local_buffer=buffer))
    updating = Replay(local_buffer=buffer).for_each(TrainOneStep(workers)).for_each(reprioritize)
    updating = updating.for_each(UpdateTargetNetwork(workers, config["target_network_update_freq"]))
    both = Concurrently(
        [filling, updating], mode="round_robin", output_indexes=[1], round_robin_weights=[1, 1]
    )
    return StandardMetricsReporting(both, workers, config)


def impala(workers, config, **kwargs):
    thread = LearnerThread(workers.local_worker(), minibatch_buffer_size=1, learner_queue_size=2)
    thread.start()

    def count(learned):
        _get_shared_metrics().counters[STEPS_TRAINED_COUNTER] += learned[0]
        return learned

    feeding = (
        ParallelRollouts(workers, mode="async", num_async=2)
        .for_each(lambda batch: batch.decompress_if_needed())
        .for_each(MixInReplay(num_slots=0, replay_proportion=0))
        .flatten()
        .combine(ConcatBatches(min_batch_size=config["train_batch_size"]))
        .for_each(Enqueue(thread.inqueue))
        .zip_with_source_actor()
        .for_each(BroadcastUpdateLearnerWeights(thread, workers, broadcast_interval=1))
    )
    counting = Dequeue(thread.outqueue, check=thread.is_alive).for_each(count)
    both = Concurrently([feeding, counting], mode="async", output_indexes=[1])
    return StandardMetricsReporting(both, workers, config).for_each(thread.add_learner_metrics)
