"""Times a PPO workload on PufferLib and its C CartPole. Arguments: workload, seed, JSON options."""

import contextlib
import io
import json
import math
import sys
import tempfile
import time

from workloads import WORKLOADS, dense_network, measure


def make_policy():
    import torch

    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = dense_network(4, 2), dense_network(4, 1)

        def forward(self, obs, state=None):
            return self.actor(obs), self.critic(obs)

        forward_eval = forward

    return Policy()


def make_trainer(workload, seed):
    from pufferlib import pufferl
    from pufferlib.ocean.cartpole.cartpole import Cartpole

    del sys.argv[1:]  # It parses them.
    config = pufferl.load_config("default")["train"] | {
        "env": workload.env,
        "seed": seed,
        "device": "cpu",
        "optimizer": "adam",
        "anneal_lr": False,
        "learning_rate": workload.lr,
        "gamma": workload.gamma,
        "bptt_horizon": workload.steps,
        "minibatch_size": workload.minibatch,
        "update_epochs": workload.epochs,
        "total_timesteps": 10**12,
        "checkpoint_interval": 10**9,
    }
    trainer = pufferl.PuffeRL(config, Cartpole(workload.envs, seed=seed), make_policy())
    trainer.print_dashboard = lambda: None
    trainer.utilization.stop()
    return trainer


def main():
    started = time.perf_counter()
    import torch

    workload, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
    torch.set_num_threads(json.loads(sys.argv[3])["threads"])
    torch.manual_seed(seed)
    # Importing it leaves a link in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = make_trainer(workload, seed)

        def iterate():
            trainer.evaluate()
            trainer.train()
            return trainer.global_step, math.nan  # Its episodes end at 200 steps.

        measure(workload, started, iterate)


if __name__ == "__main__":
    main()
