import queue
import threading
import time

import numpy as np
import pytest

from rollflow import NonFiniteError
from rollflow.algorithms import APPOTrainer, IMPALATrainer
from rollflow.dataflow import LocalIterator
from rollflow.execution import Concurrently, Dequeue, Enqueue, LearnerThread, MultiGPULearnerThread
from rollflow.policies import PPOPolicy
from rollflow.testing import StandInWorker, make_batch
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker

THREADS = [
    LearnerThread,
    lambda worker, **k: MultiGPULearnerThread(worker, num_gpus=2, _fake_gpus=True, **k),
]


@pytest.fixture
def worker():
    before = threading.enumerate()
    worker = StandInWorker()
    yield worker
    worker.stop()
    assert set(threading.enumerate()) <= set(before)


def plan_of(learner, batches):
    feeding = LocalIterator(batches).for_each(Enqueue(learner.inqueue))
    learner.start()
    return Concurrently([feeding, learner.results()], mode="async", output_indexes=[1])


@pytest.mark.parametrize("make", THREADS)
def test_it_learns_from_each_batch_in_order_and_reports_its_lag(make, worker):
    learner = make(worker, num_sgd_iter=2)
    batches = [make_batch(rows, weights_version=np.zeros(rows, int)) for rows in (2, 3, 4)]
    plan = plan_of(learner, batches)
    assert [list(info) for info in plan.take(3)] == [["default_policy"]] * 3
    assert [batch.count for batch in worker.get_policy().learned] == [2, 2, 3, 3, 4, 4]
    metrics = plan.shared_metrics.get()
    assert metrics.counters["num_steps_trained"] == 9 and learner.weights_updated
    assert (metrics.info["policy_lag"], metrics.info["policy_lag_max"]) == (1, 2)
    result = learner.add_learner_metrics({})
    assert result["info"]["learner"] == learner.stats and result["timers"]["learn_time_ms"] > 0


@pytest.mark.parametrize("make", THREADS)
def test_sampling_may_stall_for_longer_than_the_old_timeout(make, worker):
    learner = make(worker, learner_queue_timeout=0.01)
    learner.start()
    time.sleep(0.3)
    learner.inqueue.put(make_batch(5))
    assert learner.outqueue.get(timeout=20)[0] == 5
    assert learner.queue_stats.summary()["learner_idle_share"] > 0.5


def test_a_slow_learner_gives_a_bounded_queue_an_idle_driver_and_a_true_count(worker):
    worker.get_policy().learn_on_batch = lambda batch: time.sleep(0.05)
    learner, made = LearnerThread(worker, learner_queue_size=2), []

    def batches(_):
        while True:
            made.append(1)
            yield make_batch(4)

    plan, pulls = plan_of(learner, batches), []
    produce = plan.stage.produce
    plan.stage.produce = lambda: pulls.append(1) or produce()
    plan.take(10)
    metrics = plan.shared_metrics.get()
    assert metrics.counters["num_steps_trained"] == 40
    assert len(made) <= 10 + 5 and len(pulls) < 60
    assert 1 < metrics.info["learner_queue_depth"] <= 2 and metrics.info["learner_idle_share"] < 0.5


@pytest.mark.parametrize("make", THREADS)
@pytest.mark.parametrize("method", ["learn_on_batch", "load_batch_into_buffer"])
def test_an_error_reaches_the_plan_as_itself(make, method, worker):
    setattr(worker.get_policy(), method, lambda *arguments: 1 / 0)
    learner = make(worker)
    plan = plan_of(learner, [make_batch()] * 99)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="In the thread rollflow-"):
            next(plan)
    learner.join(20)
    with pytest.raises(ZeroDivisionError):
        next(Dequeue(learner.outqueue, check=learner.is_alive))


def test_the_queues_are_bounded_and_a_thread_that_waits_on_either_can_stop(worker):
    learner = LearnerThread(worker, learner_queue_size=1)
    learner.outqueue.maxsize = 1
    learner.start()
    for _ in range(3):
        learner.inqueue.put(make_batch(), timeout=20)
    with pytest.raises(queue.Full):
        learner.inqueue.put(make_batch(), timeout=0.1)
    learner.settle()
    learner.stop()
    assert not learner.is_alive() and worker.get_policy().w == 2
    learner.outqueue.get()
    for use in (learner.outqueue.get, lambda: learner.inqueue.put(make_batch())):
        with pytest.raises(RuntimeError, match="has been stopped"):
            use()


def test_the_next_batch_loads_while_one_trains(worker):
    policy, load, loaded = worker.get_policy(), worker.get_policy().load_batch_into_buffer, []
    both = threading.Event()

    def loading(batch, index):
        loaded.append((load(batch, index), index))
        if len(loaded) == 2:
            both.set()

    policy.load_batch_into_buffer = loading
    policy.learn_on_batch = lambda batch: {"rows": batch.count, "overlapped": int(both.wait(20))}
    infos = plan_of(THREADS[1](worker), [make_batch(rows) for rows in (2, 3, 4)]).take(3)
    statistics = [info["default_policy"]["learner_stats"] for info in infos]
    assert statistics == [{"rows": rows, "overlapped": 1} for rows in (2, 3, 4)]
    assert loaded == [(2, 0), (3, 1), (4, 0)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_readers_never_see_half_an_update(framework):
    settings = {"framework": framework, "compile": framework == "tf2"}
    worker, twin = make_worker(**settings), make_worker(**settings)
    batch, whole = worker.sample(), [flat(twin.get_policy().get_weights()).tobytes()]
    for _ in range(12):
        twin.get_policy().load_batch_into_buffer(batch)
        twin.get_policy().learn_epochs(2, 16)
        whole.append(flat(twin.get_policy().get_weights()).tobytes())
    learner = LearnerThread(worker, num_sgd_iter=2, sgd_minibatch_size=16, learner_queue_size=12)
    for _ in range(12):
        learner.inqueue.put(batch)
    learner.start()
    versions = set()
    while 12 not in versions:
        packed = worker.packed_weights()["default_policy"]
        assert flat(packed.unpacked()).tobytes() == whole[packed.version]
        assert flat(worker.get_policy().get_weights()).tobytes() in whole
        versions.add(packed.version)
    worker.stop()
    assert len(versions) > 2


def test_settings_change_between_updates_and_a_schedule_does_not_wait_for_one():
    inside, go = threading.Event(), threading.Event()

    class Pausing(PPOPolicy):
        def stats(self, batch):
            inside.set()
            assert go.wait(20)
            return {"lr": self.hyper["lr"], "kl_coeff": self.hyper["kl_coeff"]}

    worker = make_worker(policy=Pausing, lr_schedule=[[0, 1], [10, 0]])
    learner, batch = LearnerThread(worker), worker.sample()
    learner.inqueue.put(batch)
    learner.start()
    inside.wait(20)
    worker.set_global_vars({"timestep": 5})
    threading.Timer(0.1, go.set).start()
    worker.get_policy().hyper["kl_coeff"] = 3
    learner.inqueue.put(batch)
    infos = [learner.outqueue.get(timeout=20)[1]["default_policy"]["learner_stats"] for _ in "12"]
    worker.stop()
    assert [(info["lr"], info["kl_coeff"]) for info in infos] == [(1, 0), (0.5, 3)]


LOCAL = {"env": "CartPole-v1", "num_workers": 0, "timesteps_per_iteration": 1024}


@pytest.mark.parametrize("towers", [0, 2])
def test_a_nan_surfaces_in_train_with_its_column_and_a_restore_goes_on(towers, tmp_path):
    with IMPALATrainer(LOCAL | {"num_gpus": towers, "_fake_gpus": True}) as trainer:
        trainer.save(tmp_path)
        policy = trainer.get_policy()
        policy.postprocess_fragment = lambda batch: (
            batch.update(rewards=np.nan * batch["rewards"]) or batch
        )
        with pytest.raises(NonFiniteError, match="'rewards'"):
            trainer.train()
        del policy.postprocess_fragment
        trainer.restore(tmp_path)
        assert trainer.train()["info"]["num_steps_trained"] > 0
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rollflow")]


@pytest.mark.parametrize("changes", [{}, {"num_gpus": 2, "_fake_gpus": True}, {"framework": "tf2"}])
def test_a_checkpoint_holds_the_weights_of_now_and_counts_each_update_in_them(changes, tmp_path):
    config = LOCAL | {"kl_coeff": 0.2, **changes}
    with APPOTrainer(config) as first, APPOTrainer(config) as second:
        first.train()
        second.train()
        second.restore(first.save(tmp_path))
        assert_same(second.get_weights(), first.get_weights())
        second.train()
        second.workers.local_worker().settle()
        [learner] = second.workers.local_worker().learner_threads
        counted = second.plan.shared_metrics.get().counters["num_steps_trained"]
        assert counted / 512 + learner.outqueue.qsize() == second.get_policy().weights_version
