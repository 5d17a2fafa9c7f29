"""Times one workload on Stable-Baselines3 or SBX. Arguments: workload, seed, JSON options."""

import importlib
import json
import math
import os
import sys
import time

from workloads import WORKLOADS, measure


def make_envs(workload, seed):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if not workload.is_atari:
        return make_vec_env(workload.env, workload.envs, seed=seed)
    importlib.import_module("ale_py")
    # Its wrappers skip the frames.
    games = make_atari_env(workload.env, workload.envs, seed=seed, env_kwargs={"frameskip": 1})
    return VecFrameStack(games, 4)


def make_ppo(package, workload, seed):
    model = package.PPO(
        "CnnPolicy" if workload.is_atari else "MlpPolicy",
        make_envs(workload, seed),
        learning_rate=workload.lr,
        n_steps=workload.steps,
        batch_size=workload.minibatch,
        n_epochs=workload.epochs,
        gamma=workload.gamma,
        seed=seed,
        device="cpu",
    )
    return model, lambda: model.learn(workload.batch, reset_num_timesteps=False)


def make_dqn(package, workload, seed):
    model = package.DQN(
        "MlpPolicy",
        workload.env,
        learning_rate=workload.lr,
        buffer_size=workload.buffer_size,
        learning_starts=workload.learning_starts,
        batch_size=workload.batch,
        train_freq=workload.steps_per_update,
        tau=1.0,
        target_update_interval=workload.target_update,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        device="cpu",
    )

    # Its own schedule goes by the share of each call to `learn`.
    def epsilon(_):
        done = min(model.num_timesteps / workload.epsilon_steps, 1)
        return 1 - done * (1 - workload.final_epsilon)

    model.exploration_schedule = epsilon
    return model, lambda: model.learn(workload.steps_per_iteration, reset_num_timesteps=False)


def make_sac(package, workload, seed):
    model = package.SAC(
        "MlpPolicy",
        workload.env,
        learning_rate=workload.lr,
        learning_starts=workload.learning_starts,
        batch_size=workload.batch,
        policy_kwargs={"net_arch": [workload.width] * 2},
        seed=seed,
        device="cpu",
    )
    return model, lambda: model.learn(workload.steps_per_iteration, reset_num_timesteps=False)


def main():
    started = time.perf_counter()
    options = json.loads(sys.argv[3])
    package, threads = options.pop("package"), options.pop("threads")
    if (package, threads) == ("sbx", 1):  # JAX has no setting for its threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import torch

    workload, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    torch.set_num_threads(threads)
    make = {"dqn": make_dqn, "sac": make_sac}.get(sys.argv[1].partition("-")[0], make_ppo)
    model, learn = make(importlib.import_module(package), workload, seed)

    def iterate():
        learn()
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return model.num_timesteps, sum(returns) / len(returns) if returns else math.nan

    measure(workload, started, iterate)


if __name__ == "__main__":
    main()
