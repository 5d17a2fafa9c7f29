"""Time and memory at ten times the usual batch, environments, policies and run length.

Each case runs in a process of its own. Memory is the peak, less what the imports take.
"""

import json
import subprocess
import sys
import time

import numpy as np
from gymnasium import spaces
from run_rollflow import config_for
from workloads import WORKLOADS, peak_memory_mib

from rollflow.envs import MultiAgentEnv

USUAL = WORKLOADS["ppo-cartpole"]


class Crowd(MultiAgentEnv):
    """Agents that each get a point for action 1, for 20 steps."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)

    def __init__(self, agents):
        self.possible_agents = list(map(str, range(agents)))

    def reset(self, *, seed=None, options=None):
        self.steps, self.obs = 0, dict.fromkeys(self.possible_agents, np.zeros(4, np.float32))
        return self.obs, {}

    def step(self, actions):
        self.steps += 1
        return self.obs, dict(actions), {"__all__": self.steps == 20}, {}, {}


def with_policies(count):
    agents = {"policies": set(map(str, range(count))), "policy_mapping_fn": lambda agent: agent}
    return {"env": Crowd, "env_config": {"agents": count}, "multiagent": agents}


# From a factor to the workload, and the other settings.
CASES = {
    "Batch: 2,048 steps": lambda n: (USUAL._replace(steps=n * USUAL.steps, iterations=8), {}),
    "Environments: 16": lambda n: (USUAL._replace(envs=n * USUAL.envs, iterations=8), {}),
    "Policies: 2, with an agent each": lambda n: (
        USUAL._replace(iterations=3),
        with_policies(2 * n),
    ),
    "Run length: 102,400 steps": lambda n: (USUAL._replace(iterations=n * 50), {}),
}


def measure(case, factor):
    from rollflow.algorithms import PPOTrainer

    with PPOTrainer({"train_batch_size": 8}, USUAL.env) as smallest:
        smallest.train()
    imports, (workload, settings) = peak_memory_mib(), CASES[case](factor)
    # Eager, since the compiler's own memory would hide what grows.
    with PPOTrainer(config_for(workload, 0, compile=False, **settings)) as trainer:
        trainer.train()
        started = time.perf_counter()
        for _ in range(workload.iterations):
            trainer.train()
        return time.perf_counter() - started, peak_memory_mib() - imports


def main():
    print("\n| Usual | Seconds | At ten times | Ratio | MiB | At ten times |\n|---|" + "--:|" * 5)
    for case in CASES:
        commands = ([sys.executable, __file__, case, factor] for factor in ("1", "10"))
        (s, mib), (more_s, more_mib) = (json.loads(subprocess.check_output(c)) for c in commands)
        print(
            f"| {case} | {s:.2f} | {more_s:.2f} | {more_s / s:.1f} | {mib:.1f} | {more_mib:.1f} |"
        )


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2])))) if sys.argv[1:] else main()
