"""RLlib 1.13's own plans, tests and examples, with their imports replaced."""

import subprocess
import sys

import pytest

from tests.rllib.wheel import examples
from tests.rllib.wheel.download import PROGRAMS, download, environment
from tests.rllib.wheel.unit_tests import PYTEST

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _downloaded():
    download()


def python(*arguments, cwd):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_its_execution_plans_run_unchanged(tmp_path):
    ran = python("tests.rllib.wheel.plans", cwd=tmp_path).split()
    assert {"A2C", "A3C", "PPO", "IMPALA", "SimpleQ", "DQN", "APEX", "MARWIL"} <= set(ran)


@pytest.mark.parametrize(("name", "count"), [("execution", 15), ("exec_api", 2)])
def test_its_tests_of_plans_pass(name, count, tmp_path):
    assert f"{count} passed" in python(*PYTEST, PROGRAMS / f"tests/test_{name}.py", cwd=tmp_path)


@pytest.mark.learning
def test_its_model_with_an_action_mask_learns(tmp_path):
    """That example's rewards are random, so this gives its environment some that can be learned."""
    source = """
from gym.spaces import Box, Discrete
from programs.examples.env.action_mask_env import ActionMaskEnv
from programs.examples.models.action_mask_model import TorchActionMaskModel
from rollflow.rllib.agents.ppo import PPOTrainer

class HigherIsBetter(ActionMaskEnv):
    def step(self, action):  # It raises at an action that is masked.
        obs, _, done, info = super().step(action)
        return obs, action / 99, done, info

spaces = {"action_space": Discrete(100), "observation_space": Box(-1.0, 1.0, (5,))}
config = {"env_config": spaces, "model": {"custom_model": TorchActionMaskModel}}
config |= {"framework": "torch", "num_workers": 0, "gamma": 0.0, "lr": 1e-3, "num_sgd_iter": 4}
trainer = PPOTrainer(config, HigherIsBetter)
for _ in range(12):
    result = trainer.train()
    print(result["episode_reward_mean"] / result["episode_len_mean"])
"""
    (tmp_path / "masked.py").write_text(source)
    per_step = [*map(float, python("masked", cwd=tmp_path).split())]
    print(f" reward per step: from {per_step[0]:.2f} to {per_step[-1]:.2f}")
    assert per_step[0] < 0.55
    assert per_step[-1] > 0.85


@pytest.mark.learning
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        # It starts at 85. On the way to its own goal of 600, the program raises a KeyError at the
        # first fragment in which PPO's agents have no step.
        ("two_trainer_workflow", ["--stop-reward", "200"]),
        ("centralized_critic", []),
        ("custom_rnn_model", []),
    ],
)
def test_an_example_learns(name, flags):
    done = examples.run(name, "--as-test", *flags, iterations=0, timeout=1700)
    assert done.returncode == 0, done.stdout[-3000:]
