"""Times one RLlib program, PPO's defaults on CartPole, on RLlib 1.13 and on `rollflow.rllib`.

    python benchmarks/rllib_program.py --peer .peers/rllib1/bin/python

Each run trains until the mean return is 150. The two take turns, a seed at a time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

PROGRAM = """
import json, sys, time
import ray
from ray.rllib.agents.ppo import PPOTrainer

START_RAY
trainer = PPOTrainer({"framework": "torch", "seed": int(sys.argv[1])}, "CartPole-v0")
started = time.perf_counter()
while not (result := trainer.train())["episode_reward_mean"] >= 150:
    pass
print(json.dumps([result["timesteps_total"], time.perf_counter() - started]))
"""
# That Ray would swap a loopback address for the machine's routable one.
OLD_RAY = """
ray._private.services.get_node_ip_address = lambda *_: "127.0.0.1"
ray.init(include_dashboard=False, log_to_driver=False)
"""


def run(python, source, seed):
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("OMP_NUM_THREADS", None)
    command = [python, "-c", source, str(seed)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=".peers/rllib1/bin/python")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    ours = PROGRAM.replace("ray.rllib", "rollflow.rllib").replace("START_RAY", "")
    sides = {"RLlib 1.13": (options.peer, PROGRAM.replace("START_RAY", OLD_RAY))}
    sides["Rollflow"] = sys.executable, ours
    rates = {name: [] for name in sides}
    for seed in range(options.seeds):
        for name, side in sides.items():
            steps, seconds = run(*side, seed)
            rates[name].append(steps / seconds)
            print(f"{name}, seed {seed}: {steps:,} steps in {seconds:.1f} s", flush=True)
    theirs, ours = map(statistics.median, rates.values())
    print(f"Median steps per second: {theirs:,.0f} and {ours:,.0f}, or {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
