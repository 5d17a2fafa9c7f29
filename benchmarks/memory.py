"""Memory as a compiled `ppo-cartpole` run goes on."""

import psutil
from run_rollflow import config_for
from workloads import WORKLOADS, peak_memory_mib

from rollflow.algorithms import PPOTrainer


def main():
    print("\n| Steps | Peak MiB | Resident MiB |\n|--:|--:|--:|")
    with PPOTrainer(config_for(WORKLOADS["ppo-cartpole"], seed=0, compile=True)) as trainer:
        for mark in (100_000, 300_000, 1_000_000):
            while trainer.train()["timesteps_total"] < mark:
                pass
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"| {mark:,} | {peak_memory_mib():.1f} | {resident:.1f} |")


if __name__ == "__main__":
    main()
