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

from workloads import WORKLOADS

HERE = Path(__file__).parent
PEERS = {
    "Stable-Baselines3, 1 thread": {"threads": 1},
    "Stable-Baselines3, 2 threads": {"threads": 2},
}
OURS = {
    "Rollflow, compiled": {"compile": True},
    "Rollflow, eager": {"compile": False},
    "Rollflow, compiled, 2 workers": {"compile": True, "workers": 2},
    "Rollflow, eager, 2 workers": {"compile": False, "workers": 2},
    "Rollflow, compiled, native vector env": {"compile": True, "native": True},
}


def run(python, script, workload, seed, options):
    command = [python, HERE / script, workload, str(seed), json.dumps(options)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def report(workload, runs):
    def median(name, key):
        return statistics.median(figures[key] for figures in runs[name])

    fastest_peer = max(median(name, "steps_per_s") for name in PEERS)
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
    parser.add_argument("--sb3-python", required=True, help="a Python with Stable-Baselines3")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    systems = [
        (arguments.sb3_python, "run_sb3.py", PEERS),
        (sys.executable, "run_rollflow.py", OURS),
    ]
    for workload in WORKLOADS:
        runs = {}
        for seed in range(arguments.rounds):
            for python, script, variants in systems:
                for name, options in variants.items():
                    print(f"{workload}, round {seed + 1}: {name}", file=sys.stderr)
                    runs.setdefault(name, []).append(run(python, script, workload, seed, options))
        report(workload, runs)


if __name__ == "__main__":
    main()
