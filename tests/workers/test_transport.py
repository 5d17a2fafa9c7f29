import gc
import os
import time
from pathlib import Path

import numpy as np
import pytest
import ray

from rollflow.execution import ParallelRollouts
from rollflow.testing import StandInPolicy
from rollflow.workers import WorkerSet
from tests.helpers import assert_same
from tests.policies.test_models import observing, pixels

pytestmark = pytest.mark.slow


class Heavy(StandInPolicy):
    """200 kB of weights, all equal. It reports their value, and how much they differ."""

    def get_weights(self):
        return {"w": np.full(25_000, float(self.w))}

    def set_weights(self, weights):
        self.w, self.spread = weights["w"][0], np.ptp(weights["w"])

    def compute_actions(self, obs, state=None, explore=True):
        actions, state, extras = super().compute_actions(obs)
        return actions, state, extras | {"w": np.tile([self.w, self.spread], (len(obs), 1))}


def segments_of(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split("memfd:")[1].split()[0] for line in lines if "memfd:rollflow" in line}


@pytest.fixture(scope="module")
def workers(ray_cluster):
    workers = WorkerSet.start(1, **arguments("auto", 8))
    yield workers
    workers.stop()


def arguments(transport, side):
    return {
        "env_creator": observing(pixels(side, side, 4)),
        "policy_spec": Heavy,
        "rollout_fragment_length": 8,
        "policy_config": {"transport": transport, "seed": 0},
    }


def test_every_transport_gives_the_same_fragments_even_when_all_slots_are_kept_full(workers):
    results = {}
    for transport in ("object_store", "shared_memory"):
        workers.rebuild(**arguments(transport, 84))
        plan = ParallelRollouts(workers, mode="async", num_async=3)
        results[transport] = [dict(batch) for batch in plan.take(40)]
        plan.close()
    assert_same(*results.values())


@pytest.mark.parametrize(
    ("transport", "side", "segments"),
    [("object_store", 84, 0), ("auto", 8, 1), ("auto", 84, 2), ("shared_memory", 8, 2)],
)
def test_what_travels_in_shared_memory(workers, transport, side, segments):
    workers.rebuild(**arguments(transport, side))
    plan = ParallelRollouts(workers)
    plan.take(3)
    workers.foreach_worker(lambda _: gc.collect())
    pid = workers.foreach_worker(lambda _: os.getpid())[1]
    assert len(segments_of(pid)) == segments
    plan.close()


def test_a_busy_worker_takes_each_version_whole_and_in_order(workers):
    workers.rebuild(**arguments("shared_memory", 8))
    [actor], policy = workers.remote_workers(), workers.local_worker().get_policy()
    actor.apply.remote(lambda _: time.sleep(0.5))
    fragments = []
    for version in range(1, 81):  # More than there are slots.
        policy.w = version
        workers.sync_weights()
        fragments.append(actor.sample.remote())
    seen = [batch["w"][0].tolist() for batch in ray.get(fragments)]
    assert seen == [[version, 0] for version in range(1, 81)]
