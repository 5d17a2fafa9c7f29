"""The bodies of the GPU tests. With `fake=True` they run on the CPU, which keeps them working."""

import importlib.util
import warnings

import pytest

from rollflow import load_policy, start_ray
from rollflow.algorithms import DDPPOTrainer, PPOTrainer
from tests.helpers import assert_same, flat, make_worker, relative_error


def skip_without(package):
    """Skips the test unless `package`, or that of a framework, is installed. Imports nothing."""
    package = "tensorflow" if package == "tf2" else package
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


def same_update_as_the_cpu(framework, gpus, compile, fake=False):
    on_cpu = make_worker(framework=framework, compile=False, length=33)
    on_gpus = make_worker(framework=framework, compile=compile, num_gpus=gpus, _fake_gpus=fake)
    batch, policies = on_cpu.sample(), (on_gpus.get_policy(), on_cpu.get_policy())
    start, gradients = flat(policies[0].get_weights()), []
    for policy in policies:
        gradients.append(policy.compute_gradients(batch)[0])
        for index in (0, 1, 0):
            policy.load_batch_into_buffer(batch, index)
            policy.learn_epochs(2, 22, index)
    for network in ("policy", "value"):
        assert relative_error(*(flat(gradient, network) for gradient in gradients)) < 1e-5
    assert relative_error(*(flat(policy.get_weights()) - start for policy in policies)) < 1e-3
    assert bool(policies[0].learner.compilations) == compile


def _learns(trainer):
    assert any(trainer.train()["episode_reward_mean"] > 100 for _ in range(30))


def ppo_learns(framework, gpus, folder, fake=False):
    config = {"framework": framework, "seed": 0, "num_gpus": gpus, "_fake_gpus": fake}
    with PPOTrainer(config, "CartPole-v1") as trainer:
        _learns(trainer)
        trainer.save(folder)
        assert_same(load_policy(folder).get_weights(), trainer.get_policy().get_weights())


def ddppo_learns(framework, gpus, fake=False):
    config = {"seed": 0, "num_workers": gpus, "num_gpus_per_worker": 1, "_fake_gpus": fake}
    with DDPPOTrainer(config, "CartPole-v1") as trainer:
        _learns(trainer)


def no_wait_per_minibatch(framework, gpus):
    import torch

    worker = make_worker(num_gpus=gpus, compile=False)
    policy, waits = worker.get_policy(), []
    policy.load_batch_into_buffer(worker.sample())
    torch.cuda.set_sync_debug_mode("warn")
    for epochs in (1, 1, 5):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            policy.learn_epochs(epochs, 16)
        waits.append(sum("synchronizing" in str(warning.message) for warning in caught))
    assert 0 < waits[1] == waits[2]


def trials_share_a_gpu(framework, gpus, folder):
    from ray import tune

    start_ray(num_cpus=2, num_gpus=1)
    config = {"env": "CartPole-v1", "num_gpus": 0.5, "seed": tune.grid_search([0, 1])}
    trials = tune.run(
        PPOTrainer, config=config, stop={"training_iteration": 2}, storage_path=folder
    ).trials
    assert [trial.last_result["training_iteration"] for trial in trials] == [2, 2]
