"""A replay actor runs one caller's calls in the order in which they were sent."""

import subprocess
import sys

import numpy as np
import pytest

from rollflow import ConfigError
from rollflow.batches import MultiAgentReplayBuffer
from rollflow.dataflow import LocalIterator
from rollflow.execution import Replay, ReplayActor, StoreToReplayBuffer
from rollflow.testing import make_batch

pytestmark = pytest.mark.slow

P = "default_policy"
ROUNDS = 1000


@pytest.fixture
def ray(ray_cluster):
    import ray

    return ray


@pytest.fixture
def two_busy_processes():
    # Each has the priority of Ray's workers, and ends by itself if this process is killed.
    spin = "import os\nos.nice(15)\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
    yield
    for process in processes:
        process.kill()
        process.wait()


def numbered(number):
    """Every tenth is large enough to go through Ray's object store, which makes it arrive later."""
    infos = np.array([bytes(8 if number % 10 else 200_000)] * 8, object)
    return make_batch(rewards=np.full(8, number), infos=infos)


def test_a_draw_sees_the_store_sent_before_it_beside_two_busy_processes(ray, two_busy_processes):
    actor = ReplayActor.remote(learning_starts=0, capacity=8)
    storing = LocalIterator(map(numbered, range(ROUNDS))).for_each(
        StoreToReplayBuffer(actors=[actor])
    )
    draws = ray.get([actor.replay.remote() for _ in storing])
    seen = [batch and batch[P]["rewards"][0] for batch in draws]
    in_order = sum(drawn == number for number, drawn in enumerate(seen))
    assert in_order == ROUNDS


def test_any_calls_sent_at_once_give_what_a_local_buffer_gives(ray):
    settings = {"learning_starts": 0, "capacity": 16, "replay_batch_size": 4, "seed": 0}
    actor, local = ReplayActor.remote(**settings), MultiAgentReplayBuffer(**settings)
    rng, states, answers, expected = np.random.default_rng(0), [], [], []

    def call(method, *arguments):
        expected.append(getattr(local, method)(*arguments))
        answers.append(getattr(actor, method).remote(*arguments))

    for number in range(100):
        call("add_batch", make_batch(rewards=np.full(8, number)))
        newest = local.stats()["rows_added"] - 1 - np.arange(4)
        call("update_priorities", {P: (newest, rng.uniform(0, 9, 4))})
        call("replay")
        call("get_state")
        states.append(expected[-1])
        if number % 7 == 0:
            call("set_state", states[rng.integers(len(states))])
    assert repr(ray.get(answers)) == repr(expected)


def test_replay_waits_for_rows_from_any_process_and_again_after_the_actor_is_emptied(ray):
    actor = ReplayActor.remote(learning_starts=8, capacity=8)
    empty, replay = ray.get(actor.get_state.remote()), Replay(actors=[actor], num_async=1)
    fill = ray.remote(num_cpus=0)(lambda shard, batch: ray.get(shard.add_batch.remote(batch)))
    fill.remote(actor, numbered(1))
    assert next(replay)[P]["rewards"] == [1]
    ray.get(actor.set_state.remote(empty))
    assert next(replay)[P]["rewards"] == [1]  # It had been drawn ahead.
    fill.remote(actor, numbered(2))
    assert next(replay)[P]["rewards"] == [2]


@pytest.mark.parametrize(
    "option", [{"max_concurrency": 2}, {"allow_out_of_order_execution": True}], ids=str
)
def test_an_option_that_would_lose_the_order_is_refused(option):
    with pytest.raises(ConfigError, match="in the order in which they were sent"):
        ReplayActor.options(**option)
