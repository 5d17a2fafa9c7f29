import numpy as np
import pytest

from rollflow import ConfigError, SampleBatch
from rollflow.execution import (
    AsyncGradients,
    ComputeAdvantages,
    ConcatBatches,
    ParallelRollouts,
    SelectExperiences,
    StandardizeFields,
    synchronous_parallel_sample,
)
from rollflow.testing import make_batch, make_multi_agent_batch, metrics_context, stand_in_workers


@pytest.mark.parametrize(
    ("num_remote", "mode", "origins"),
    [
        (0, "bulk_sync", [[0], [0]]),
        (0, "async", [[0], [0]]),
        (0, "raw", [[0], [0]]),
        (2, "bulk_sync", [[1, 2], [1, 2]]),
        (2, "async", [[1], [2]]),
        (2, "raw", [[1], [2]]),
    ],
)
def test_parallel_rollouts_samples_and_counts_in_every_mode(num_remote, mode, origins):
    rollouts = ParallelRollouts(stand_in_workers(num_remote, rows=1), mode=mode)
    rollouts = rollouts.gather_sync() if mode == "raw" else rollouts
    assert [batch["worker_index"].tolist() for batch in rollouts.take(2)] == origins
    counters = rollouts.shared_metrics.get().counters
    assert counters["num_steps_sampled"] == counters["num_agent_steps_sampled"] == np.size(origins)


def test_synchronous_parallel_sample_takes_whole_rounds():
    with metrics_context() as metrics:
        batch = synchronous_parallel_sample(worker_set=stand_in_workers(2, rows=3), max_env_steps=7)
    assert batch.count == metrics.counters["num_steps_sampled"] == 12


def test_async_gradients_come_from_each_worker_in_turn():
    workers = stand_in_workers(2, batches=[make_batch(rewards=[1, 3])])
    workers.remote_workers()[1].get_policy().statistics = {"total_loss": 7}
    gradients = AsyncGradients(workers)
    assert gradients.take(2) == [({"default_policy": {"w": 2}}, 2)] * 2
    metrics = gradients.shared_metrics.get()
    assert metrics.info["learner"]["default_policy"]["learner_stats"] == {"total_loss": 7}
    assert (metrics.counters["num_steps_sampled"], metrics.timers["grad_wait"].count) == (4, 2)


def test_concat_batches_holds_rows_until_it_has_enough():
    concat = ConcatBatches(min_batch_size=3)
    with metrics_context() as metrics:
        assert concat(SampleBatch({"rewards": [1, 2]})) == []
        [batch] = concat(SampleBatch({"rewards": [3, 4]}))
        assert concat(SampleBatch({"rewards": [5]})) == []
    assert batch["rewards"].tolist() == [1, 2, 3, 4]
    assert metrics.timers["sample"].count == 1


def test_concat_batches_can_count_agent_steps():
    batch = make_multi_agent_batch(a=2, b=2)
    assert ConcatBatches(4)(batch) == []
    assert len(ConcatBatches(4, count_steps_by="agent_steps")(batch)) == 1


def test_select_experiences_by_name_or_by_what_is_trained():
    worker = stand_in_workers(policy_ids=["a", "b"]).local_worker()
    worker.policies_to_train = ["b"]
    batch, single = make_multi_agent_batch(a=3, b=2), make_batch(2)
    assert list(SelectExperiences(["a"])(batch).policy_batches) == ["a"]
    trained = SelectExperiences(local_worker=worker)(batch)
    assert (list(trained.policy_batches), trained.count) == (["b"], 3)
    assert SelectExperiences(["default_policy"])(single) is single
    assert SelectExperiences(["a"])(single).agent_steps() == 0


def test_standardize_fields_works_per_policy_on_a_copy():
    batch = make_multi_agent_batch(
        a=SampleBatch(x=[1, 3]), b=SampleBatch(x=[5, 5]), c=SampleBatch(x=[0, 2e-6])
    )
    result = StandardizeFields(["x"])(batch)
    assert [result[name]["x"].tolist() for name in "abc"] == [[-1, 1], [0, 0], [-1, 1]]
    assert result["a"]["x"].dtype == np.float32
    assert batch["a"]["x"].tolist() == [1, 3]


def test_compute_advantages_for_a_second_critic():
    batch = make_batch(
        costs=[1, 2], cost_preds=[1.0, 1.0], next_cost_preds=[1, 4], truncateds=[0, 1]
    )
    result = ComputeAdvantages(0.5, 1, rewards="costs", values="cost_preds", out="cost_advantages")(
        batch
    )
    assert result["cost_value_targets"].tolist() == [3, 4]
    assert result["cost_advantages"].tolist() == [2, 3]
    assert ComputeAdvantages(0.5, 1)(make_batch(2))["value_targets"].tolist() == [1.5, 1]


@pytest.mark.parametrize(
    "operator",
    [ConcatBatches(1), SelectExperiences(["a"]), StandardizeFields(["x"]), ComputeAdvantages(1, 1)],
)
def test_an_operator_says_what_it_got_and_wanted(operator):
    with pytest.raises(TypeError, match="Wanted a SampleBatch.*got tuple"):
        operator((make_batch(), {}))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ParallelRollouts(stand_in_workers(), mode="bulk"), "bulk_sync"),
        (lambda: ParallelRollouts(stand_in_workers(), num_async=2), "mode='async'"),
        (lambda: ConcatBatches(0), "min_batch_size"),
        (lambda: StandardizeFields("advantages"), r"\['advantages'\]"),
        (lambda: SelectExperiences(), "needs policy_ids"),
        (lambda: ComputeAdvantages(2, 1), "gamma"),
    ],
)
def test_bad_arguments_are_refused_when_the_plan_is_built(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_each_stand_in_worker_has_its_own_copy_of_an_operator():
    raw = ParallelRollouts(stand_in_workers(2, rows=1), mode="raw")
    assert raw.for_each(ConcatBatches(2)).gather_sync().take(2) == [[], []]


def test_a_loop_can_sample_by_agent_steps_and_keep_the_fragments_apart():
    workers = stand_in_workers(rows=3, policy_ids=["a", "b"])
    fragments = synchronous_parallel_sample(worker_set=workers, max_agent_steps=13, concat=False)
    assert [fragment.agent_steps() for fragment in fragments] == [6, 6, 6]
