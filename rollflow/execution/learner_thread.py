"""Learning on a thread of its own, while the plan goes on sampling."""

import atexit
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from rollflow.batches import Batch, MultiAgentBatch
from rollflow.core.errors import ConfigError, check_count
from rollflow.core.notices import warn_once
from rollflow.dataflow import LocalIterator
from rollflow.execution.closable_queue import ClosableQueue
from rollflow.execution.common import (
    LEARN_ON_BATCH_TIMER,
    LEARNER_INFO,
    LOAD_BATCH_TIMER,
    Info,
    OnPolicies,
    count_rows,
    count_trained,
    get_shared_metrics,
    record_learner_info,
    record_time,
    rows_for,
)
from rollflow.execution.concurrency_ops import Dequeue
from rollflow.execution.learner_stats import LearnerStats, lag_of
from rollflow.execution.multi_gpu import place_policies
from rollflow.execution.train_ops import learn_from_loaded, load_for_training
from rollflow.workers import RolloutWorker, WorkerSet

_MOST_RESULTS_WAITING = 256


class _Loaded(NamedTuple):
    batch: Batch
    buffer_index: int
    custom_metrics: dict[str, Any]
    seconds: float


class Learned(tuple[int, Info]):
    """The pair `(env steps, info)` on a learner's `outqueue`, with more as attributes."""

    batch: Batch | None = None
    agent_steps = 0
    load_s = 0.0
    learn_s = 0.0


class LearnerThread(threading.Thread):
    """Runs SGD epochs on each batch put on `inqueue`, and puts `(steps, info)` on `outqueue`.

    Both are bounded. An error ends the thread, and is raised by the next use of either queue.
    It waits for batches for any time, so `learner_queue_timeout` has no effect. It stops when its
    worker does.
    """

    resumable = True

    def __init__(
        self,
        local_worker: RolloutWorker,
        *,
        num_sgd_iter: int = 1,
        sgd_minibatch_size: int = 0,
        learner_queue_size: int = 2,
        policies: Collection[str] | None = None,
        minibatch_buffer_size: int = 1,
        learner_queue_timeout: float | None = None,
    ) -> None:
        super().__init__(name="rollflow-learner", daemon=True)
        if minibatch_buffer_size != 1:
            raise ConfigError("minibatch_buffer_size must be 1: a batch's epochs run in one go.")
        self.local_worker = local_worker
        self.num_sgd_iter = check_count("num_sgd_iter", num_sgd_iter)
        self.sgd_minibatch_size = check_count("sgd_minibatch_size", sgd_minibatch_size, least=0)
        self.inqueue = ClosableQueue(check_count("learner_queue_size", learner_queue_size))
        self.outqueue = ClosableQueue(_MOST_RESULTS_WAITING)
        self.weights_updated = False
        self.stats: Info = {}
        self.queue_stats = LearnerStats()
        self._policies = OnPolicies(WorkerSet(local_worker), policies).chosen
        self._queues = [self.inqueue, self.outqueue]
        self._threads: list[threading.Thread] = [self]
        self._latest = Learned((0, {}))
        self._has_failed = False
        self.num_updates = 0
        self._keeps_batches = False
        local_worker.learner_threads.append(self)

    def start(self) -> None:
        """Starts learning."""
        atexit.register(self.stop)  # Or Python would end beneath a framework's native code.
        super().start()
        self._start_helpers()

    def _start_helpers(self) -> None:
        """Starts the threads that work beside this one."""

    def _start_thread(self, name: str, step: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(None, self._repeat, name, [step], daemon=True))
        self._threads[-1].start()

    def is_alive(self) -> bool:
        """Returns whether it is learning, which after `recover` it does on a new thread."""
        return threading.Thread.is_alive(self._threads[0])

    def stop(self) -> None:
        """Lets the update under way finish, and drops the batches that are waiting."""
        atexit.unregister(self.stop)
        self._close_queues(RuntimeError("The thread has been stopped."))
        for thread in self._threads:
            if threading.Thread.is_alive(thread) and thread is not threading.current_thread():
                thread.join()
        self._has_failed = False

    def recover(self) -> None:
        """Starts again after an error, with empty queues. Restoring a checkpoint calls this."""
        if self._has_failed:
            self.stop()
            for queue in self._queues:
                queue.reopen()
            atexit.register(self.stop)
            self._threads = []
            self._start_thread(self.name, self.step)
            self._start_helpers()

    def settle(self) -> None:
        """Waits until it has learned from all that it was given, or can go no further."""
        with self.inqueue.all_tasks_done:
            while self.inqueue.unfinished_tasks and self.is_alive() and not self.outqueue.full():
                self.inqueue.all_tasks_done.wait(0.5)

    def run(self) -> None:
        """Calls `step` until it is stopped or fails."""
        self._repeat(self.step)

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while self.inqueue.error is None:
                step()
        except BaseException as error:
            if self.inqueue.error is None:  # Otherwise a closed queue has ended the step.
                error.add_note(f"In the thread {threading.current_thread().name}")
                self._has_failed = True
                self._close_queues(error)

    def _close_queues(self, error: BaseException) -> None:
        for queue in self._queues:
            queue.close(error)

    def step(self) -> None:
        """Waits for one batch, and learns from it."""
        started = time.perf_counter()
        batch = self.inqueue.get()
        arrived = time.perf_counter()
        self._learn(self._load(batch, 0), started, arrived)

    def _load(self, batch: Batch, buffer_index: int) -> _Loaded:
        started = time.perf_counter()
        custom = load_for_training(batch, self._policies(), self.local_worker, buffer_index)
        return _Loaded(batch, buffer_index, custom, time.perf_counter() - started)

    def _learn(self, loaded: _Loaded, idle_since: float, busy_since: float) -> None:
        started, policies = time.perf_counter(), self.local_worker.policy_map
        batches = rows_for(loaded.custom_metrics, loaded.batch)
        lags = [lag_of(rows, policies[name].weights_version) for name, rows in batches.items()]
        sizes = self.num_sgd_iter, self.sgd_minibatch_size
        info = learn_from_loaded(policies, loaded.custom_metrics, *sizes, loaded.buffer_index)
        result = Learned((loaded.batch.count if batches else 0, info))
        result.batch = loaded.batch if self._keeps_batches else None
        result.agent_steps = count_rows(batches, loaded.batch)
        result.load_s, result.learn_s = loaded.seconds, time.perf_counter() - started
        self.stats, self._latest, self.weights_updated = self.stats | info, result, True
        busy_s = time.perf_counter() - busy_since
        self.queue_stats.add(busy_since - idle_since, busy_s, len(self.inqueue.queue), lags)
        self.num_updates += 1
        if self.outqueue.full():
            warn_once("The learner thread waits, since its results go unread. Pull its results().")
        self.outqueue.put(result)
        self.inqueue.task_done()

    def results(self, with_batches: bool = False) -> LocalIterator[Any]:
        """Returns a stream of each update's `info`, or `(batch, info)`, and records its metrics."""
        self.outqueue.is_saved, self._keeps_batches = True, with_batches
        return Dequeue(self.outqueue, self.is_alive).for_each(RecordLearned(self, with_batches))

    def add_learner_metrics(self, result: dict[str, Any]) -> dict[str, Any]:
        """Adds its statistics and timers to a result, for a plan that reads `outqueue` itself."""
        info, latest = result.setdefault("info", {}), self._latest
        info.update(self.queue_stats.summary())
        info[LEARNER_INFO] = info.get(LEARNER_INFO, {}) | self.stats
        seconds = {LOAD_BATCH_TIMER: latest.load_s, LEARN_ON_BATCH_TIMER: latest.learn_s}
        timers = {f"{name}_time_ms": round(1000 * value, 3) for name, value in seconds.items()}
        result["timers"] = timers | result.get("timers", {})
        return result


class MultiGPULearnerThread(LearnerThread):
    """A `LearnerThread` with towers on `num_gpus` devices, which loads while it trains.

    `num_data_load_threads` threads fill `num_multi_gpu_tower_stacks` buffers on each device.
    """

    def __init__(
        self,
        local_worker: RolloutWorker,
        *,
        num_gpus: float = 1,
        _fake_gpus: bool = False,
        num_multi_gpu_tower_stacks: int = 2,
        num_data_load_threads: int = 1,
        **arguments: Any,
    ) -> None:
        super().__init__(local_worker, **arguments)
        place_policies(self._policies(), num_gpus, _fake_gpus, self.sgd_minibatch_size)
        buffers = check_count("num_multi_gpu_tower_stacks", num_multi_gpu_tower_stacks)
        self._free, self._full = ClosableQueue(buffers), ClosableQueue(buffers)
        self._queues += [self._free, self._full]
        self._num_loaders = check_count("num_data_load_threads", num_data_load_threads)

    def _start_helpers(self) -> None:
        for buffer_index in range(self._free.capacity):
            self._free.put(buffer_index)
        for number in range(self._num_loaders):
            self._start_thread(f"rollflow-loader-{number}", self._fill)

    def _fill(self) -> None:
        buffer_index = self._free.get()
        self._full.put(self._load(self.inqueue.get(), buffer_index))

    def step(self) -> None:
        """Waits for one loaded buffer, learns from it, and frees it."""
        started = time.perf_counter()
        loaded = self._full.get()
        self._learn(loaded, started, time.perf_counter())
        self._free.put(loaded.buffer_index)


class RecordLearned:
    """Records each of a learner's results in the plan's metrics."""

    def __init__(self, learner: LearnerThread, with_batches: bool) -> None:
        self._learner = learner
        self._with_batches = with_batches

    def __call__(self, learned: Learned) -> Any:
        steps, info = learned
        count_trained(steps, learned.agent_steps)
        record_learner_info(info)
        record_time(LOAD_BATCH_TIMER, learned.load_s, learned.agent_steps)
        record_time(LEARN_ON_BATCH_TIMER, learned.learn_s, learned.agent_steps)
        get_shared_metrics().info.update(self._learner.queue_stats.summary())
        # A checkpoint keeps the counts of updates that were waiting, but not their batches.
        return (learned.batch or MultiAgentBatch({}, 0), info) if self._with_batches else info

    def get_state(self) -> dict[str, Any]:
        """Returns the updates that are in the weights, but have not been counted yet."""
        with self._learner.outqueue.mutex:
            return {"uncounted": [[*one, one.agent_steps] for one in self._learner.outqueue.queue]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        outqueue = self._learner.outqueue
        with outqueue.mutex:
            outqueue.queue.clear()
            for steps, info, agent_steps in state["uncounted"]:
                outqueue.queue.append(learned := Learned((steps, info)))
                learned.agent_steps = agent_steps
            outqueue.not_full.notify_all()
