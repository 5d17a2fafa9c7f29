import os
import time

import gymnasium
import numpy as np
import psutil
import pytest

from rollflow import ConfigError, NonFiniteError, register_env
from rollflow.algorithms import PPOTrainer
from rollflow.dataflow import from_actors
from rollflow.envs import CountingEnv
from rollflow.execution import (
    ApplyGradients,
    AsyncGradients,
    ParallelRollouts,
    StandardMetricsReporting,
    TrainOneStep,
)
from rollflow.policies import PPOPolicy, register_model
from rollflow.workers import RolloutWorker, WorkerSet
from tests.helpers import assert_same
from tests.policies.test_models import Small

pytestmark = pytest.mark.usefixtures("ray_cluster")
ARGUMENTS = {"env_creator": "CartPole-v1", "policy_spec": PPOPolicy, "rollout_fragment_length": 20}


@pytest.fixture(scope="module")
def workers():
    # Wide enough for the weights to go through the object store.
    config = {"observation_filter": "MeanStdFilter", "model": {"fcnet_hiddens": [128, 128]}}
    workers = WorkerSet.start(2, **ARGUMENTS, policy_config=config)
    yield workers
    workers.stop()


@pytest.mark.slow
def test_after_each_sync_every_worker_acts_on_the_new_version(workers):
    policy = workers.local_worker().get_policy()
    rollouts, train = ParallelRollouts(workers), TrainOneStep(workers)
    for batch in (next(rollouts) for _ in range(5)):
        assert batch["worker_index"].tolist() == [1] * 20 + [2] * 20
        assert set(batch["weights_version"]) == {policy.weights_version}
        np.testing.assert_allclose(
            batch["vf_preds"], policy.compute_values(batch["obs"]), atol=1e-5
        )
        train(batch)
    assert policy.weights_version >= 5
    assert policy.get_weights()["normalizer.obs.rows"] >= 200
    for weights in workers.foreach_policy(lambda policy, _: policy.get_weights()):
        assert_same(weights, policy.get_weights())


def test_asynchronous_gradients_update_only_their_sender(workers):
    plan = AsyncGradients(workers).for_each(ApplyGradients(workers, update_all=False))
    plan.take(6)
    local, *remote = workers.foreach_policy(lambda policy, _: policy.weights_version)
    assert local == max(remote) > min(remote)
    counters = plan.shared_metrics.get().counters
    assert counters["num_steps_sampled"] == counters["num_steps_trained"] == 120


def test_actors_stream_their_samples_with_distinct_episodes(workers):
    first, second = next(from_actors(workers.remote_workers()).batch_across_shards())
    assert not set(first["eps_id"]) & set(second["eps_id"])
    assert not np.array_equal(first["obs"], second["obs"])
    assert next(ParallelRollouts(workers, mode="async", num_async=2)).count == 20


def test_workers_made_by_hand_join_a_set_and_stopping_ends_them():
    remote = RolloutWorker.as_remote().remote(**ARGUMENTS, worker_index=1)
    workers = WorkerSet.from_existing(RolloutWorker(**ARGUMENTS), [remote])
    workers.sync_weights()
    assert_same(*workers.foreach_worker(lambda worker: worker.get_weights()))
    process = psutil.Process(workers.foreach_worker(lambda _: os.getpid())[1])
    workers.stop()
    assert psutil.wait_procs([process], timeout=20)[1] == []


@pytest.mark.slow
def test_registrations_reach_workers_and_a_remote_nan_names_its_worker():
    def make(context):
        bad = context.worker_index == 3
        return gymnasium.wrappers.TransformReward(CountingEnv(), lambda r: np.nan if bad else r)

    register_env("bad-on-three", make)
    register_model("only-here", Small)
    # Three workers also shows that there may be more of them than CPUs.
    config = {"env": "bad-on-three", "num_workers": 3, "model": {"custom_model": "only-here"}}
    with PPOTrainer(config) as trainer:
        before = trainer.get_weights()
        with pytest.raises(NonFiniteError, match=r"'rewards' \(worker 3"):
            trainer.train()
        assert_same(trainer.get_weights(), before)


def test_on_a_shared_ray_too_many_workers_are_refused(monkeypatch):
    monkeypatch.setattr("rollflow.workers.actors.ray_is_ours", lambda: False)
    with pytest.raises(ConfigError, match="3 workers.*num_cpus_per_worker"):
        WorkerSet.start(3, **ARGUMENTS)


def test_an_asynchronous_plan_does_not_wait_for_a_stuck_worker_and_loses_no_episode(tmp_path):
    class Stuck(CountingEnv):
        def __init__(self, config):
            super().__init__()
            self.waits = config.worker_index == 2

        def step(self, action):
            while self.waits and not (tmp_path / "go").exists():
                time.sleep(0.01)
            return super().step(action)

    arguments = ARGUMENTS | {"env_creator": Stuck, "rollout_fragment_length": 3}
    workers = WorkerSet.start(2, **arguments, policy_config={"observation_filter": "MeanStdFilter"})
    train_op = ParallelRollouts(workers, mode="async").for_each(TrainOneStep(workers))
    plan = StandardMetricsReporting(train_op, workers, {})
    assert [result["episodes_total"] for result in plan.take(5)] == [1, 2, 3, 4, 5]
    (tmp_path / "go").touch()
    for number, result in enumerate(plan, start=6):
        assert result["episodes_total"] == number
        if plan.shared_metrics.get().current_actor is workers.remote_workers()[1]:
            break
    workers.stop()
