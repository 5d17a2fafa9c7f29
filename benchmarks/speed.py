"""Environment steps per second of whole training, beside the peers.

Each system runs in a process of its own. They take turns, one seed a round, so that a change in
the machine's speed falls on all alike. Each figure is the median over the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from chart import draw_speeds

HERE = Path(__file__).parent


class System(NamedTuple):
    name: str
    script: str
    options: dict
    peer: str | None = None
    """The folder of a peer's environment."""


def ours(name, **options):
    return System(f"Rollflow, {name}", "run_rollflow.py", options)


def sb3_like(name, peer, package, **options):
    return [
        System(
            f"{name}, {label}",
            "run_sb3.py",
            {"package": package, "threads": threads, **options},
            peer,
        )
        for threads, label in [(1, "1 thread"), (2, "2 threads")]
    ]


STOCK = [
    *sb3_like("Stable-Baselines3", "sb3", "stable_baselines3"),
    *sb3_like("SBX", "sbx", "sbx"),
    ours("PyTorch", compile=True),
    ours("TensorFlow", compile=True, framework="tf2"),
]
SYSTEMS = {
    "ppo-cartpole": [
        *STOCK,
        ours("PyTorch, eager", compile=False),
        ours("PyTorch, own model and loss", compile=True, own_parts=True),
        ours("PyTorch, 2 workers", compile=True, workers=2),
        ours("PyTorch, native vector env", compile=True, native=True),
    ],
    "ppo-pendulum": STOCK,
    "dqn-cartpole": STOCK,
    "dqn-cartpole-by-8": STOCK,
    "impala-cartpole": [
        System("RLlib 1.13, 1 thread", "run_rllib1.py", {"threads": 1}, "rllib1"),
        System("RLlib 1.13, 2 threads", "run_rllib1.py", {"threads": 2}, "rllib1"),
        ours("PyTorch", compile=True),
        ours("TensorFlow", compile=True, framework="tf2"),
    ],
    "ppo-pong": [system for system in STOCK if system.peer != "sbx"],
}
FLOOR = System("Floor", "floor.py", {})


def run(system, peers, workload, seed):
    python = peers / system.peer / "bin/python" if system.peer else sys.executable
    command = [python, HERE / system.script, workload, str(seed), json.dumps(system.options)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def median(runs, key):
    return statistics.median(figures[key] for figures in runs)


def report(workload, runs):
    """Prints the table, and gives each system's steps a second."""
    speeds = {name: median(each, "steps_per_s") for name, each in runs.items()}
    fastest_peer = max(speeds[system.name] for system in SYSTEMS[workload] if system.peer)
    print(f"\n| {workload} | Steps/s | Range | Ratio | Start, s | Warm-up, s | Peak MiB | Return |")
    print("|---|" + "--:|" * 7)
    for name, each in runs.items():
        low, high = (extreme(f["steps_per_s"] for f in each) for extreme in (min, max))
        cells = [f"{speeds[name]:,.0f}", f"{low:,.0f} to {high:,.0f}"]
        cells.append(f"{speeds[name] / fastest_peer:.2f}")
        if name == FLOOR.name:
            parts = median(each, "env_us"), median(each, "products_us")
            name = "Floor: {:,.1f} µs of environment and {:,.1f} of products a step".format(*parts)
            cells += [""] * 4
        else:
            cells += [f"{median(each, key):.1f}" for key in ("start_s", "warm_up_s")]
            cells += [f"{median(each, key):,.0f}" for key in ("peak_mib", "return")]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return speeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SYSTEMS), help="by default, all")
    parser.add_argument("--peers", type=Path, required=True, help="holds the peers' environments")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw the results")
    arguments = parser.parse_args()
    speeds = {}
    for workload in arguments.workloads:
        runs = {}
        for seed in range(arguments.rounds):
            for system in (*SYSTEMS[workload], FLOOR):
                print(f"{workload}, round {seed + 1}: {system.name}", file=sys.stderr)
                runs.setdefault(system.name, []).append(
                    run(system, arguments.peers, workload, seed)
                )
        speeds[workload] = report(workload, runs)
    if arguments.chart:
        draw_speeds(speeds, arguments.chart)


if __name__ == "__main__":
    main()
