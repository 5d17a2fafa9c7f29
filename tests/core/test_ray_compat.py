"""Each private name of Ray's is hidden in turn, as a later version might drop it."""

import os
import sys

import pytest
import ray
from ray import tune

from rollflow import ConfigError, start_ray
from rollflow.algorithms import PPOTrainer
from rollflow.core import ray_compat
from rollflow.core.registry import Registry
from rollflow.dataflow import from_actors, from_range
from rollflow.envs import CountingEnv
from tests.helpers import assert_same

SMALL = {"env": CountingEnv, "compile": False, "train_batch_size": 16, "num_sgd_iter": 1}


@pytest.fixture
def no_ray_call(ray_cluster, monkeypatch):
    look_up = ray.actor.ActorHandle.__getattr__

    def without_it(handle, name):
        if name == "__ray_call__":
            raise AttributeError(name)
        return look_up(handle, name)

    monkeypatch.setattr(ray.actor.ActorHandle, "__getattr__", without_it)


@pytest.mark.slow
def test_without_ray_call_shards_run_through_apply(no_ray_call, caplog):
    doubled = from_range(4).for_each(lambda x: 2 * x).gather_sync()
    assert sorted(doubled) == [0, 2, 4, 6]
    doubled.close()
    assert caplog.text.count("has no __ray_call__") == 1


@pytest.mark.slow
def test_without_ray_call_a_worker_samples_and_is_restarted(no_ray_call):
    with PPOTrainer(SMALL | {"num_workers": 1, "recreate_failed_workers": True}) as trainer:
        trainer.train()
        ray.kill(trainer.workers.remote_workers()[0], no_restart=False)
        results = [trainer.train() for _ in range(2)]
    assert (results[-1]["timesteps_total"], results[-1]["num_healthy_workers"]) == (48, 1)


@pytest.mark.slow
def test_without_ray_call_an_actor_that_has_no_apply_is_refused(no_ray_call):
    @ray.remote(num_cpus=0)
    class Sampler:
        def sample(self):
            return 1

    with pytest.raises(ConfigError, match=r"needs a method apply\(fn"):
        from_actors([Sampler.remote()]).gather_sync().take(1)


def test_without_tunes_registry_names_work_in_this_process(monkeypatch, caplog):
    monkeypatch.setattr(Registry, "_all", [])
    registry = Registry("thing")
    registry.register("mine", CountingEnv)
    monkeypatch.delattr("ray.tune.registry._global_registry")
    assert registry.find("mine") is CountingEnv
    assert registry.find("other") is registry.find("another") is None
    assert caplog.text.count("registry cannot be read") == 1


@pytest.mark.parametrize("whole_module", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        "ray_constants.ENABLE_RAY_CLUSTER",
        "authentication.authentication_token_setup.ensure_token_if_auth_enabled",
    ],
)
def test_ray_is_not_started_without_the_loopback_guard(path, whole_module, monkeypatch):
    started = []
    monkeypatch.setattr(ray, "init", lambda **options: started.append(options))
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if whole_module:
        monkeypatch.setitem(sys.modules, f"ray._private.{path.rpartition('.')[0]}", None)
    else:
        monkeypatch.delattr(f"ray._private.{path}")
    environment = dict(os.environ)
    with pytest.raises(ConfigError, match=f"{path}, so it cannot be started on loopback only"):
        start_ray()
    assert not started and dict(os.environ) == environment


def test_a_trainable_without_its_fields_runs_no_trial_but_trains_alone(monkeypatch):
    for name, member in list(vars(tune.Trainable).items()):
        if "_time_total" in getattr(getattr(member, "__code__", None), "co_names", ()):
            monkeypatch.delattr(tune.Trainable, name)
    ray_compat.check_trainable_fields.cache_clear()
    with pytest.raises(ConfigError, match="Trainable has no .*_time_total"):
        PPOTrainer(SMALL, storage=object())
    with PPOTrainer(SMALL) as trainer:
        assert trainer.train()["training_iteration"] == trainer.iteration == 1


@pytest.mark.slow
def test_without_a_hook_on_calls_weights_take_a_call_of_their_own(ray_cluster, monkeypatch, caplog):
    def only_on_handles(handle, name, look_up=ray.actor.ActorHandle.__getattr__):
        return submit.__get__(handle) if name == "_actor_method_call" else look_up(handle, name)

    def run():
        with PPOTrainer(SMALL | {"num_workers": 1, "seed": 0}) as trainer:
            return [trainer.train()["episodes_total"] for _ in range(3)], trainer.get_weights()

    usual, submit = run(), ray.actor.ActorHandle._actor_method_call
    monkeypatch.delattr(ray.actor.ActorHandle, "_actor_method_call")
    monkeypatch.setattr(ray.actor.ActorHandle, "__getattr__", only_on_handles)
    assert_same(run(), usual)
    assert caplog.text.count("hides an actor's calls") == 1


def test_without_the_autoscalers_state_nothing_is_refused(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ray.autoscaler.v2.utils", None)
    assert ray_compat.autoscaler_state() is ray_compat.Autoscaler.UNKNOWN
    assert "autoscaler cannot be read" in caplog.text


def test_without_tunes_start_the_user_is_told_to_call_ours(monkeypatch, caplog):
    monkeypatch.delattr(sys.modules["ray.tune.tune"], "_ray_auto_init")
    ray_compat.start_tunes_ray_with(start_ray)
    assert "Call start_ray first" in caplog.text
