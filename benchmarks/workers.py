"""How training speeds up with workers, when the environment is what takes the time.

Two trainers that differ only in `num_workers` take turns, and the figures are medians. Run it with
OMP_NUM_THREADS=1, and about 8 GB of free memory.
"""

import contextlib
import statistics
import time

from gymnasium.envs.classic_control import CartPoleEnv

from rollflow.algorithms import IMPALATrainer, PPOTrainer

ROUNDS, WARM_UP_S, SECONDS = 3, 2, 8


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


# The trainer, the environment, the two numbers of workers, and each `num_envs_per_worker` to try.
CASES = {
    "IMPALA, sleeping 2 ms a step": (IMPALATrainer, Sleeping, (1, 24), (8, "auto")),
    "PPO, computing 1 ms a step": (PPOTrainer, Computing, (0, 2), ("auto",)),
}


def train_for(trainer, seconds):
    """Returns the time and the number of trained steps at the end."""
    until = time.perf_counter() + seconds
    while True:
        steps = trainer.train()["info"]["num_steps_trained"]
        if (now := time.perf_counter()) > until:
            return now, steps


def steps_per_second(trainer):
    began, first = train_for(trainer, WARM_UP_S)  # Uses up what was sampled before this turn.
    ended, last = train_for(trainer, SECONDS)
    return (last - first) / (ended - began)


def measure(name, trainer_class, env, counts, envs_per_worker):
    common = {"env": lambda _: env(), "seed": 0, "timesteps_per_iteration": 1024}
    configs = [common | {"num_workers": count} for count in counts]
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(trainer_class(config)) for config in configs]
        for envs in envs_per_worker:
            for trainer, config in zip(trainers, configs, strict=True):
                trainer.reset_config(config | {"num_envs_per_worker": envs})
            rounds = [list(map(steps_per_second, trainers)) for _ in range(ROUNDS)]
            slow, fast = map(statistics.median, zip(*rounds, strict=True))
            figures = counts[0], f"{slow:,.0f}", counts[1], f"{fast:,.0f}", f"{fast / slow:.2f}"
            print(f"| {name}", envs, *figures, sep=" | ", end=" |\n", flush=True)


if __name__ == "__main__":
    print("| Run | Environments each | Workers | Steps/s | Workers | Steps/s | Ratio |")
    print("|---|" + "--:|" * 6)
    for name, case in CASES.items():
        measure(name, *case)
