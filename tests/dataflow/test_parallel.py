import os
import queue
import time

import pytest
import ray

from rollflow.dataflow import (
    LocalIterator,
    PlanStalledError,
    from_actors,
    from_items,
    from_iterators,
    from_range,
)
from rollflow.execution import Dequeue, get_shared_metrics

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Counter:
    def __init__(self, name, delay=0.0):
        self.name, self.delay, self.calls = name, delay, 0

    def sample(self):
        time.sleep(self.delay)
        self.calls += 1
        return f"{self.name}{self.calls}"

    def count(self):
        return self.calls


def counters(*delays):
    actor = ray.remote(num_cpus=0)(Counter)
    actors = [actor.remote(name, delay) for name, delay in zip("ab", delays, strict=False)]
    ray.get([actor.count.remote() for actor in actors])
    return actors


def test_stages_run_on_the_actors():
    shards = from_range(8).filter(lambda x: x != 1).combine(lambda x: [x, x]).batch(3).flatten()
    items = list(shards.for_each(lambda x: (os.getpid(), x)).gather_sync())
    assert [x for _, x in items] == [0, 4, 0, 4, 2, 5, 2, 5, 3, 6, 3, 6, 7, 7]
    assert len({pid for pid, _ in items} - {os.getpid()}) == 2


def test_uneven_shards_lose_nothing():
    assert list(from_items("abcde").batch_across_shards()) == [["a", "b"], ["c", "d"], ["e"]]


def test_a_union_keeps_each_sides_stages_and_repeat_starts_over():
    left = from_iterators([lambda: iter([1, 2])], repeat=True).for_each(lambda x: -x)
    joined = left.union(from_iterators([[7], []], repeat=True)).for_each(lambda x: 10 * x)
    assert joined.num_shards() == 3
    assert joined.gather_sync().take(6) == [-10, 70, -20, 70, -10, 70]


def test_synchronous_gathering_never_works_ahead():
    actors = counters(0, 0)
    rounds = from_actors(actors).batch_across_shards()
    assert rounds.take(2) == [["a1", "b1"], ["a2", "b2"]]
    assert ray.get([actor.count.remote() for actor in actors]) == [2, 2]


def test_a_round_robin_waits_for_a_synchronous_round_but_async_does_not():
    actors = counters(0.3)
    fixed = from_actors(actors).gather_sync().union(LocalIterator("xyz"), deterministic=True)
    assert fixed.take(4) == ["a1", "x", "a2", "y"]
    assert from_actors(actors).gather_sync().union(LocalIterator("xyz")).take(4) == [*"xyz", "a3"]


def test_a_slow_actor_holds_nobody_up_and_items_name_their_actor():
    fast, slow = counters(0, 30)
    items = from_actors([slow, fast]).gather_async(2).zip_with_source_actor().take(5)
    assert items == [(fast, f"a{n}") for n in range(1, 6)]
    ray.kill(slow)


def test_the_source_actor_survives_buffering_stages():
    actors = counters(0, 0)
    stream = from_actors(actors).gather_sync().combine(lambda x: [x, x]).shuffle(5, seed=0)
    for actor, item in stream.zip_with_source_actor().take(20):
        assert actor == actors["ab".index(item[0])]


def test_a_held_actor_delivers_what_it_began_and_then_rests():
    [actor] = counters(0)
    stream = from_actors([actor]).gather_async(num_async=3)
    assert next(stream) == "a1"
    stream.shared_metrics.get().hold(actor)
    assert stream.take(2) == ["a2", "a3"]
    with pytest.raises(PlanStalledError, match="release of shard 0"):
        next(stream)
    assert ray.get(actor.count.remote()) == 3
    stream.shared_metrics.get().release(actor)
    assert next(stream) == "a4"


def test_waiting_on_an_actor_and_a_queue_at_once_does_not_poll():
    pulls = []
    empty = Dequeue(queue.Queue(), check=lambda: pulls.append(1) or True)
    assert next(from_actors(counters(0.4)).gather_async().union(empty)) == "a1"
    assert len(pulls) <= 5


def test_a_remote_error_keeps_its_type_and_names_its_stage():
    def invert(x):
        return 1 / x

    with pytest.raises(ZeroDivisionError, match=r"for_each\(invert\), built at .*test_parallel"):
        from_range(2).for_each(invert).gather_sync().take(1)


def test_counters_changed_on_actors_reach_the_driver():
    def count(item):
        get_shared_metrics().counters["total"] += item

    stream = from_range(10).for_each(count).gather_async()
    assert len(list(stream)) == 10
    assert stream.shared_metrics.get().counters["total"] == 45


def test_closing_ends_only_the_actors_that_it_made():
    [given] = counters(0)
    stream = from_range(9, 1).union(from_actors([given])).gather_sync().zip_with_source_actor()
    (made, _), _ = stream.take(2)
    stream.close()
    assert ray.get(given.count.remote()) == 1
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(made.__ray_call__.remote(lambda _: time.sleep(10)))


def test_plain_objects_stand_in_for_actors():
    stream = from_actors([Counter("a"), Counter("b")]).for_each(str.upper).gather_async()
    assert stream.take(4) == ["A1", "B1", "A2", "B2"]


def test_iterating_without_gathering_says_what_to_call():
    with pytest.raises(TypeError, match="gather_sync"):
        iter(from_actors([Counter("a")]))
