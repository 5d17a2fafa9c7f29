"""PPO's returns on MuJoCo from the shipped experiment files, beside CleanRL's published ones."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXPERIMENTS = Path(__file__).parent.parent / "experiments" / "mujoco"
SEEDS = 0, 1, 2
# Mean and deviation over three seeds, from CleanRL's docs/benchmark/ppo_continuous_action.md.
CLEANRL = {
    "HalfCheetah": (1443, 46),
    "Hopper": (2383, 272),
    "Walker2d": (2288, 572),
    "InvertedPendulum": (963, 22),
}


def last_result(env, seed, out):
    """A run that is already in `out` goes on, or if it is finished is only read."""
    folder, file = out / f"{env}-{seed}", EXPERIMENTS / f"{env.lower()}-ppo.yaml"
    flags = ["--config", json.dumps({"seed": seed}), "--out", folder]
    flags += ["--resume"] if (folder / "checkpoint").exists() else []
    command = [sys.executable, "-m", "rollflow", "train", file, *flags]
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=one_thread)
    return json.loads((folder / "result.json").read_text().splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {e: [pool.submit(last_result, e, s, arguments.out) for s in SEEDS] for e in CLEANRL}
    print("| v4 | Seeds 0, 1 and 2 | Rollflow | CleanRL |\n|---|--:|--:|--:|")
    short = []
    for env, (theirs, deviation) in CLEANRL.items():
        returns = [run.result()["episode_reward_mean"] for run in runs[env]]
        mean, each = statistics.mean(returns), "; ".join(f"{x:,.0f}" for x in returns)
        ours = f"{mean:,.0f} ± {statistics.pstdev(returns):,.0f}"
        print(f"| {env} | {each} | {ours} | {theirs:,} ± {deviation} |")
        if mean < min(0.8 * theirs, theirs - 2 * deviation):
            short.append(env)
    if short:
        sys.exit(f"Both 20% and two deviations below CleanRL's: {', '.join(short)}")


if __name__ == "__main__":
    main()
