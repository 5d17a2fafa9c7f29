"""What prioritised replay costs in time as it grows, and in memory on Atari."""

import statistics
import time

import numpy as np
import psutil

from rollflow.batches import MultiAgentReplayBuffer
from rollflow.policies import RandomPolicy
from rollflow.policies.methods.dqn import DQNPolicy
from rollflow.workers import RolloutWorker

CAPACITIES = 100_000, 1_000_000
ATARI_STEPS = 100_000


def full_buffer(capacity):
    worker = RolloutWorker(
        env_creator="CartPole-v1", policy_spec=DQNPolicy, rollout_fragment_length=5000
    )
    buffer, batch = MultiAgentReplayBuffer(capacity=capacity, replay_batch_size=64), worker.sample()
    while len(buffer) < capacity:
        buffer.add_batch(batch)
    return buffer


def microseconds(buffer, rng, repeats=1000):
    started = time.perf_counter()
    for errors in rng.exponential(size=(repeats, 64)):
        rows = buffer.replay()["default_policy"]
        buffer.update_priorities({"default_policy": (rows["batch_indexes"], errors)})
    return 1e6 * (time.perf_counter() - started) / repeats


def time_by_capacity():
    buffers, rng = [full_buffer(capacity) for capacity in CAPACITIES], np.random.default_rng(0)
    turns = [[microseconds(buffer, rng) for buffer in buffers] for _ in range(7)]
    print("| Capacity | Drawing 64 rows and updating their priorities, µs |\n|--:|--:|")
    for capacity, times in zip(CAPACITIES, zip(*turns, strict=True), strict=True):
        print(f"| {capacity:,} | {statistics.median(times):.0f} |")


def atari_memory():
    """Fragments of 4 steps are the worst case for keeping each frame once."""
    worker = RolloutWorker(
        env_creator="ALE/Pong-v5", policy_spec=RandomPolicy, rollout_fragment_length=4, num_envs=8
    )
    worker.sample()
    before = psutil.Process().memory_info().rss
    buffer = MultiAgentReplayBuffer(capacity=ATARI_STEPS)
    while buffer.stats()["rows_added"] < 1.2 * ATARI_STEPS:
        buffer.add_batch(worker.sample())
    grown, own = psutil.Process().memory_info().rss - before, buffer.stats()["bytes"]
    print(
        f"\n{len(buffer):,} Pong steps: {own / 1e6:.0f} MB counted, {grown / 1e6:.0f} MB resident"
    )


if __name__ == "__main__":
    time_by_capacity()
    atari_memory()
