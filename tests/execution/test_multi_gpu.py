import numpy as np
import pytest

from rollflow import ConfigError
from rollflow.execution import (
    LearnerInfoBuilder,
    MultiGPUTrainOneStep,
    TrainOneStep,
    TrainTFMultiGPU,
    all_tower_reduce,
)
from rollflow.testing import make_batch, make_multi_agent_batch, metrics_context, stand_in_workers
from rollflow.workers import WorkerSet
from tests.helpers import FRAMEWORKS, flat, make_worker, relative_error

SIZES = {"sgd_minibatch_size": 4, "num_sgd_iter": 2, "num_gpus": 2, "_fake_gpus": True}


def test_it_trains_each_trained_policy_on_every_row_and_sends_the_weights():
    workers = stand_in_workers(2, policy_ids=["a", "b", "frozen"])
    local = workers.local_worker()
    local.policies_to_train = ["a", "b"]
    batch = make_multi_agent_batch(a=10, b=5, frozen=7)
    with metrics_context() as metrics:
        returned, info = MultiGPUTrainOneStep(workers, **SIZES)(batch)
    assert returned is batch and list(info) == ["a", "b"]
    sizes = {name: [b.count for b in p.learned] for name, p in local.policy_map.items()}
    assert sizes == {"a": [4, 4, 2] * 2, "b": [4, 1] * 2, "frozen": []}
    assert [worker.get_policy("a").w for worker in workers.remote_workers()] == [6, 6]
    assert metrics.counters["num_agent_steps_trained"] == 15
    assert {name: timer.count for name, timer in metrics.timers.items()} == dict.fromkeys(
        ["load", "learn", "update"], 1
    )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_on_a_compressed_batch_it_does_what_train_one_step_does(framework):
    one, many = (make_worker(framework=framework, length=11) for _ in range(2))
    batch, start = one.sample(), flat(one.get_policy().get_weights())
    TrainOneStep(WorkerSet(one), None, 2, 4)(batch)
    compressed = batch.copy()
    compressed.compress()
    MultiGPUTrainOneStep(WorkerSet(many), **SIZES)(compressed)
    assert many.get_policy().placement.towers == 2
    assert relative_error(*(flat(w.get_policy().get_weights()) - start for w in (many, one))) < 1e-4


def test_the_older_name_takes_its_keywords_and_shuffling_can_be_turned_off():
    workers = stand_in_workers()
    older = {"rollout_fragment_length": 6, "num_envs_per_worker": 1, "train_batch_size": 6}
    train = TrainTFMultiGPU(
        workers=workers, shuffle_sequences=False, framework="tf", **older, **SIZES
    )
    train(make_batch(6))
    seen = [batch["obs"][:, 0].tolist() for batch in workers.local_worker().get_policy().learned]
    assert seen == [[0, 1, 2, 3], [4, 5]] * 2


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({}, {"num_gpus": 64, "_fake_gpus": False, "sgd_minibatch_size": 64}, "64 GPUs, but"),
        ({}, {"num_gpus": 5}, "is 4, which leaves some of the 5 towers without a row"),
        ({}, {"num_gpus": -1}, "whole number"),
        ({}, {"num_gpus": None}, "whole number"),
        ({"num_gpus": 3, "_fake_gpus": True}, {}, "2 fake GPUs, but the policy .* 3 fake GPUs"),
    ],
)
def test_devices_that_cannot_work_are_refused_when_the_plan_is_built(config, changes, message):
    worker = make_worker(**config)
    with pytest.raises(ConfigError, match=message):
        MultiGPUTrainOneStep(WorkerSet(worker), **SIZES | changes)
    assert worker.learn_on_batch(worker.sample())["default_policy"]["learner_stats"]["entropy"] > 0


def test_all_tower_reduce():
    assert all_tower_reduce("loss", 1.0, np.nan, None, 4.0, rows=[2, 9, 9, 1]) == 2
    assert all_tower_reduce(("learner_stats", "min_q"), 3, np.array([2, 8]), np.nan) == 2
    assert all_tower_reduce(("max_q",), 3, np.array([2, 8])) == 8
    assert all_tower_reduce("td_error", np.array([3, 1]), np.array([2])).tolist() == [3, 1, 2]
    assert np.isnan(all_tower_reduce("loss", np.nan, np.nan))
    assert all_tower_reduce("loss", None, None) is None
    with pytest.raises(ValueError, match="2 towers' values, but rows for 1"):
        all_tower_reduce("loss", 1, 2, rows=[1])


def test_the_builder_reduces_over_towers_and_then_over_updates():
    def tower(loss, errors):
        statistics = {"loss": loss, "max_loss": loss}
        return {"learner_stats": statistics, "custom_metrics": {"one": 1}, "td_error": errors}

    builder = LearnerInfoBuilder(num_devices=2)
    towers = {"tower_0": tower(1, [1, 2, 3]), "tower_1": tower(5, [4])}
    builder.add_learn_on_batch_results(towers, "a", rows=[3, 1])
    builder.add_learn_on_batch_results_multi_agent({"a": tower(7, [5]), "b": {"loss": 9}})
    info = builder.finalize()
    assert info["a"].pop("td_error").tolist() == [1, 2, 3, 4, 5]
    assert info == {
        "a": {"learner_stats": {"loss": 3, "max_loss": 7}, "custom_metrics": {"one": 1}},
        "b": {"learner_stats": {"loss": 9}, "custom_metrics": {}},
    }
    with pytest.raises(ValueError, match="tower_2 is beyond num_devices"):
        builder.add_learn_on_batch_results({"tower_2": {}})
