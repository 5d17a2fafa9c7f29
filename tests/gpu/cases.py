"""The bodies of the GPU tests. `where` holds the config's keys for the framework and devices.

They also run on fake GPUs, which keeps them working.
"""

import importlib.util
import warnings

import numpy as np
import pytest

from rollflow import load_policy, start_ray
from rollflow.algorithms import DDPPOTrainer, DQNTrainer, PPOTrainer
from tests.helpers import assert_same, flat, make_worker, relative_error

TENSOR_CARTPOLE = "rollflow.envs.torch:TensorCartPole"


def skip_without(package):
    """Skips the test unless `package`, or that of a framework, is installed. Imports nothing."""
    package = "tensorflow" if package == "tf2" else package
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


def same_update_as_the_cpu(where, tolerance=1e-5, shuffle=True, **config):
    """Returns how many steps were compiled."""
    on_cpu = make_worker(**config | {"framework": where["framework"], "compile": False}, length=33)
    on_gpus = make_worker(**where | config)
    batch, policies = on_cpu.sample(), (on_gpus.get_policy(), on_cpu.get_policy())
    start, gradients = flat(policies[0].get_weights()), []
    for policy in policies:
        gradients.append(policy.compute_gradients(batch)[0])
        for index in (0, 1, 0):
            policy.load_batch_into_buffer(batch, index)
            policy.learn_epochs(2, 22, index, shuffle=shuffle)
    assert relative_error(*map(flat, gradients)) < tolerance
    changes = (flat(policy.get_weights()) - start for policy in policies)
    assert relative_error(*changes) < min(100 * tolerance, 0.3)
    return policies[0].learner.compilations


def same_batches_as_the_cpu(where, **config):
    """Without exploring, since a GPU draws other noise."""
    on_gpus, on_cpu = (make_worker(explore=False, **config, **own) for own in (where, {}))
    for _ in range(3):
        batch, expected = on_gpus.sample().to_numpy(), on_cpu.sample()
        for name in ("obs", "new_obs", "actions", "dones", "vf_preds", "advantages"):
            np.testing.assert_allclose(batch[name], expected[name], 1e-3, 1e-3, err_msg=name)


def learns(trainer_class, config, folder):
    with trainer_class({"seed": 0, **config}) as trainer:
        assert any(trainer.train()["episode_reward_mean"] > 100 for _ in range(40))
        trainer.restore(trainer.save(folder))
        assert_same(load_policy(folder).get_weights(), trainer.get_policy().get_weights())
        assert trainer.train()["episode_reward_mean"] > 50


def ppo_learns(where, env, folder):
    learns(PPOTrainer, {**where, "env": env}, folder)


def dqn_learns_from_tensors(where, folder):
    config = {"env": TENSOR_CARTPOLE, "num_envs_per_worker": 4, "rollout_fragment_length": 2}
    learns(DQNTrainer, where | config, folder)


def ddppo_learns(gpus, fake=False):
    config = {"seed": 0, "num_workers": gpus, "num_gpus_per_worker": 1, "_fake_gpus": fake}
    with DDPPOTrainer(config, TENSOR_CARTPOLE) as trainer:
        assert any(trainer.train()["episode_reward_mean"] > 100 for _ in range(30))


def waits_during(function):
    import torch

    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


def trials_share_a_gpu(folder):
    from ray import tune

    start_ray(num_cpus=2, num_gpus=1)
    config = {"env": "CartPole-v1", "num_gpus": 0.5, "seed": tune.grid_search([0, 1])}
    trials = tune.run(
        PPOTrainer, config=config, stop={"training_iteration": 2}, storage_path=folder
    ).trials
    assert [trial.last_result["training_iteration"] for trial in trials] == [2, 2]
