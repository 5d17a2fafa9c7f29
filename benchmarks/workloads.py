"""The work that every system is given. Peers import this too, so it needs only Python 3.8."""

import json
import math
import resource
import sys
import time
from typing import NamedTuple


class PPOWorkload(NamedTuple):
    env: str
    envs: int
    steps: int
    minibatch: int
    epochs: int
    iterations: int
    lr: float = 1e-3
    gamma: float = 0.99

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def batch(self) -> int:
        return self.envs * self.steps


class IMPALAWorkload(NamedTuple):
    env: str
    workers: int
    envs: int
    steps: int
    batch: int
    iterations: int
    steps_per_iteration: int = 16_384
    lr: float = 1e-3
    entropy_coeff: float = 0.01


class DQNWorkload(NamedTuple):
    env: str
    steps_per_update: int
    batch: int
    iterations: int
    updates_at_a_time: int = 1
    steps_per_iteration: int = 1024
    buffer_size: int = 50_000
    learning_starts: int = 512
    target_update: int = 512
    epsilon_steps: int = 10_000
    final_epsilon: float = 0.05
    lr: float = 1e-3


WORKLOADS = {
    "ppo-cartpole": PPOWorkload("CartPole-v1", 16, 128, 256, 4, iterations=50),
    "ppo-pendulum": PPOWorkload("Pendulum-v1", 4, 512, 64, 10, iterations=15, gamma=0.9),
    "dqn-cartpole": DQNWorkload("CartPole-v1", 4, 64, iterations=20),
    "dqn-cartpole-by-8": DQNWorkload("CartPole-v1", 4, 64, iterations=20, updates_at_a_time=8),
    "impala-cartpole": IMPALAWorkload("CartPole-v1", 2, 32, 32, 1024, iterations=15),
    "ppo-pong": PPOWorkload("ALE/Pong-v5", 8, 128, 256, 4, iterations=6, lr=2.5e-4),
}
WARM_UP_ITERATIONS = 2


def peak_memory_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def measure(workload, started, iterate) -> None:
    """Prints one system's figures. `iterate()` trains on a batch and gives (steps, return)."""
    ready = time.perf_counter()
    for _ in range(WARM_UP_ITERATIONS):
        steps_before, _ = iterate()
    warm = time.perf_counter()
    timed = [iterate() for _ in range(workload.iterations)]
    seconds = time.perf_counter() - warm
    returns = [mean for _, mean in timed if not math.isnan(mean)]
    figures = {
        "steps_per_s": (timed[-1][0] - steps_before) / seconds,
        "start_s": ready - started,
        "warm_up_s": warm - ready,
        "peak_mib": peak_memory_mib(),
        "return": sum(returns) / len(returns) if returns else math.nan,
    }
    print(json.dumps(figures))
