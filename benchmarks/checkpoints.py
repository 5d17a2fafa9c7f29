"""What saving and restoring cost as a run grows tenfold, in time and in extra memory.

Each case runs in a process of its own. A time is the median over the rounds.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROUNDS = 5
CASES = {"environments": (128, 1280), "policies": (10, 100), "replay rows": (50_000, 500_000)}


def trainer_with(what, count):
    """A trainer, and the bytes of its replay buffer."""
    from rollflow import SampleBatch
    from rollflow.algorithms import DQNTrainer, PPOTrainer
    from rollflow.batches import MultiAgentReplayBuffer
    from rollflow.execution import Replay, StandardMetricsReporting

    if what == "replay rows":
        buffer, rng = MultiAgentReplayBuffer(capacity=count), np.random.default_rng(0)
        for _ in range(count // 1000):
            obs = rng.random((1001, 256), np.float32)
            buffer.add_batch(SampleBatch(obs=obs[:-1], new_obs=obs[1:], rewards=obs[1:, 0]))

        def plan(workers, config):
            return StandardMetricsReporting(Replay(local_buffer=buffer), workers, config)

        trainer = DQNTrainer.with_updates(execution_plan=plan)({"env": "CartPole-v1"})
        return trainer, buffer.stats()["bytes"]
    config = {"env": "CartPole-v1", "compile": False, "num_sgd_iter": 1}
    if what == "environments":
        config |= {"num_envs_per_worker": count, "train_batch_size": 8 * count}
    else:
        names = [f"policy_{number}" for number in range(count)]
        config["env"] = "pettingzoo.classic.rps.rps:parallel_env"
        config["multiagent"] = {"policies": names, "policy_mapping_fn": lambda _: names[0]}
    (trainer := PPOTrainer(config)).train()
    return trainer, 0


def resident_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def measure(what, count):
    from rollflow import load_policy

    trainer, size = trainer_with(what, count)
    policy_id = next(iter(trainer.workers.local_worker().policy_map))
    acts = {"save": trainer.save, "restore": trainer.restore}
    acts["load_policy"] = lambda folder: load_policy(folder, policy_id)
    seconds, extra = {name: [] for name in acts}, dict.fromkeys(acts, 0)
    with trainer, tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS):
            for name, act in acts.items():
                Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
                before, started = resident_bytes("VmRSS"), time.perf_counter()
                act(folder)
                seconds[name].append(time.perf_counter() - started)
                extra[name] = max(extra[name], resident_bytes("VmHWM") - before)
    shares = {name: size and value / size for name, value in extra.items()}
    print(json.dumps([{name: statistics.median(each) for name, each in seconds.items()}, shares]))


def main():
    print(
        "| Of | Count | Save, s | Restore, s | `load_policy`, s | Extra memory over the buffer's |"
    )
    print("|---|" + "--:|" * 5)
    for what, counts in CASES.items():
        for count in counts:
            command = [sys.executable, __file__, what, str(count)]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            seconds, shares = json.loads(output.splitlines()[-1])
            memory = "{save:.2f}, {restore:.2f}".format(**shares) if what == "replay rows" else ""
            times = " | ".join(f"{value:.3f}" for value in seconds.values())
            print(f"| {what} | {count:,} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main()
