"""A small game for the tests of leagues."""

import numpy as np
from gymnasium import spaces

from rollflow.algorithms import PPOTrainer, ppo
from rollflow.envs import MultiAgentEnv
from rollflow.execution import (
    ChooseOpponents,
    SnapshotOnWinRate,
    StandardMetricsReporting,
    WinRates,
)


class Bidding(MultiAgentEnv):
    """Two agents bid 0, 1 or 2 on each of five steps. The higher total wins."""

    possible_agents = ("a", "b")
    observation_space = spaces.Box(-10, 10, (2,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = self.lead = 0
        return self.observe(), {}

    def observe(self):
        return {"a": np.float32([self.time, self.lead]), "b": np.float32([self.time, -self.lead])}

    def step(self, actions):
        self.time, self.lead = self.time + 1, self.lead + actions["a"] - actions["b"]
        won = float(np.sign(self.lead)) * (self.time == 5)
        return self.observe(), {"a": won, "b": -won}, {"__all__": self.time == 5}, {}, {}


def league_plan(workers, config):
    table = WinRates(workers)
    return (
        StandardMetricsReporting(ppo.dataflow(workers, config), workers, config)
        .for_each(table)
        .for_each(SnapshotOnWinRate(table, "main", 0.6, games=10, every=2, keep=3))
        .for_each(ChooseOpponents(table, "main", at_a_time=3))
    )


League = PPOTrainer.with_updates("League", execution_plan=league_plan)
CONFIG = {
    "env": Bidding,
    "seed": 0,
    "multiagent": {"policies": ["main"]},
    "num_envs_per_worker": 4,
    "train_batch_size": 56,  # So that episodes are under way between iterations.
    "num_sgd_iter": 2,
    "observation_filter": "MeanStdFilter",
    "model": {"fcnet_hiddens": [8]},
    "compile": False,
}
