"""What a fragment costs the driver, beside a bare Ray call, and with aggregators.

The workers are Ray actors that hand back one fragment again and again, and drop the weights that
they are sent. They share the machine's cores, so the driver's own CPU time is what counts, over
all its threads. Run it with OMP_NUM_THREADS=1, or idle threads that spin would count too.
"""

import statistics
import time

import numpy as np
import ray

from rollflow import start_ray
from rollflow.execution import (
    AggregatedRollouts,
    BroadcastUpdateLearnerWeights,
    ConcatBatches,
    ParallelRollouts,
)
from rollflow.policies import IMPALAPolicy
from rollflow.workers import RolloutWorker, WorkerSet

WORKERS, IN_FLIGHT, ROUNDS, SECONDS = 4, 2, 11, 1
FRAGMENTS_PER_BATCH = 8
CASES = {
    "CartPole, 2 x 16 steps": ("CartPole-v1", 2, 16),
    "CartPole, 16 x 32 steps": ("CartPole-v1", 16, 32),
    "Pong, 4 x 32 steps": ("ALE/Pong-v5", 4, 32),
}


class CostsNothing(RolloutWorker):
    fragment = None

    def sample(self):
        self.fragment = self.fragment or super().sample()
        return self.fragment

    def receive_weights(self, weights):
        pass


class Bare:
    def __init__(self, size):
        self.fragment = np.zeros(size, np.uint8)

    def sample(self, weights):
        return self.fragment


class AlwaysUpdated:
    weights_updated = property(lambda self: True, lambda self, value: None)


def bare_calls(fragment_bytes, weight_bytes):
    """One array of weights goes out with each call, and one array comes back."""
    actors = [ray.remote(num_cpus=0)(Bare).remote(fragment_bytes) for _ in range(WORKERS)]
    weights = np.ones(weight_bytes, np.uint8)
    calls = {actor.sample.remote(weights): actor for actor in actors * IN_FLIGHT}
    while True:
        [done], _ = ray.wait(list(calls))
        yield ray.get(done)
        actor = calls.pop(done)
        calls[actor.sample.remote(weights)] = actor


def with_weights(items, workers, interval):
    """Takes a new snapshot of the policy after every `interval` items, as IMPALA does."""
    broadcast = BroadcastUpdateLearnerWeights(AlwaysUpdated(), workers, interval)
    return items.zip_with_source_actor().for_each(broadcast).for_each(lambda pair: pair[1])


def cpu_ms(stream):
    """This process's CPU time for one item."""
    for _ in range(4 * WORKERS):
        next(stream)
    began, started, items = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - began < SECONDS:
        next(stream)
        items += 1
    return 1000 * (time.process_time() - started) / items


def measure(env, envs, length):
    """Returns the median milliseconds for a fragment by each route, taken in turns."""
    arguments = {"env_creator": env, "policy_spec": IMPALAPolicy, "num_envs": envs}
    arguments["rollout_fragment_length"] = length
    direct, aggregated = (WorkerSet(RolloutWorker(**arguments)) for _ in range(2))
    for workers in (direct, aggregated):
        workers.start_remotes(CostsNothing, WORKERS, 1, 0, arguments)
    local, size = direct.local_worker(), FRAGMENTS_PER_BATCH * envs * length
    local.learn_on_batch(local.sample())  # Learning changes how this process allocates memory.
    [weights] = local.packed_weights().values()

    def fragments():
        return ParallelRollouts(direct, mode="async", num_async=IN_FLIGHT)

    batches = AggregatedRollouts(aggregated, 2).combine(ConcatBatches(size)).gather_async(IN_FLIGHT)
    joined = with_weights(fragments(), direct, FRAGMENTS_PER_BATCH).combine(ConcatBatches(size))
    streams = {
        "worker": (iter(local.sample, None), 1),
        "bare": (bare_calls(local.sample().size_bytes(), weights.buffer.nbytes), 1),
        "each": (with_weights(fragments(), direct, 1), 1),
        "joined": (joined, FRAGMENTS_PER_BATCH),
        "aggregated": (with_weights(batches, aggregated, 1), FRAGMENTS_PER_BATCH),
    }
    rounds = [{n: cpu_ms(one) / per for n, (one, per) in streams.items()} for _ in range(ROUNDS)]
    direct.stop()
    aggregated.stop()
    return {name: statistics.median(one[name] for one in rounds) for name in streams}


def main():
    start_ray()
    results = {name: measure(*case) for name, case in CASES.items()}
    print("\n| Fragment | Bare Ray call, ms | With new weights each, ms | Ratio |")
    print("|---|" + "--:|" * 3)
    for name, ms in results.items():
        print(f"| {name} | {ms['bare']:.2f} | {ms['each']:.2f} | {ms['each'] / ms['bare']:.2f} |")
    print("\n| Fragment | Driver, ms | With aggregators, ms | Ratio | Worker, ms ", end="")
    print("| Workers fed | With aggregators |\n|---|" + "--:|" * 6)
    for name, ms in results.items():
        alone, aided, worker = ms["joined"], ms["aggregated"], ms["worker"]
        print(f"| {name} | {alone:.2f} | {aided:.2f} | {aided / alone:.2f} | {worker:.1f} ", end="")
        print(f"| {worker / alone:.0f} | {worker / aided:.0f} |")


if __name__ == "__main__":
    main()
