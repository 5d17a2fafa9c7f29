import itertools
import queue
import threading

import pytest

from rollflow import ConfigError
from rollflow.dataflow import LocalIterator, NotReady
from rollflow.execution import Concurrently, Dequeue, Enqueue


def branches(*sources):
    return [LocalIterator(NotReady() if x == "." else x for x in source) for source in sources]


@pytest.mark.parametrize(
    ("sources", "options", "expected"),
    [
        (["abcde", "VWXYZ"], {"round_robin_weights": [2, 1]}, "abVcdWeXYZ"),
        (["abc", "XYZ"], {}, "aXbYcZ"),
        (["abc", "XYZ"], {"output_indexes": [1]}, "XYZ"),
        (["abc.de", "XYZ"], {"round_robin_weights": ["*", 1]}, "abcXdeYZ"),
        (["a..b", "WXYZ"], {}, "aWXYbZ"),
        (["..ab", "XYZ"], {"mode": "async"}, "XYaZb"),
    ],
)
def test_the_order_of_turns(sources, options, expected):
    assert "".join(Concurrently(branches(*sources), **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "roundrobin"}, "Did you mean 'round_robin'"),
        ({"mode": "async", "round_robin_weights": [1, 1]}, "fixed order"),
        ({"round_robin_weights": [1]}, "1 round_robin_weights for 2"),
        ({"round_robin_weights": ["*", "*"]}, "must be a number"),
        ({"round_robin_weights": [0, 1]}, "at least 1"),
        ({"output_indexes": [2]}, "0 to 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Concurrently(branches("a", "b"), **options)


def test_enqueue_alone():
    items = queue.Queue(1)
    assert Enqueue(items)("a") == "a"
    assert isinstance(Enqueue(items)("b"), NotReady)
    assert list(items.queue) == ["a"]


def test_a_full_queue_drops_nothing_within_one_plan():
    items = queue.Queue(2)
    fill = LocalIterator(range(20)).for_each(Enqueue(items))
    plan = Concurrently([fill, Dequeue(items)], output_indexes=[1], round_robin_weights=["*", 1])
    assert plan.take(20) == list(range(20))


def later(action):
    timer = threading.Timer(0.3, action)
    timer.start()
    return timer


def test_a_slow_consumer_leaves_the_driver_idle():
    items, tries = queue.Queue(1), []
    enqueue = Enqueue(items)
    plan = LocalIterator(itertools.count()).for_each(lambda x: tries.append(x) or enqueue(x))
    timer = later(items.get)
    assert plan.take(2) == [0, 1]
    timer.join()
    assert tries in ([0, 1, 1], [0, 1])


def test_a_stalled_producer_is_waited_for_without_polling():
    first, second, checks = queue.Queue(), queue.Queue(), []
    plan = Concurrently(
        [Dequeue(first, lambda: checks.append(1) or True), Dequeue(second)], mode="async"
    )
    timer = later(lambda: second.put("late"))
    assert next(plan) == "late"
    timer.join()
    assert len(checks) <= 4


def test_dequeue_gives_what_is_left_and_raises_when_its_thread_has_died():
    items = queue.Queue()
    items.put("last")
    assert next(Dequeue(items, check=lambda: False)) == "last"
    thread = later(lambda: None)
    with pytest.raises(RuntimeError, match=r"check\(\) is false"):
        next(Dequeue(items, check=thread.is_alive))


def test_the_plan_ends_with_its_last_output_branch():
    plan = Concurrently(branches("ab", itertools.count()), output_indexes=[0])
    assert plan.take(5) == ["a", "b"]
