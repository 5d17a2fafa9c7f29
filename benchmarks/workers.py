"""How training speeds up with workers, when the environment is what takes the time.

Each trainer has its default settings but for `num_workers`. They take turns, and the figures are
medians. Run it with OMP_NUM_THREADS=1, and about 8 GB of free memory.
"""

import contextlib
import statistics
import time

from gymnasium.envs.classic_control import CartPoleEnv

from rollflow.algorithms import IMPALATrainer, PPOTrainer

ROUNDS, SECONDS = 3, 10


class Sleeping(CartPoleEnv):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


class Computing(CartPoleEnv):
    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return super().step(action)


# The trainer, the environment, and the two numbers of workers.
CASES = {
    "IMPALA, sleeping 2 ms a step": (IMPALATrainer, Sleeping, 1, 24),
    "PPO, computing 1 ms a step": (PPOTrainer, Computing, 0, 2),
}


def steps_per_second(trainer):
    """Trained steps. The first iterations use up what was sampled before this turn."""
    for _ in range(2):
        first = trainer.train()["info"]["num_steps_trained"]
    began = time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        last = trainer.train()["info"]["num_steps_trained"]
    return (last - first) / (time.perf_counter() - began)


def measure(trainer_class, env, *counts):
    with contextlib.ExitStack() as stack:
        configs = [{"env": lambda _: env(), "seed": 0, "num_workers": count} for count in counts]
        trainers = [stack.enter_context(trainer_class(config)) for config in configs]
        rounds = [list(map(steps_per_second, trainers)) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    print("| Run | Workers | Steps/s | Workers | Steps/s | Ratio |\n|---|" + "--:|" * 5)
    for name, (trainer_class, env, few, many) in CASES.items():
        slow, fast = measure(trainer_class, env, few, many)
        print(f"| {name} | {few} | {slow:,.0f} | {many} | {fast:,.0f} | {fast / slow:.2f} |")


if __name__ == "__main__":
    main()
