"""Environment steps per second of whole training, beside the peers.

Each system runs in a process of its own. They take turns, one seed a round, so that a change in
the machine's speed falls on all alike. Each figure is the median over the rounds. Every
run begins with empty compiler caches, and Rollflow's speed settings are at their defaults. A
peer's first round is on one thread and on two, and the clearly slower of these goes no further.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from chart import NO_PEERS, draw_speeds

HERE = Path(__file__).parent


class System(NamedTuple):
    name: str
    script: str
    options: dict
    peer: str | None = None
    """The folder of a peer's environment."""


def ours(name, **options):
    return System(f"Rollflow, {name}", "run_rollflow.py", options)


def peer(name, folder, script=None, **options):
    """A peer twice: on one thread and on two."""
    script = script or f"run_{folder}.py"
    return [
        System(f"{name}, {label}", script, {"threads": threads, **options}, folder)
        for threads, label in [(1, "1 thread"), (2, "2 threads")]
    ]


OURS = [ours("PyTorch"), ours("TensorFlow", framework="tf2")]
# These compile the environment too, so they are no match for the peers' work.
PURE = [ours("PyTorch, tensor CartPole", tensors=True), *peer("Pure JAX", "rejax")]
STOCK = [
    *peer("Stable-Baselines3", "sb3", package="stable_baselines3"),
    *peer("SBX", "sbx", "run_sb3.py", package="sbx"),
    *OURS,
]
SYSTEMS = {
    "first-minute": STOCK,
    "ppo-cartpole": [
        *peer("TorchRL", "torchrl"),
        *STOCK,
        ours("PyTorch, eager", compile=False),
        ours("PyTorch, own model and loss", own_parts=True),
        ours("PyTorch, 2 workers", workers=2),
        ours("PyTorch, native vector env", native=True),
        *PURE,
    ],
    "ppo-wide": [*peer("PufferLib", "pufferlib"), *OURS, *PURE],
    "ppo-pendulum": STOCK,
    "sac-pendulum": STOCK,
    "dqn-cartpole": STOCK,
    "impala-cartpole": [*peer("RLlib 1.13", "rllib1"), *OURS],
    "ppo-pong": [system for system in STOCK if system.peer != "sbx"],
}
FLOOR = System("Floor", "floor.py", {})


def run(system, peers, workload, seed):
    python = peers / system.peer / "bin/python" if system.peer else sys.executable
    command = [python, HERE / system.script, workload, str(seed), json.dumps(system.options)]
    with tempfile.TemporaryDirectory() as cache:
        empty = dict.fromkeys(["ROLLFLOW_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], cache)
        env = {**os.environ, **empty, "BENCHMARK_STARTED": str(time.time())}
        output = subprocess.check_output(command, text=True, env=env)
    return json.loads(output.splitlines()[-1])


def median(runs, key):
    return statistics.median(figures[key] for figures in runs)


def mean_and_error(values):
    if any(map(math.isnan, values)):
        return ""
    error = statistics.stdev(values) / len(values) ** 0.5 if values[1:] else math.nan
    return f"{statistics.mean(values):,.0f} ± {error:,.0f}"


def measure_all(workload, systems, peers, rounds):
    """Gives each system's figures, one dict for each round."""
    runs = {system.name: [] for system in systems}
    for seed in range(rounds):
        for system in systems:
            print(f"{workload}, round {seed + 1}: {system.name}", file=sys.stderr)
            runs[system.name].append(run(system, peers, workload, seed))
        first = [(system, runs[system.name][0]["steps_per_s"]) for system in systems]
        systems = [
            system
            for system, speed in first
            if not system.peer or all(speed > 0.9 * x for s, x in first if s.peer == system.peer)
        ]
    return {system.name: runs[system.name] for system in systems}


def report(workload, runs):
    """Prints the table, and gives each system's steps a second."""
    speeds = {name: median(each, "steps_per_s") for name, each in runs.items()}
    peers = [speed for name, speed in speeds.items() if not name.startswith(NO_PEERS)]
    print(f"\n| {workload} | Steps/s | Range | Ratio | Start, s | Warm-up, s | Peak MiB | Return |")
    print("|---|" + "--:|" * 7)
    for name, each in runs.items():
        low, high = (extreme(f["steps_per_s"] for f in each) for extreme in (min, max))
        cells = [f"{speeds[name]:,.0f}", f"{low:,.0f} to {high:,.0f}"]
        cells.append(f"{speeds[name] / max(peers):.2f}" if peers else "")
        if name == FLOOR.name:
            parts = median(each, "env_us"), median(each, "products_us")
            name = "Floor: {:,.2f} µs of environment and {:,.1f} of products a step".format(*parts)
            cells += [""] * 4
        else:
            cells += [f"{median(each, key):.1f}" for key in ("start_s", "warm_up_s")]
            cells += [f"{median(each, 'peak_mib'):,.0f}"]
            cells += [mean_and_error([figures["return"] for figures in each])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SYSTEMS), help="by default, all")
    parser.add_argument("--peers", type=Path, required=True, help="holds the peers' environments")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--systems", default="", help="a pattern for the names of those to run")
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    arguments = parser.parse_args()
    speeds = {}
    for workload in arguments.workloads:
        systems = [s for s in (*SYSTEMS[workload], FLOOR) if re.search(arguments.systems, s.name)]
        runs = measure_all(workload, systems, arguments.peers, arguments.rounds)
        speeds[workload] = report(workload, runs)
    if arguments.chart:
        draw_speeds(speeds, arguments.chart)


if __name__ == "__main__":
    main()
