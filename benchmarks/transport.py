"""Shared memory beside Ray's object store: fragments to the driver, and weights to the workers.

The workers hand back a fragment that they sampled once, so that only the transport is timed. The
driver joins each round into one batch, as a plan would. The two take turns, on the same actors.
"""

import statistics
import time

from ale_py.vector_env import AtariVectorEnv

from rollflow.execution import ParallelRollouts
from rollflow.policies import IMPALAPolicy
from rollflow.workers import WorkerSet

TRANSPORTS = ("object_store", "shared_memory")
ROUNDS, REPEATS = 5, 60


def pong(context):
    return AtariVectorEnv("pong", context.num_envs, num_threads=1)  # Frames of 4 x 84 x 84.


CASES = {
    "CartPole, 16 x 32 steps": ("CartPole-v1", 16, 32),
    "CartPole, 16 x 256 steps": ("CartPole-v1", 16, 256),
    "Pong, 4 x 32 steps": (pong, 4, 32),
}


def arguments(case, transport):
    env, envs, steps = CASES[case]
    sizes = {"num_envs": envs, "rollout_fragment_length": steps}
    config = {"transport": transport}
    return {"env_creator": env, "policy_spec": IMPALAPolicy, "policy_config": config, **sizes}


def repeat_one_fragment(worker):
    vars(worker).pop("sample", None)
    fragment = worker.sample()
    worker.sample = lambda: fragment
    return sum(column.nbytes for column in fragment.values())


def milliseconds(step):
    for _ in range(10):
        step()
    started = time.perf_counter()
    for _ in range(REPEATS):
        step()
    return 1000 * (time.perf_counter() - started) / REPEATS


def measure(workers, case, transport):
    workers.rebuild(**arguments(case, transport))
    size = workers.foreach_worker(repeat_one_fragment)[-1]
    plan = ParallelRollouts(workers)

    def send_weights():
        workers.sync_weights()
        workers.foreach_worker(id)

    weights = workers.request_snapshot().result().size
    figures = {("fragments", size): milliseconds(plan.__next__)}
    plan.close()
    return figures | {("weights", weights): milliseconds(send_weights)}


def main():
    workers = WorkerSet.start(2, **arguments(next(iter(CASES)), "auto"))
    print("\n| Two workers | kB each | Object store, ms | Shared memory, ms |\n|---|--:|--:|--:|")
    for case in CASES:
        runs = [[measure(workers, case, name) for name in TRANSPORTS] for _ in range(ROUNDS)]
        for what, size in runs[0][0]:
            times = (statistics.median(run[i][what, size] for run in runs) for i in (0, 1))
            print(f"| {case}: {what} | {size / 1000:,.0f} |", *(f"{ms:.2f} |" for ms in times))
    workers.stop()


if __name__ == "__main__":
    main()
