from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.envs import CountingEnv
from rollflow.execution import (
    ASPUpdateLearnerWeights,
    BroadcastUpdateLearnerWeights,
    EASGDUpdateLearnerWeights,
    LocalTrainOneStep,
    StandardMetricsReporting,
    UpdateWorkerWeights,
    elastic_averaging,
    local_training,
    significant_updates,
)
from rollflow.execution.replicas import Significance, SparseUpdate, replica_of
from rollflow.learning.update_rules import FlatLayout
from rollflow.testing import StandInPolicy, make_batch, metrics_context, stand_in_workers
from rollflow.workers import RolloutWorker, WorkerSet
from tests.helpers import flat


def weights_of(workers):
    return workers.foreach_policy(lambda policy, _: policy.w)


def test_a_snapshot_is_taken_when_the_interval_has_passed_and_the_learner_has_moved():
    workers, learner = stand_in_workers(2), SimpleNamespace(weights_updated=False)
    first, second = workers.remote_workers()
    policy, broadcast = (
        workers.local_worker().get_policy(),
        BroadcastUpdateLearnerWeights(learner, workers, 2),
    )
    seen = []
    with metrics_context() as metrics:
        for actor, w in [(first, 0), (first, 0), (first, 1), (second, 2), (second, 0), (first, 0)]:
            if w:
                policy.w, learner.weights_updated = w, True
            item = actor, make_batch()
            assert broadcast(item) is item
            seen.append(weights_of(workers)[1:])
    assert seen == [[0, 0], [0, 0], [1, 0], [1, 1], [1, 2], [2, 2]]
    assert metrics.counters["num_weight_broadcasts"] == 2 and not learner.weights_updated


def test_an_old_snapshot_does_not_undo_weights_that_were_sent_since():
    workers, learner = stand_in_workers(2), SimpleNamespace(weights_updated=True)
    broadcast = BroadcastUpdateLearnerWeights(learner, workers, 1)
    broadcast((workers.remote_workers()[0], make_batch()))
    workers.local_worker().get_policy().w = 7
    workers.sync_weights()
    broadcast((workers.remote_workers()[1], make_batch()))
    assert weights_of(workers) == [7, 7, 7]


def test_a_snapshot_waits_for_the_update_under_way_and_the_plan_does_not():
    workers, learner = stand_in_workers(1), SimpleNamespace(weights_updated=True)
    policy, item = workers.local_worker().get_policy(), (workers.remote_workers()[0], make_batch())
    broadcast = BroadcastUpdateLearnerWeights(learner, workers, 1)
    with ThreadPoolExecutor(1) as plan:
        with policy.lock:
            policy.w = 0.5
            plan.submit(broadcast, item).result(timeout=20)
            policy.w = 1
        policy.w = 2
        plan.submit(broadcast, item).result()
    assert weights_of(workers) == [2, 1]


def test_no_worker_is_left_out_by_a_second_operator_or_by_never_completing_a_batch():
    workers, learner = stand_in_workers(3), SimpleNamespace(weights_updated=False, num_updates=0)
    first, second, _ = workers.remote_workers()
    broadcast = BroadcastUpdateLearnerWeights(learner, workers, 1)
    update = UpdateWorkerWeights(learner, workers, 1)
    for w in range(1, 14):
        workers.local_worker().get_policy().w = learner.num_updates = w
        learner.weights_updated = True
        broadcast((first, make_batch()))
        update((second, make_batch()))
        assert weights_of(workers)[:3] == [w] * 3
    assert weights_of(workers)[3] == 13


def test_local_workers_follow_a_schedule_between_exchanges():
    workers = stand_in_workers(1)
    for policy in workers.foreach_policy(lambda policy, _: policy):
        policy.config["lr_schedule"] = [[0, 0], [100, 100]]
    [actor] = workers.remote_workers()
    with metrics_context():
        EASGDUpdateLearnerWeights(workers)((actor, ({}, 7, 7)))
    assert actor.get_policy().hyper.value("lr") == 7


def test_a_plan_that_counts_no_steps_says_so(caplog):
    workers = stand_in_workers(1)
    plan = LocalTrainOneStep(workers).gather_async().transform(lambda it: islice(it, 1000))
    assert StandardMetricsReporting(plan, workers, {"timesteps_per_iteration": 9}).take(1) == []
    assert "No stage of the plan counts 'num_steps_sampled'" in caplog.text


def test_a_worker_is_updated_once_it_has_sampled_enough():
    workers, learner = stand_in_workers(2), SimpleNamespace(weights_updated=True)
    first, second = workers.remote_workers()
    update, seen = UpdateWorkerWeights(learner, workers, 10), []
    with metrics_context() as metrics:
        for w, actor, rows in [(1, first, 6), (2, second, 6), (3, first, 4), (4, second, 9)]:
            workers.local_worker().get_policy().w, learner.weights_updated = w, True
            metrics.counters["num_steps_sampled"] += rows
            update((actor, make_batch(rows)))
            seen.append(weights_of(workers)[1:])
    assert seen == [[0, 0], [0, 0], [3, 0], [3, 4]]
    assert metrics.counters["num_weight_syncs"] == 2 and second.global_vars == {"timestep": 25}


def test_local_training_counts_rows_and_not_epochs():
    workers = stand_in_workers(2)
    exchange = EASGDUpdateLearnerWeights(workers, broadcast_interval=99)
    plan = LocalTrainOneStep(workers, 3).gather_sync().zip_with_source_actor().for_each(exchange)
    assert plan.take(4)[0]["default_policy"]["learner_stats"]["total_loss"] == 0
    counters = plan.shared_metrics.get().counters
    assert counters["num_steps_sampled"] == counters["num_steps_trained"] == 24
    assert counters["WorkerIteration/Worker1"] == counters["WorkerIteration/Worker2"] == 2
    assert weights_of(workers) == [0, 6, 6]


def test_an_exchange_under_way_lands_before_new_weights_are_set(monkeypatch):
    network = Network(monkeypatch)
    exchange, local = (
        EASGDUpdateLearnerWeights(network.workers, 1, 1, 1),
        network.workers.local_worker(),
    )
    network.play(exchange, [("train", 0), ("arrive", 0)])
    start = network.vectors()[0]
    local.settle()
    np.testing.assert_allclose(network.vectors()[0], start + network.walked(), atol=1e-6)


def test_an_elastic_exchange_on_its_worked_numbers():
    workers = stand_in_workers(2)
    actor, exchange = workers.remote_workers()[1], EASGDUpdateLearnerWeights(workers, 0.5, None, 2)
    actor.get_policy().w, seen = 4, []
    with metrics_context() as metrics:
        for _ in range(3):
            exchange((actor, ({}, 5, 5)))
            seen.append(weights_of(workers))
    assert seen == [[0, 0, 4], [1, 0, 3], [1, 0, 3]]
    assert metrics.counters["num_weight_broadcasts"] == 1


class Walker(StandInPolicy):
    """Each update is a random step, which it adds up in `walked`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weights = {"a": np.linspace(-2, 2, 7, dtype=np.float32), "b": np.zeros(3, np.float32)}
        self.walked = np.zeros(10)

    def learn_on_batch(self, batch):
        step = self.rng.normal(0, 0.05, 10).astype(np.float32)
        self.weights = {"a": self.weights["a"] + step[:7], "b": self.weights["b"] + step[7:]}
        self.walked += step

    def get_weights(self):
        return {name: weight.copy() for name, weight in self.weights.items()}

    def set_weights(self, weights):
        self.weights = {name: np.array(weight) for name, weight in weights.items()}


class Network:
    """Three workers. Each takes what is sent to it in order, but only when it is told to."""

    def __init__(self, monkeypatch, threshold=None, **options):
        made = [
            RolloutWorker(
                env_creator=CountingEnv,
                policy_spec=Walker,
                rollout_fragment_length=1,
                seed=0,
                worker_index=i,
            )
            for i in range(4)
        ]
        self.workers, self.remotes = WorkerSet(made[0], made[1:]), made[1:]
        self.inboxes = inboxes = {worker: [] for worker in self.remotes}
        self.outboxes = {worker: [] for worker in self.remotes}
        self.trainers = {
            worker: LocalTrainOneStep(
                WorkerSet(made[0], [worker]), 1, 0, threshold, **options
            ).gather_sync()
            for worker in self.remotes
        }

        class Delayed:
            def __init__(self, worker, method, *arguments):
                self.worker, self.done = worker, []
                inboxes[worker].append(
                    lambda: self.done.append(getattr(worker, method)(*arguments))
                )

            def is_ready(self):
                return bool(self.done)

            def get(self):
                while not self.done:
                    inboxes[self.worker].pop(0)()
                return self.done[0]

        def tell(workers, *call, key=None):
            for worker in workers:
                Delayed(worker, *call)

        monkeypatch.setattr(elastic_averaging, "WorkerFuture", Delayed)
        for module in (local_training, significant_updates):
            monkeypatch.setattr(module, "tell", tell)

    def play(self, exchange, events):
        for kind, index in events:
            worker = self.remotes[index]
            if kind == "train":
                self.outboxes[worker].append(next(self.trainers[worker]))
            elif kind == "arrive" and self.outboxes[worker]:
                exchange((worker, self.outboxes[worker].pop(0)))
            elif kind == "deliver" and self.inboxes[worker]:
                self.inboxes[worker].pop(0)()

    def land_everything(self, exchange):
        for kind, boxes in (("arrive", self.outboxes), ("deliver", self.inboxes)):
            for index, worker in enumerate(self.remotes):
                self.play(exchange, [(kind, index)] * len(boxes[worker]))

    def vectors(self):
        return self.workers.foreach_policy(lambda policy, _: flat(policy.get_weights()))

    def walked(self):
        return sum(worker.get_policy().walked for worker in self.remotes)


# The last worker is a straggler.
EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["train", "train", "arrive", "deliver"]),
        st.sampled_from([0, 0, 0, 1, 1, 2]),
    ),
    min_size=30,
    max_size=120,
)


@settings(max_examples=40)
@given(EVENTS, st.integers(1, 3))
def test_elastic_exchanges_conserve_the_sum_of_centre_and_workers(events, interval):
    with pytest.MonkeyPatch.context() as monkeypatch:
        network = Network(monkeypatch)
        exchange = EASGDUpdateLearnerWeights(network.workers, broadcast_interval=interval)
        start = network.vectors()
        network.play(exchange, events + [("train", 0)] * interval)
        network.land_everything(exchange)
        exchange.settle()
    np.testing.assert_allclose(sum(network.vectors()), sum(start) + network.walked(), atol=1e-5)
    assert (network.vectors()[0] != start[0]).all()


@settings(max_examples=40)
@given(EVENTS, st.booleans(), st.booleans(), st.sampled_from([0, 0.1, 0.5]))
def test_each_replica_is_the_start_plus_all_that_was_sent_plus_its_own_unsent_change(
    events, per_tensor, decaying, threshold
):
    with pytest.MonkeyPatch.context() as monkeypatch:
        network = Network(monkeypatch, threshold, per_tensor=per_tensor, decaying=decaying)
        exchange = ASPUpdateLearnerWeights(network.workers, max_staleness=2)
        start, layout = network.vectors()[0], FlatLayout({"a": (7,), "b": (3,)})
        sent = {worker: np.zeros(10) for worker in network.remotes}

        def arriving(item):
            sent[item[0]] += item[1][0]["default_policy"].dense(layout)
            exchange(item)

        network.play(arriving, events)
        network.land_everything(arriving)
    driver, *replicas = network.vectors()
    np.testing.assert_allclose(driver, start + sum(sent.values()), atol=1e-5)
    for worker, replica in zip(network.remotes, replicas, strict=True):
        unsent = worker.get_policy().walked - sent[worker]
        np.testing.assert_allclose(replica, start + sum(sent.values()) + unsent, atol=1e-5)
        assert threshold or np.abs(unsent).max() < 1e-5


@settings(max_examples=25)
@given(EVENTS, EVENTS, st.booleans())
def test_weights_that_are_set_while_updates_are_on_their_way_leave_the_replicas_agreed(
    before, after, synced
):
    with pytest.MonkeyPatch.context() as monkeypatch:
        network = Network(monkeypatch, 0.1)
        exchange = ASPUpdateLearnerWeights(network.workers)
        network.play(exchange, before)
        network.workers.local_worker().get_policy().weights["a"] += 5
        for worker in network.remotes if synced else ():
            weights = network.workers.local_worker().get_weights()
            network.inboxes[worker].append(lambda w=worker, given=weights: w.set_weights(given))
        network.play(exchange, [*after, ("train", 0)])
        for _ in range(2):
            network.land_everything(exchange)
            network.play(exchange, [("train", index) for index in range(3)])
        network.land_everything(exchange)
    driver, *replicas = network.vectors()
    assert driver[:7].mean() == pytest.approx(5, abs=1)
    for worker, replica in zip(network.remotes, replicas, strict=True):
        unsent = replica_of(worker).unsent("default_policy")
        np.testing.assert_allclose(replica - unsent, driver, atol=1e-5)


def test_a_worker_that_is_ahead_is_held_and_what_it_sent_still_counts(monkeypatch):
    network = Network(monkeypatch, 0)
    exchange, fast = ASPUpdateLearnerWeights(network.workers, max_staleness=2), network.remotes[0]
    held = []
    with metrics_context() as metrics:
        for index in (0, 0, 0, 1, 2, 1, 2):
            network.play(exchange, [("train", index), ("arrive", index)])
            held.append(fast in metrics.scheduler.held)
    assert held == [False, True, True, True, True, True, False]
    assert metrics.counters["significant_weight_updates"] == 70
    assert metrics.counters["num_bytes_if_dense"] == 7 * 40
    assert metrics.counters["num_bytes_sent"] == 7 * (40 + 2)


def test_significance_on_its_worked_numbers():
    weights, unsent, layout = np.array([1.0, 100]), np.array([0.05, 0.05]), FlatLayout({"w": (2,)})

    def sent(*arguments, updates=1):
        return Significance(*arguments).of(unsent, weights, layout, updates).dense(layout).tolist()

    assert sent(0.01) == pytest.approx([0.05, 0])
    assert sent(0.01, True) == sent(0.1, False, True, updates=3) == [0, 0]
    assert sent(0.1, False, True, updates=5) == pytest.approx([0.05, 0])
    assert Significance(9).of(unsent, 0 * weights, layout).entries == 2


@pytest.mark.parametrize(
    ("size", "count", "nbytes"), [(8000, 10, 60), (8000, 900, 4600), (70_000, 10, 80)]
)
def test_an_update_is_counted_with_its_indices_or_its_bitmap(size, count, nbytes):
    change = np.zeros(size, np.float32)
    change[-count:] = 1 + np.arange(count)
    update = SparseUpdate.of(change > 0, change[change > 0], per_tensor=False)
    assert update.nbytes == nbytes and (update.dense(FlatLayout({"w": (size,)})) == change).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda w: EASGDUpdateLearnerWeights(stand_in_workers()), ConfigError, "'num_workers'"),
        (lambda w: EASGDUpdateLearnerWeights(w, moving_rate=2), ConfigError, "moving_rate"),
        (lambda w: EASGDUpdateLearnerWeights(w)(({}, 1, 1)), TypeError, "zip_with_source_actor"),
        (
            lambda w: ASPUpdateLearnerWeights(w)((None, ({}, 1, 1))),
            TypeError,
            "significance_threshold",
        ),
        (lambda w: LocalTrainOneStep(w, significance_threshold=-1), ConfigError, "0 or more"),
        (lambda w: LocalTrainOneStep(w, per_tensor=True), ConfigError, "need a significance"),
        (lambda w: UpdateWorkerWeights(None, w, 1)(make_batch()), TypeError, "zip_with_source"),
    ],
)
def test_what_cannot_work_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build(stand_in_workers(1))
