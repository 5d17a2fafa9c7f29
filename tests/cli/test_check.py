import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.cli.commands import rollflow


class Walk(gymnasium.Env):
    def __init__(self, config):
        self.fault = fault = config.get("fault")
        self.scale = {"large obs": 1e4, "uneven obs": np.array([1, 1e-5]), "still": 0}.get(fault, 1)
        self.observation_space = spaces.Box(-1e5, 0.99 if fault == "bounds" else 1e5, (2,))
        self.action_space = spaces.Box(-1, np.inf if fault == "actions" else 1, (1,))

    def observe(self):
        rng = np.random.default_rng() if self.fault == "unseeded" else self.np_random
        return (self.scale * rng.random(2)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.np_random.random() * {"large rewards": 1e4, "sparse": 0}.get(self.fault, 1)
        reward = np.nan if self.fault == "nan" and self.steps == 15 else reward
        is_over = self.steps == 20 and self.fault != "endless"
        is_terminal = is_over and self.fault == "limit"
        return self.observe(), reward, is_terminal, is_over and not is_terminal, {}


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("none", "Nothing was found"),
        ("large obs", "Warning: The values of 'obs' reach"),
        ("uneven obs", "Warning: Some values of 'obs' vary"),
        ("still", "Warning: The observation never changed"),
        ("large rewards", "Warning: The largest reward"),
        ("sparse", "Warning: Every reward was 0"),
        ("actions", "Warning: 'actions' has no bounds"),
        ("endless", "Warning: No episode ended"),
        ("limit", "Warning: 25 episodes terminated at exactly step 20"),
        ("bounds", "Error: obs[0] went from"),
        ("unseeded", "Error: Gymnasium's checker"),
        ("nan", "step 15 of episode"),
    ],
)
def test_each_fault_is_found_and_no_other(fault, finding):
    flags = "--set", f"env_config.fault={fault}", "--steps", 500
    done = rollflow("check", "--env", f"{__name__}:Walk", *flags)
    [found] = [
        line for line in done.stdout.splitlines() if line.startswith(("Err", "Warn", "Noth"))
    ]
    assert finding in found
    assert done.exit_code == found.startswith("Error")


@pytest.mark.parametrize(
    "env",
    ["CartPole-v1", "Pendulum-v1", "envpool/CartPole-v1", "mpe2.simple_adversary_v3:parallel_env"],
)
def test_stock_environments_of_each_kind_pass(env):
    done = rollflow("check", "--env", env, "--steps", 600)
    assert done.exit_code == 0 and "Warning" not in done.stdout, done.stdout
    assert "random steps ended" in done.stdout
