"""PPO on tensor CartPoles: Rollflow's stock plan, an eager PyTorch loop and a hand-compiled one.

Each runs in a process of its own, with empty compiler caches. It needs only PyTorch and
tests/gpu/requirements.txt. Without a GPU it runs a small size on the CPU, with fake GPUs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from workloads import PPOWorkload

FULL = PPOWorkload("TensorCartPole", 4096, 32, 16_384, 4, iterations=60, warm_up=60)
SMALL = PPOWorkload("TensorCartPole", 64, 32, 256, 4, iterations=60, warm_up=30)
GOAL = 450
SYSTEMS = {
    "Eager loop": {"compiled": False},
    "Hand-compiled loop": {"compiled": True},
    "Rollflow": {"num_gpus": 1},
    "Rollflow, compile=True": {"num_gpus": 1, "compile": True},
    "Rollflow, 2 towers": {"num_gpus": 2},
}


def put_all_towers_on_one_gpu():
    import torch

    from rollflow.backends.torch import devices
    from rollflow.backends.torch.updater import TorchUpdater

    devices.for_towers = lambda placement: [torch.device("cuda:0")] * placement.towers
    TorchUpdater.devices_for = staticmethod(devices.for_towers)


def with_rollflow(work, device, settings):
    import torch
    from run_rollflow import config_for

    from rollflow.algorithms import PPOTrainer
    from rollflow.envs.torch import TensorCartPole

    if device != "cpu" and torch.cuda.device_count() < settings["num_gpus"]:
        put_all_towers_on_one_gpu()
    config = config_for(work, 0, env=TensorCartPole, _fake_gpus=device == "cpu", **settings)
    trainer = PPOTrainer(config)

    def iterate():
        result = trainer.train()
        return result["timesteps_total"], result["episode_reward_mean"]

    return iterate


def measure(name, device, started):
    """Prints one system's figures. Every iteration ends by reading a number from the device."""
    import torch
    from gpu_loops import Loop

    work, settings = SMALL if device == "cpu" else FULL, SYSTEMS[name]
    is_loop = "compiled" in settings
    iterate = (
        Loop(work, device, **settings).iterate if is_loop else with_rollflow(work, device, settings)
    )
    history = [(*iterate(), time.time()) for _ in range(work.warm_up + work.iterations)]
    (steps_before, _, warm), (steps, _, ended) = history[work.warm_up - 1], history[-1]
    gpus = range(0 if device == "cpu" else torch.cuda.device_count())
    figures = {
        "steps_per_s": (steps - steps_before) / (ended - warm),
        "goal_s": next((at - started for _, mean, at in history if mean >= GOAL), None),
        "start_s": history[0][2] - started,
        "peak_mib": max(
            (torch.cuda.max_memory_allocated(gpu) / 2**20 for gpu in gpus), default=None
        ),
    }
    print(json.dumps(figures))


def run(name, device):
    command = [sys.executable, __file__, "--measure", name, device, str(time.time())]
    with tempfile.TemporaryDirectory() as cache:
        caches = ["ROLLFLOW_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
        env = os.environ | dict.fromkeys(caches, cache)
        done = subprocess.run(command, text=True, env=env, stdout=subprocess.PIPE)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def race(device):
    """Prints the table, and returns whether every system ran."""
    import torch

    work, runs = SMALL if device == "cpu" else FULL, {}
    where = "the CPU" if device == "cpu" else torch.cuda.get_device_name()
    print(
        f"PyTorch {torch.__version__} on {where}: {work.envs:,} environments x {work.steps} steps"
    )
    print(f"\n| System | Steps/s | Ratio | To {GOAL}, s | Start-up, s | Peak device MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in SYSTEMS:
        figures = runs[name] = run(name, device)
        cells = ["failed", "", "", "", ""]
        if figures:
            speed, eager = figures["steps_per_s"], runs["Eager loop"]
            rest = (figures[key] for key in ("goal_s", "start_s", "peak_mib"))
            cells = [f"{speed:,.0f}", f"{speed / eager['steps_per_s']:.2f}" if eager else ""]
            cells += ["" if x is None else f"{x:,.1f}" for x in rest]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return all(runs.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        name, device, started = options.measure
        return measure(name, device, float(started))
    import torch

    return sys.exit(not race("cuda:0" if torch.cuda.is_available() and not options.cpu else "cpu"))


if __name__ == "__main__":
    main()
