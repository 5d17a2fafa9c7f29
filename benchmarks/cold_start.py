"""Seconds from starting a process to a 100-episode mean of 450 on CartPole-v1."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GOAL = 450
# The peer gets settings that are tuned for this task, and also ours.
SB3_SETTINGS = {
    "tuned": {"n_steps": 32, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8},
    "with our defaults": {"n_steps": 256, "n_epochs": 10},
}
SB3 = f"""
import json, sys, torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

torch.set_num_threads(1)
seed, settings = int(sys.argv[1]), json.loads(sys.argv[2])
envs = make_vec_env("CartPole-v1", 8, seed=seed)
model = PPO("MlpPolicy", envs, 1e-3, batch_size=256, seed=seed, device="cpu", **settings)
returns = [0]
while sum(returns) / len(returns) < {GOAL}:
    model.learn(2048, reset_num_timesteps=False)
    returns = [episode["r"] for episode in model.ep_info_buffer]
"""


def commands(peers, seed):
    flags = (
        "--config",
        json.dumps({"seed": seed}),
        "--stop",
        json.dumps({"episode_reward_mean": GOAL}),
    )
    train = "-m", "rollflow", "train", "--run", "PPO", "--env", "CartPole-v1"
    yield "rollflow train", [sys.executable, *train, *flags]
    for name, settings in SB3_SETTINGS.items():
        python = peers.absolute() / "sb3/bin/python"
        yield f"Stable-Baselines3, {name}", [python, "-c", SB3, str(seed), json.dumps(settings)]


def seconds(command):
    with tempfile.TemporaryDirectory() as folder:
        no_cache = {**os.environ, "ROLLFLOW_CACHE_DIR": folder}
        started = time.perf_counter()
        subprocess.run(command, check=True, cwd=folder, env=no_cache, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="holds the peers' environments")
    peers, times = parser.parse_args().peers, {}
    for seed in range(5):
        for name, command in commands(peers, seed):
            times.setdefault(name, []).append(seconds(command))
    print("\n| | Median, s | Seeds 0 to 4 |\n|---|--:|--:|")
    for name, each in times.items():
        print(f"| {name} | {statistics.median(each):.1f} | {', '.join(f'{x:.1f}' for x in each)} |")


if __name__ == "__main__":
    main()
