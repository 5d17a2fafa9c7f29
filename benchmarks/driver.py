"""How many fragments and weight updates a second the driver can handle.

The workers are Ray actors that hand back one fragment again and again, and drop the weights that
they are sent. They share the machine's cores, so the driver's own CPU time is what counts.
Run it with OMP_NUM_THREADS=1, or idle threads that spin would count too.
"""

import time

from rollflow import start_ray
from rollflow.execution import (
    BroadcastUpdateLearnerWeights,
    ConcatBatches,
    ParallelRollouts,
)
from rollflow.policies import IMPALAPolicy
from rollflow.workers import RolloutWorker, WorkerSet

WORKERS = 4
SECONDS = 4
CASES = {"CartPole, 16 x 32 steps": ("CartPole-v1", 16), "Pong, 4 x 32 steps": ("ALE/Pong-v5", 4)}


class CostsNothing(RolloutWorker):
    fragment = None

    def sample(self):
        self.fragment = self.fragment or super().sample()
        return self.fragment

    def receive_weights(self, weights, global_vars):
        pass


class AlwaysUpdated:
    weights_updated = property(lambda self: True, lambda self, value: None)


def rate(step):
    """Calls for each second of this process's CPU time, over all its threads."""
    for _ in range(4 * WORKERS):
        step()
    began, started, calls = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - began < SECONDS:
        step()
        calls += 1
    return calls / (time.process_time() - started)


def plan(workers, batch_size, with_weights):
    """IMPALA's, without its learner. The weights change once a batch."""
    fragments = ParallelRollouts(workers, mode="async", num_async=2).zip_with_source_actor()
    if with_weights:
        fragments = fragments.for_each(BroadcastUpdateLearnerWeights(AlwaysUpdated(), workers, 2))
    concat = ConcatBatches(batch_size)
    return fragments.for_each(lambda pair: concat(pair[1]))


def main():
    start_ray()
    print("\n| Fragment | Fragments/s | With new weights each | A real worker's | Workers fed |")
    print("|---|" + "--:|" * 4)
    for name, (env, envs) in CASES.items():
        arguments = {"env_creator": env, "policy_spec": IMPALAPolicy, "num_envs": envs}
        arguments["rollout_fragment_length"] = 32
        workers = WorkerSet(RolloutWorker(**arguments))
        real = rate(workers.local_worker().sample)
        workers.start_remotes(CostsNothing, WORKERS, 1, 0, arguments)
        plans = (plan(workers, 2 * 32 * envs, with_weights) for with_weights in (False, True))
        alone, both = (rate(one.__next__) for one in plans)
        print(f"| {name} | {alone:,.0f} | {both:,.0f} | {real:,.1f} | {both / real:,.0f} |")
        workers.stop()


if __name__ == "__main__":
    main()
