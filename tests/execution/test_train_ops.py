from types import SimpleNamespace

import numpy as np
import pytest

from rollflow import ConfigError
from rollflow.execution import (
    ApplyGradients,
    AverageGradients,
    ComputeGradients,
    TrainOneStep,
    UpdateKL,
    UpdateTargetNetwork,
    do_minibatch_sgd,
    synchronous_parallel_sample,
    train_one_step,
)
from rollflow.testing import make_batch, make_multi_agent_batch, metrics_context, stand_in_workers


def each(workers, attribute):
    return workers.foreach_policy(lambda policy, _: getattr(policy, attribute))


def test_train_one_step_learns_counts_and_sends():
    workers, batch = stand_in_workers(2), make_batch(5)
    with metrics_context() as metrics:
        metrics.counters["num_steps_sampled"] = 50
        same, info = TrainOneStep(workers, num_sgd_iter=2, sgd_minibatch_size=2)(batch)
    assert same is batch
    assert info == {
        "default_policy": {"learner_stats": {"total_loss": 0, "kl": 0}, "custom_metrics": {}}
    }
    assert [b.count for b in workers.local_worker().get_policy().learned] == [2, 2, 1] * 2
    assert (each(workers, "w"), each(workers, "global_timestep")) == ([6] * 3, [50] * 3)
    assert (metrics.counters["num_steps_trained"], metrics.info["learner"]) == (5, info)
    assert metrics.timers.keys() == {"load", "learn", "update"}


def test_train_one_step_can_keep_its_weights_to_itself():
    workers = stand_in_workers(1)
    TrainOneStep(workers, sync_weights=False)(make_batch())
    assert each(workers, "w") == [1, 0]


def test_train_one_step_trains_only_its_policies_and_keeps_the_others_info():
    workers, batch = stand_in_workers(policy_ids="abc"), make_multi_agent_batch(a=2, b=3, c=4)
    workers.local_worker().policies_to_train = ["b"]
    with metrics_context() as metrics:
        TrainOneStep(workers, ["a"])(batch)
        TrainOneStep(workers)(batch)
    assert each(workers, "w") == [1, 1, 0]
    assert list(metrics.info["learner"]) == ["a", "b"]
    assert metrics.counters["num_agent_steps_trained"] == 5
    with pytest.raises(ConfigError, match="Unknown policy 'd'"):
        TrainOneStep(workers, ["d"])


def test_the_functions_for_loops():
    workers = stand_in_workers()
    local = workers.local_worker()
    do_minibatch_sgd(make_batch(advantages=[1, 3]), local.policy_map, local, 1, 0, ["advantages"])
    assert local.get_policy().learned[0]["advantages"].tolist() == [-1, 1]
    info = train_one_step(
        SimpleNamespace(workers=workers, config={"num_sgd_iter": 3}), make_batch()
    )
    assert (list(info), each(workers, "w")) == (["default_policy"], [4])


def test_compute_gradients_changes_nothing():
    workers = stand_in_workers()
    assert ComputeGradients(workers)(make_batch(rewards=[1, 2])) == (
        {"default_policy": {"w": 1.5}},
        2,
    )
    assert each(workers, "w") == [0]


def test_average_gradients_weights_by_count():
    first, second = np.array([0.0, 4]), np.array([4.0, 0])
    [mean, unused], count = AverageGradients()([([first, None], 1), ([second, None], 3)])
    assert (mean.tolist(), unused, count) == ([3, 1], None, 4)
    assert first.tolist() == [0, 4]
    by_policy = [({"a": {"w": 2.0}, "b": {"w": 5.0}}, 1), ({"a": {"w": 4.0}}, 1)]
    assert AverageGradients()(by_policy) == ({"a": {"w": 3}, "b": {"w": 5}}, 2)


@pytest.mark.parametrize(("update_all", "expected"), [(True, [-2, -2, -2]), (False, [-2, 0, -2])])
def test_apply_gradients_updates_all_or_the_sender(update_all, expected):
    workers = stand_in_workers(2)
    with metrics_context() as metrics:
        metrics.current_actor = workers.remote_workers()[1]
        assert (
            ApplyGradients(workers, update_all=update_all)(({"default_policy": {"w": 2}}, 9))
            is None
        )
    assert (each(workers, "w"), metrics.counters["num_steps_trained"]) == (expected, 9)


def test_apply_gradients_refuses_before_it_changes_anything():
    workers = stand_in_workers(1)
    with pytest.raises(ValueError, match="which worker"):
        ApplyGradients(workers, update_all=False)(({"default_policy": {"w": 2}}, 9))
    with pytest.raises(TypeError, match=r"Wanted \(gradients, count\)"):
        ApplyGradients(workers)(make_batch())
    assert each(workers, "w") == [0, 0]


@pytest.mark.parametrize("counter", ["num_steps_sampled", "num_steps_trained"])
def test_update_target_network_goes_by_its_counter(counter):
    workers, updates = stand_in_workers(), []
    update = UpdateTargetNetwork(workers, 10, by_steps_trained="trained" in counter)
    with metrics_context() as metrics:
        for metrics.counters[counter] in (9, 10, 19, 25):
            assert update("item") == "item"
            updates += each(workers, "target_updates")
    assert updates == [0, 1, 1, 2]
    assert metrics.counters["num_target_updates"] == 2


def test_update_kl_tells_each_policy_in_the_info():
    workers, info = stand_in_workers(policy_ids="ab"), {"b": {"learner_stats": {"kl": 0.3}}}
    assert UpdateKL(workers)(info) is info
    UpdateKL(workers)((make_batch(), info))
    assert each(workers, "kls") == [[], [0.3, 0.3]]
    with pytest.raises(TypeError, match="Wanted info"):
        UpdateKL(workers)(make_batch())


def test_a_scope_that_only_trains_still_sees_the_steps_sampled():
    workers = stand_in_workers()
    with metrics_context() as plan:
        plan.scope("store").counters["num_steps_sampled"] += 50
        with metrics_context(plan.scope("train")):
            UpdateTargetNetwork(workers, 10)(TrainOneStep(workers)(make_batch()))
    assert (each(workers, "global_timestep"), each(workers, "target_updates")) == ([50], [1])


def test_steps_add_up_in_a_loop_outside_any_plan():
    trainer = SimpleNamespace(workers=stand_in_workers(rows=6), config={})
    for _ in range(2):
        train_one_step(trainer, synchronous_parallel_sample(worker_set=trainer.workers))
    assert each(trainer.workers, "global_timestep") == [12]
