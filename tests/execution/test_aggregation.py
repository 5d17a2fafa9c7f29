import os
import signal
import time

import numpy as np
import pytest
import ray

from rollflow import ConfigError, WorkerFailedError
from rollflow.algorithms import APPOTrainer, IMPALATrainer
from rollflow.envs import CountingEnv
from rollflow.execution import AggregatedRollouts, ConcatBatches, StandardMetricsReporting
from rollflow.testing import stand_in_workers
from rollflow.workers import WorkerSet
from tests.helpers import assert_same
from tests.workers.test_failures import Fickle, Telling, counting, pids_by_index

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture
def start(tmp_path):
    started = []

    def start(count=2, **config):
        config["env_config"] = {"orders": tmp_path / "orders"}
        arguments = {"env_creator": Fickle, "policy_spec": Telling, "rollout_fragment_length": 6}
        started.append(WorkerSet.start(count, **arguments, policy_config=config))
        return started[-1], tmp_path / "orders"

    yield start
    for workers in started:
        workers.stop()


def with_pid(batch):
    batch["pid"] = np.full(batch.count, os.getpid())
    return batch


def batches(workers, aggregators=1):
    joined = AggregatedRollouts(workers, aggregators).combine(ConcatBatches(24))
    return joined.for_each(with_pid).gather_async()


def until(plan, condition):
    deadline = time.monotonic() + 120
    while not condition(batch := next(plan)):
        assert time.monotonic() < deadline
    return batch


def living(kind):
    actors = ray._private.state.actors().values()
    return sum(one["ActorClassName"].endswith(kind) and one["State"] != "DEAD" for one in actors)


def test_the_driver_gets_whole_batches_and_every_step_and_episode_is_counted(start):
    workers, _ = start(3)
    seen = []
    plan = batches(workers, 2).for_each(seen.append)
    reports = StandardMetricsReporting(plan, workers, {"timesteps_per_iteration": 240})
    results = reports.take(5)
    # One aggregator may still be starting.
    results.append(until(reports, lambda _: len({batch["pid"][0] for batch in seen}) > 1))
    assert {batch.count for batch in seen} == {24}
    pids = {pid for batch in seen for pid in batch["pid"]}
    assert len(pids - {os.getpid(), *pids_by_index(workers).values()}) == 2
    rows = np.concatenate([[batch["eps_id"], batch["obs"][:, 1]] for batch in seen], axis=1)
    assert len(np.unique(rows, axis=1).T) == 24 * len(seen) == results[-1]["timesteps_total"]
    assert results[-1]["episodes_total"] == sum(batch["dones"].sum() for batch in seen)
    assert {index for batch in seen for index in batch["worker_index"]} == {1, 2, 3}


def test_weights_reach_the_workers_in_order_whichever_way_they_go(start):
    workers, _ = start()
    policy, latest = workers.local_worker().get_policy(), {1: 0, 2: 0}

    def learn(actor_and_batch):
        policy.w += 1
        workers.sync_weights(to=[actor_and_batch[0]])
        if policy.w % 7 == 0:  # This goes straight to the workers, and passes what is on its way.
            assert workers.foreach_policy(lambda own, _: own.w) == [policy.w] * 3
        return actor_and_batch[1]

    for batch in batches(workers).zip_with_source_actor().for_each(learn).take(200):
        for index, w in zip(batch["worker_index"], batch["w"], strict=True):
            assert w >= latest[index]
            latest[index] = w
    assert min(latest.values()) > 150


def test_a_restored_plan_gets_nothing_that_was_asked_for_before(start):
    workers, _ = start()
    plan, policy = batches(workers), workers.local_worker().get_policy()
    next(plan)
    state = plan.get_state()
    for policy.w in (1, 2):
        next(plan)
        workers.sync_weights()
        plan.set_state(state)
        assert set(next(plan)["w"]) == {policy.w}


def test_a_worker_or_an_aggregator_that_fails_comes_back(start, caplog):
    workers, orders = start(recreate_failed_workers=True, worker_timeout_s=10)
    plan, policy = batches(workers), workers.local_worker().get_policy()
    until(plan, lambda batch: 2 in batch["worker_index"])
    for life, order in enumerate(["die", "hang", "raise"], start=1):
        policy.w = life  # Never synced, so only being brought back can give it this.
        orders.write_text(f"{order} once")
        batch = until(plan, lambda batch, life=life: life in batch["w"])
        assert set(batch["worker_index"][batch["w"] == life]) == {2}
    os.kill(killed := batch["pid"][0], signal.SIGKILL)
    for index in (1, 2):
        until(plan, lambda b, index=index: b["pid"][0] != killed and index in b["worker_index"])
    said = [record.message for record in caplog.records if record.name == "rollflow"]
    assert [message.split(":")[0] for message in said] == [
        *(f"Worker 2 {what}" for what in ("died", "hung", "raised while sampling")),
        "Aggregator 1 died",
    ]


def test_otherwise_the_error_names_what_failed(start):
    workers, orders = start()
    plan = batches(workers, 2)
    pid = until(plan, lambda batch: 1 in batch["worker_index"])["pid"][0]
    orders.write_text("raise once")
    with pytest.raises(OSError, match="the simulator is on fire"):
        until(plan, lambda _: False)
    os.kill(pid, signal.SIGKILL)
    with workers.skipping_unresponsive():
        assert plan.get_state()["stages"]
    with pytest.raises(WorkerFailedError, match="Aggregator 1 died.*'recreate_failed_workers'"):
        until(plan, lambda _: False)


def test_aggregators_without_workers_are_refused(start):
    with pytest.raises(ConfigError, match="Each of 1 aggregators needs a remote worker"):
        AggregatedRollouts(stand_in_workers(2), 1)
    with pytest.raises(ConfigError, match="Each of 3 aggregators.*there are 0"):
        IMPALATrainer({"num_workers": 0, "num_aggregation_workers": 3}, CountingEnv)


@pytest.mark.parametrize("trainer_class", [IMPALATrainer, APPOTrainer])
def test_a_trainer_with_aggregators_learns_resumes_changes_and_leaves_none(trainer_class, tmp_path):
    config = {"env": "CartPole-v1", "seed": 0, "num_aggregation_workers": 1}
    config["observation_filter"] = "MeanStdFilter"
    with counting(trainer_class)(config) as trainer:
        results = [trainer.train() for _ in range(8)]
        assert max(result["episode_reward_mean"] for result in results) > 40
        assert 0 < results[-1]["info"]["policy_lag"] < 20
        assert (trainer.get_policy().rows[1:] > 0).all()
        saved, weights = trainer.save(tmp_path), trainer.get_weights()
        filtered = trainer.workers.foreach_policy(lambda p, _: p.normalizers.moments["obs"].rows)
        sampled = results[-1]["timesteps_total"]
        assert 0.9 * sampled < min(filtered) <= max(filtered) < 1.1 * sampled
        trainer.train()
        trainer.restore(saved)
        assert_same(trainer.get_weights(), weights)
        trainer.reset_config({"num_aggregation_workers": 2})
        assert sampled < trainer.train()["timesteps_total"] < sampled + 6000
        trainer.reset_config({"num_aggregation_workers": 0})
        assert trainer.train()["episodes_this_iter"] > 0
        assert living("Aggregator") == 0
