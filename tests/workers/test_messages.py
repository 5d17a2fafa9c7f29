"""Weights, variables and reports travel with a worker's requests and answers."""

from collections import Counter

import numpy as np
import pytest
import ray
import torch

from rollflow.dataflow import metrics_context
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts, StandardMetricsReporting
from rollflow.testing import StandInPolicy
from rollflow.workers import WorkerSet
from tests.helpers import assert_same, make_worker

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Telling(StandInPolicy):
    """Notes in each row what it acted with. Its weights are too large to travel inline."""

    def compute_actions(self, obs, state=None, explore=True):
        actions, state, extras = super().compute_actions(obs)
        known = {"w": self.w, "timestep": self.global_timestep}
        return actions, state, extras | {key: np.full(len(obs), x) for key, x in known.items()}

    def get_weights(self):
        return super().get_weights() | {"bulk": np.zeros(50_000)}


@pytest.fixture(scope="module")
def calls():
    """Counts this process's calls to actors by method, and its large puts."""
    counts, submit, put = Counter(), ray.actor.ActorHandle._actor_method_call, ray.put

    def counted_call(handle, method_name, *arguments, **options):
        counts[method_name] += 1
        return submit(handle, method_name, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray.actor.ActorHandle, "_actor_method_call", counted_call)
        patch.setattr(ray, "put", lambda value: counts.update(["put"]) or put(value))
        yield counts


@pytest.fixture(scope="module")
def workers(ray_cluster, calls):
    config = {"transport": "object_store"}
    arguments = {"env_creator": CountingEnv, "policy_spec": Telling, "policy_config": config}
    workers = WorkerSet.start(2, rollout_fragment_length=6, **arguments)
    yield workers
    workers.stop()


def learning(workers, mode):
    """Each item makes new weights, which all workers are sent."""

    def learn(batch):
        policy = workers.local_worker().get_policy()
        policy.w += 1
        workers.sync_weights(global_vars={"timestep": int(policy.w)})
        return batch

    return ParallelRollouts(workers, mode=mode).for_each(learn)


@pytest.mark.parametrize(("mode", "fragments"), [("bulk_sync", 2), ("async", 1)])
def test_a_fragment_takes_one_call_and_a_version_of_the_weights_one_put(
    workers, calls, mode, fragments
):
    plan = StandardMetricsReporting(learning(workers, mode), workers, {})
    plan.take(10)
    calls.clear()
    results = plan.take(20)
    assert calls == {"receive": 20 * fragments, "put": 20}
    assert [result["episodes_this_iter"] for result in results] == [2 * fragments] * 20
    plan.close()


def test_each_round_is_sampled_with_the_weights_and_variables_before_it(workers):
    plan = learning(workers, "bulk_sync")
    next(plan)
    for _ in range(5):
        sent = workers.local_worker().get_policy().w
        batch = next(plan)
        assert set(batch["w"]) == set(batch["timestep"]) == {sent}
    plan.close()


def test_a_call_of_the_users_own_comes_after_the_weights_that_wait(workers):
    def ask(_):
        actor = workers.remote_workers()[0]
        seen = (
            ray.get(actor.get_weights.remote())["default_policy"]["w"],
            ray.get(actor.sample.remote())["w"][0],
        )
        return set(map(float, seen)) - {workers.local_worker().get_policy().w}

    plan = learning(workers, "bulk_sync").for_each(ask)
    assert plan.take(3) == [set()] * 3
    plan.close()


def test_episodes_that_a_direct_call_finished_are_reported_once(workers):
    workers.take_episodes()
    plan = ParallelRollouts(workers)
    next(plan)
    ray.get(workers.remote_workers()[0].sample.remote())
    assert [workers.take_episodes().total for _ in range(2)] == [6, 0]
    plan.close()


def test_weights_reach_workers_that_no_stream_reads(workers):
    policy = workers.local_worker().get_policy()
    handle = ray.cloudpickle.loads(ray.cloudpickle.dumps(workers.remote_workers()[0]))
    with metrics_context():
        policy.w += 1
        workers.sync_weights()
    assert ray.get(handle.get_weights.remote())["default_policy"]["w"] == policy.w


def test_what_is_sent_follows_any_change_to_the_model():
    worker = make_worker(compile=False)
    policy = worker.get_policy()
    layer = next(part for part in policy.model.modules() if hasattr(part, "weight"))
    changes = [
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.weight, "data", layer.weight.data + 1),
        lambda: setattr(layer, "bias", torch.nn.Parameter(layer.bias.data + 1)),
        lambda: layer.register_buffer("count", torch.ones(1)),
        lambda: layer.add_module("inner", torch.nn.Linear(1, 1)),
        lambda: delattr(layer, "inner"),
        lambda: policy.model.double(),
    ]
    for change in changes:
        before = worker.packed_weights()["default_policy"]
        change()
        after = worker.packed_weights()["default_policy"]
        assert_same(after.unpacked(), policy.get_weights())
        assert before.buffer.tobytes() != after.buffer.tobytes()
