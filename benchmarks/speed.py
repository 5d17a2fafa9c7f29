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


EVERY_SYSTEM = [
    *sb3_like("Stable-Baselines3", "sb3", "stable_baselines3"),
    *sb3_like("SBX", "sbx", "sbx"),
    ours("PyTorch", compile=True),
    ours("PyTorch, eager", compile=False),
    ours("TensorFlow", compile=True, framework="tf2"),
]
SYSTEMS = {
    "ppo-cartpole": [
        *EVERY_SYSTEM,
        ours("PyTorch, 2 workers", compile=True, workers=2),
        ours("TensorFlow, 2 workers", compile=True, framework="tf2", workers=2),
        ours("PyTorch, native vector env", compile=True, native=True),
    ],
    "ppo-pendulum": EVERY_SYSTEM,
    "dqn-cartpole": [
        *EVERY_SYSTEM,
        *sb3_like("Stable-Baselines3, 8 updates at a time", "sb3", "stable_baselines3", together=8),
        *sb3_like("SBX, 8 updates at a time", "sbx", "sbx", together=8),
        ours("PyTorch, 8 updates at a time", compile=True, together=8),
        ours("TensorFlow, 8 updates at a time", compile=True, framework="tf2", together=8),
    ],
    "impala-cartpole": [
        System("RLlib 1.13, 1 thread", "run_rllib1.py", {"threads": 1}, "rllib1"),
        System("RLlib 1.13, 2 threads", "run_rllib1.py", {"threads": 2}, "rllib1"),
        ours("PyTorch", compile=True),
        ours("TensorFlow", compile=True, framework="tf2"),
    ],
}


def run(system, peers, workload, seed):
    python = peers / system.peer / "bin/python" if system.peer else sys.executable
    command = [python, HERE / system.script, workload, str(seed), json.dumps(system.options)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def report(workload, runs):
    def median(name, key):
        return statistics.median(figures[key] for figures in runs[name])

    fastest_peer = max(median(s.name, "steps_per_s") for s in SYSTEMS[workload] if s.peer)
    print(f"\n| {workload} | Steps/s | Range | Ratio | Start, s | Warm-up, s | Peak MiB | Return |")
    print("|---|" + "--:|" * 7)
    for name in runs:
        speeds = [figures["steps_per_s"] for figures in runs[name]]
        print(
            f"| {name} | {statistics.median(speeds):,.0f} "
            f"| {min(speeds):,.0f} to {max(speeds):,.0f} "
            f"| {statistics.median(speeds) / fastest_peer:.2f} | {median(name, 'start_s'):.1f} "
            f"| {median(name, 'warm_up_s'):.1f} | {median(name, 'peak_mib'):,.0f} "
            f"| {median(name, 'return'):.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SYSTEMS), help="by default, all")
    parser.add_argument("--peers", type=Path, required=True, help="holds the peers' environments")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        runs = {}
        for seed in range(arguments.rounds):
            for system in SYSTEMS[workload]:
                print(f"{workload}, round {seed + 1}: {system.name}", file=sys.stderr)
                runs.setdefault(system.name, []).append(
                    run(system, arguments.peers, workload, seed)
                )
        report(workload, runs)


if __name__ == "__main__":
    main()
