"""A save keeps all that a run changed, and a restore brings back only that."""

import datetime
import logging
import pathlib
import queue
import random
import threading
import time
import types
from collections import Counter

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollflow import Callbacks, ConfigError, load_policy
from rollflow.algorithms import PPOTrainer, ppo
from rollflow.core.object_state import ObjectState
from rollflow.dataflow import LocalIterator
from rollflow.envs import CountingEnv
from rollflow.execution import StandardMetricsReporting, get_shared_metrics
from tests.helpers import assert_same

CONFIG = {"env": CountingEnv, "seed": 0, "train_batch_size": 16, "num_sgd_iter": 1}
CONFIG |= {"num_envs_per_worker": 2, "model": {"fcnet_hiddens": [4]}}
total = 0


def resumed(config, folder, trainer_class=PPOTrainer, between=lambda: None):
    with trainer_class(config) as trainer:
        trainer.train()
        trainer.train()
        trainer.save(folder)
    between()
    (trainer := trainer_class(config)).restore(folder)
    return trainer


class Tally:
    def __init__(self, workers, config):
        self.workers, self.config = workers, config
        self.lock, self.log = threading.Lock(), logging.getLogger(__name__)
        self.calls, self.seen, self.rng = 0, [], np.random.default_rng()
        self.net = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters())

    def __call__(self, item):
        self.calls += 1
        self.seen.append(self.rng.random())
        self.net(torch.ones(1)).sum().backward()
        self.optimizer.step()
        get_shared_metrics().info["tally"] = [self.calls, *self.seen, self.net.weight.item()]
        return item


def counting_plan(workers, config):
    count, sizes = 0, Counter()

    def count_up(item):
        nonlocal count
        count += config["step"]
        sizes[workers.local_worker()] += 1
        get_shared_metrics().info["closure"] = [count, sizes[workers.local_worker()]]
        return item

    updates = ppo.dataflow(workers, config).for_each(count_up).for_each(Tally(workers, config))
    return StandardMetricsReporting(updates, workers, config)


class Best(Callbacks):
    def on_train_result(self, *, result):
        self.history = [*getattr(self, "history", []), result["training_iteration"]]
        result["history"] = self.history


def test_operators_closures_and_callbacks_count_on_without_a_get_state(tmp_path, caplog):
    kind = PPOTrainer.with_updates(execution_plan=counting_plan, default_config={"step": 1})
    config = CONFIG | {"callbacks": Best}

    def figures(result):
        return result["info"]["closure"], result["info"]["tally"], result["history"]

    with kind(config) as first, kind(config | {"step": 10}) as second:
        first.train()
        first.config["step"] = 2
        first.train()
        first.save(tmp_path)
        closure, *rest = expected = figures(first.train())
        assert closure == [5, 3]
        first.restore(tmp_path)
        assert figures(first.train()) == expected
        second.restore(tmp_path)
        assert figures(second.train()) == ([13, 3], *rest)
    assert not caplog.text


def test_a_global_that_an_operator_assigns_counts_on(monkeypatch):
    def add(item):
        global total
        total += item
        return total

    monkeypatch.setitem(globals(), "total", 0)
    (first := LocalIterator([1, 2, 3]).for_each(add)).take(2)
    state = first.get_state()
    monkeypatch.setitem(globals(), "total", 0)
    (second := LocalIterator([1, 2, 3]).for_each(add)).set_state(state)
    assert next(second) == 6


def test_class_attributes_count_on_and_an_optimizer_takes_its_new_rate(monkeypatch):
    class Learns:
        seen = []

        def __init__(self, lr):
            self.net = torch.nn.Linear(1, 1)
            self.net.steps, self.optimizer = 0, torch.optim.Adam(self.net.parameters(), lr)

        def __call__(self, item):
            self.seen.append(item)
            self.net.steps += 1
            return [*self.seen, self.net.steps, self.optimizer.param_groups[0]["lr"]]

    (first := LocalIterator("abc").for_each(Learns(0.1))).take(2)
    state, Learns.seen = first.get_state(), []
    (second := LocalIterator("abc").for_each(Learns(0.5))).set_state(state)
    assert next(second) == ["a", "b", "c", 3, 0.5]


class Market(CountingEnv):
    source = None

    def __init__(self):
        super().__init__()
        self.data, self.trades = self.source(), 0
        self.book = types.SimpleNamespace(data=self.source(), day=0)
        self.features, self.shuffled = None, [self.source()]

    def reset(self, **options):
        self.features = self.features or [self.source()]
        self.shuffled = self.shuffled[::-1]
        return super().reset(**options)

    def step(self, action):
        self.trades += 1
        self.book.day += 1
        return super().step(action)


DATA = {
    "DataFrame": lambda n: pd.DataFrame({"price": [1.0, n]}),
    "path": lambda n: pathlib.Path(f"/data/{n}"),
    "date": lambda n: datetime.date(2020 + n, 1, 1),
    "set": lambda n: {(0, n), "a", "b"},
    "long list": lambda n: [1.0] * 30_000 + [n],
    "array": lambda n: np.full(3, n),
    "function": lambda n: lambda: n,
}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("corrected", [1, 2])
def test_data_comes_from_the_new_environment_and_counts_from_the_run(
    kind, corrected, tmp_path, monkeypatch, caplog
):
    def use(number):
        monkeypatch.setattr(Market, "source", staticmethod(lambda: DATA[kind](number)))

    def shown(value):
        return value() if callable(value) else repr(value)

    use(1)
    with resumed(CONFIG | {"env": Market}, tmp_path, between=lambda: use(corrected)) as trainer:
        trainer.train()
        for env in trainer.workers.local_worker().foreach_env(lambda env: env):
            held = env.data, env.book.data, *env.features, *env.shuffled
            assert list(map(shown, held)) == [shown(DATA[kind](corrected))] * 4
            assert env.trades == env.book.day == 24
    assert ("new episodes" in caplog.text) == (corrected == 2)


def test_corrected_data_wins_over_changes_that_the_run_made_to_the_old():
    def env_with(price):
        env = types.SimpleNamespace(table=pd.DataFrame({"price": [price]}), grid=np.full(2, price))
        return env, ObjectState({"env": env}, environments=True)

    old, state = env_with(1)
    old.table["held"], old.grid[0] = 5, 9
    for _ in range(2):  # Also from the checkpoint of a resumed run.
        (same, again), (corrected, other) = env_with(1), env_with(2)
        assert again.set(state.get()).edited == []
        assert (same.table["held"][0], same.grid.tolist()) == (5, [9, 1])
        assert other.set(state.get()).edited == ["env.table", "env.grid"]
        assert (list(corrected.table), corrected.grid.tolist()) == (["price"], [2, 2])
        state = again


def test_what_an_environment_shares_with_other_code_stays_shared(tmp_path):
    class Shared(CountingEnv):
        def __init__(self):
            super().__init__()
            self.visits = boards[-1]

        def step(self, action):
            self.visits += 1
            return super().step(action)

    boards = [np.zeros(1)]
    with resumed(
        CONFIG | {"env": Shared}, tmp_path, between=lambda: boards.append(np.zeros(1))
    ) as t:
        t.train()
    assert [board[0] for board in boards] == [32, 48]


class Passing:
    """A class that a later version of the program no longer has."""


class Keeps:
    def __call__(self, item):
        self.count, self.thing = getattr(self, "count", 0) + 1, Passing()
        self.steps = (step for step in range(3))
        get_shared_metrics().info["count"] = self.count
        return item


class Loses(gymnasium.Wrapper):
    def step(self, action):
        self.thing = Passing()
        return super().step(action)


class Remembers(Callbacks):
    thing = Passing()

    def get_state(self):
        return self.thing

    def set_state(self, state):
        pass


def test_a_part_that_cannot_be_loaded_takes_no_other_with_it(tmp_path, monkeypatch, caplog):
    def plan(workers, config):
        updates = ppo.dataflow(workers, config).for_each(Keeps())
        return StandardMetricsReporting(updates, workers, config)

    def rename():
        Passing.__name__ = Passing.__qualname__ = "Renamed"
        monkeypatch.setitem(globals(), "Renamed", Passing)
        monkeypatch.delitem(globals(), "Passing")

    monkeypatch.setattr(Market, "source", staticmethod(lambda: 1))
    config = CONFIG | {"env": lambda _: Loses(Market()), "callbacks": Remembers}
    with resumed(config, tmp_path, PPOTrainer.with_updates(execution_plan=plan), rename) as trainer:
        monkeypatch.undo()
        Passing.__name__ = Passing.__qualname__ = "Passing"
        assert trainer.workers.local_worker().foreach_env(lambda env: env.env.trades) == [16, 16]
        monkeypatch.setattr(Market, "source", staticmethod(lambda: 1))
        assert trainer.train()["info"]["count"] == 3
    for part in ("self.thing", "self.steps", "Loses#1.thing", "callbacks/operator"):
        assert part in caplog.text


class Rolls(CountingEnv):
    """Makes a function and an object of a local class in every episode."""

    def reset(self, **options):
        goal = random.random()
        self.reward = lambda: goal
        self.pay = self.double
        return super().reset(**options)

    def double(self):
        return 2 * self.reward()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay(), *rest


class Simulates(CountingEnv):
    """Has a start time, a random first state, a queue of events, an iterator and a view."""

    def __init__(self):
        super().__init__()
        self.started, self.state = time.time(), self.np_random.random(2)
        self.events, self.prices = queue.PriorityQueue(), [1.0, 2.0, 3.0, 4.0]
        self.machine = types.SimpleNamespace(spec=0)

    def reset(self, **options):
        result = super().reset(**options)
        gymnasium.Env.reset(self, **options)
        self.state, self.coming = self.np_random.random(2), iter(self.prices)
        self.position = self.state[:1]
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.events.put(next(self.coming))
        self.position += 1
        self.machine.spec += 1
        return obs, self.events.qsize() + self.state.sum() + self.machine.spec, *rest


def mpe(_):
    from mpe2.simple_spread import simple_spread

    return simple_spread.parallel_env(N=2, max_cycles=5)


@pytest.mark.parametrize(
    "env", [Rolls, Simulates, "InvertedPendulum-v5", "FrozenLake-v1", mpe], ids=range(5)
)
def test_these_environments_resume_exactly(env, tmp_path, caplog):
    config = CONFIG | {"env": env}
    with PPOTrainer(config) as straight:
        for _ in range(3):
            straight.train()
        expected = straight.get_weights()
    with resumed(config, tmp_path) as trainer:
        trainer.train()
        assert_same(trainer.get_weights(), expected)
    assert not caplog.text


class Node:
    def __init__(self, **members):
        vars(self).update(members)


SCALARS = st.one_of(st.none(), st.integers(0, 3), st.text("ab", max_size=1))
SHAPES = st.recursive(
    SCALARS,
    lambda parts: st.one_of(
        st.tuples(st.sampled_from([list, tuple]), st.lists(parts, max_size=3)),
        st.tuples(st.sampled_from([dict, Node]), st.dictionaries(st.sampled_from("xyz"), parts)),
    ),
    max_leaves=8,
)
EDITS = st.lists(st.tuples(st.integers(0, 50), st.sampled_from("xyz"), st.integers(0, 3), SHAPES))


def built(shape):
    if not isinstance(shape, tuple):
        return shape
    kind, parts = shape
    return (
        kind(map(built, parts))
        if kind in (list, tuple)
        else kind(**{k: built(v) for k, v in parts.items()})
    )


def graph_of(root):
    """Every container with its members, in which containers are numbered by identity."""
    containers, described = [root], []
    for container in containers:
        members = vars(container) if isinstance(container, Node) else container
        row = [type(container)]
        for key, part in members.items() if isinstance(members, dict) else enumerate(members):
            if isinstance(part, tuple) or (
                isinstance(part, list | dict | Node) and all(part is not c for c in containers)
            ):
                containers.append(part)
            places = [n for n, c in enumerate(containers) if c is part]
            row.append((key, ("at", places[-1]) if places else part))
        described.append(row)
    return containers, described


def edit(root, edits):
    for place, key, how, shape in edits:
        containers = [c for c in graph_of(root)[0] if not isinstance(c, tuple)]
        target = containers[place % len(containers)]
        target = vars(target) if isinstance(target, Node) else target
        value = containers[place // 2 % len(containers)] if how == 0 else built(shape)
        if isinstance(target, list):
            target[:1] = [] if how == 1 else [*target[:1], value][how % 2 :]
        elif how == 1:
            target.pop(key, None)
        else:
            target[key] = value


@given(SHAPES, EDITS, EDITS, st.booleans())
def test_any_edits_are_put_back_in_a_new_object_and_in_a_used_one(shape, edits, later, is_env):
    first, second = Node(x=built(shape)), Node(x=built(shape))
    states = [ObjectState({"it": root}, is_env) for root in (first, second)]
    edit(first, edits)
    saved, expected = states[0].get(), graph_of(first)[1]
    edit(first, later)
    for root, state in zip((first, second), states, strict=True):
        assert state.set(saved) == ([], [])
        assert graph_of(root)[1] == expected


def test_what_is_exported_has_nothing_of_the_environment(tmp_path):
    key = "made-up-key-12345"

    def keyed(env_config):
        (env := CountingEnv()).key = env_config["key"]
        return env

    with PPOTrainer(CONFIG | {"env": keyed, "env_config": {"key": key}}) as trainer:
        trainer.train()
        trainer.save(tmp_path / "private")
        (tmp_path / "checkpoint").symlink_to(tmp_path / "private")
        with pytest.raises(ConfigError, match="a run's own checkpoint"):
            trainer.export_model(["checkpoint"], tmp_path)
        exported = trainer.export_model(["checkpoint", "onnx"], tmp_path / "shared")
        assert_same(
            load_policy(exported["checkpoint"]).get_weights(), trainer.get_policy().get_weights()
        )
    assert key not in repr(load_policy(tmp_path / "private").config)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    holding = [file for file in files if key.encode() in file.read_bytes()]
    assert {(file.parent.name, file.stat().st_mode & 0o777) for file in holding} == {
        ("private", 0o600)
    }


def test_a_value_that_has_become_another_kind_of_object_is_left_as_it_was_made():
    old, new = Node(items=[1], count=0), Node(items=[Node()], count=0)
    states = [ObjectState({"it": root}) for root in (old, new)]
    old.items.append(2)
    old.count = 5
    assert states[1].set(states[0].get()).left_out == ["it.items: it is another kind of object now"]
    assert (list(map(type, new.items)), new.count) == ([Node], 5)
