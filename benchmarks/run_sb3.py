"""Times one workload on Stable-Baselines3 or SBX. Arguments: workload, seed, JSON options."""

import importlib
import json
import os
import sys
import time

from workloads import WORKLOADS, measure


def main():
    started = time.perf_counter()
    options = json.loads(sys.argv[3])
    if options == {"package": "sbx", "threads": 1}:  # JAX has no setting for its threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    workload, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    torch.set_num_threads(options["threads"])
    model = importlib.import_module(options["package"]).PPO(
        "MlpPolicy",
        make_vec_env(workload.env, workload.envs, seed=seed),
        learning_rate=workload.lr,
        n_steps=workload.steps,
        batch_size=workload.minibatch,
        n_epochs=workload.epochs,
        gamma=workload.gamma,
        seed=seed,
        device="cpu",
    )

    def iterate():
        model.learn(workload.batch, reset_num_timesteps=False)
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return model.num_timesteps, sum(returns) / len(returns)

    measure(workload, started, iterate)


if __name__ == "__main__":
    main()
