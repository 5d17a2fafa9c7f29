"""The work that every system is given. Peers import this too, so it needs only Python 3.8."""

import json
import math
import os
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
    warm_up: int = 2
    """Iterations before the timed ones: enough for every system to have compiled."""
    native: bool = False
    """Whether each system takes its own fastest vector environment."""
    seconds: float = 0
    """If set, the figure is for this long from the start of the process, with no warm-up."""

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
    warm_up: int = 22


class DQNWorkload(NamedTuple):
    env: str
    steps_per_update: int
    batch: int
    iterations: int
    steps_per_iteration: int = 1024
    buffer_size: int = 50_000
    learning_starts: int = 512
    target_update: int = 512
    epsilon_steps: int = 10_000
    final_epsilon: float = 0.05
    lr: float = 1e-3
    warm_up: int = 2


class SACWorkload(NamedTuple):
    env: str
    batch: int
    width: int
    iterations: int
    steps_per_iteration: int = 200
    learning_starts: int = 200
    lr: float = 1e-3
    warm_up: int = 3


WORKLOADS = {
    "first-minute": PPOWorkload("CartPole-v1", 16, 128, 256, 4, iterations=0, seconds=60),
    "ppo-cartpole": PPOWorkload("CartPole-v1", 16, 128, 256, 4, iterations=50, warm_up=10),
    "ppo-wide": PPOWorkload("CartPole-v1", 1024, 32, 4096, 1, 30, warm_up=45, native=True),
    "sac-pendulum": SACWorkload("Pendulum-v1", 256, 256, iterations=5),
    "ppo-pendulum": PPOWorkload("Pendulum-v1", 4, 512, 64, 10, iterations=15, gamma=0.9),
    "dqn-cartpole": DQNWorkload("CartPole-v1", 4, 64, iterations=20),
    "impala-cartpole": IMPALAWorkload("CartPole-v1", 2, 32, 32, 1024, iterations=15),
    "ppo-pong": PPOWorkload("ALE/Pong-v5", 8, 128, 256, 4, iterations=6, lr=2.5e-4),
}


def dense_network(inputs, outputs):
    """The workloads' network, for a peer on PyTorch that has no default like it."""
    from torch import nn

    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def peak_memory_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10


def measure(workload, started, iterate) -> None:
    """Prints one system's figures. `iterate()` trains on a batch and gives (steps, return)."""
    ready = time.perf_counter()
    if getattr(workload, "seconds", 0):
        return _measure_from_the_start(workload, iterate, start_s=ready - started)
    for _ in range(workload.warm_up):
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
    return print(json.dumps(figures))


def _measure_from_the_start(workload, iterate, start_s) -> None:
    """Counts the steps that are trained before the deadline. `speed.py` says when it started."""
    deadline, done = float(os.environ["BENCHMARK_STARTED"]) + workload.seconds, (0, math.nan)
    while True:
        latest = iterate()
        if time.time() > deadline:
            break
        done = latest
    figures = {"steps_per_s": done[0] / workload.seconds, "return": done[1], "start_s": start_s}
    print(json.dumps({**figures, "warm_up_s": 0, "peak_mib": peak_memory_mib()}))
