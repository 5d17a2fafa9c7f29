import os
import signal
import time

import numpy as np
import pytest
import ray

from rollflow import WorkerFailedError
from rollflow.algorithms import ApexTrainer, ASPTrainer, DDPPOTrainer, IMPALATrainer, PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts
from rollflow.testing import StandInPolicy
from rollflow.workers import WorkerSet
from rollflow.workers.health import _is_death
from tests.algorithms.test_async_algorithms import assert_replicas_agree, land_everything
from tests.helpers import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


def pids_by_index(workers):
    return dict(workers.foreach_worker(lambda worker: (worker.worker_index, os.getpid()))[1:])


class Fickle(CountingEnv):
    """Worker 2 does what a file says, and with `once` in it removes the file first."""

    def __init__(self, config):
        super().__init__()
        self.orders = config["orders"] if config.worker_index == 2 else None

    def step(self, action):
        if self.orders and self.orders.exists():
            order = self.orders.read_text()
            if "once" in order:
                self.orders.unlink()
            if "die" in order:
                os._exit(1)
            if "hang" in order:
                time.sleep(600)
            raise OSError("the simulator is on fire")
        return super().step(action)


class Telling(StandInPolicy):
    def compute_actions(self, obs, state=None, explore=True):
        actions, state, extras = super().compute_actions(obs)
        return actions, state, extras | {"w": np.full(len(obs), self.w)}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(**config):
        config["env_config"] = {"orders": tmp_path / "orders"}
        arguments = {"env_creator": Fickle, "policy_spec": Telling, "rollout_fragment_length": 5}
        started.append(WorkerSet.start(2, **arguments, policy_config=config))
        return started[-1], tmp_path / "orders"

    yield start
    for workers in started:
        workers.stop()


@pytest.mark.parametrize("mode", ["bulk_sync", "async"])
def test_a_worker_that_dies_hangs_or_raises_comes_back_under_its_index_with_current_weights(
    start, mode, caplog
):
    workers, orders = start(
        recreate_failed_workers=True, worker_timeout_s=3, transport="shared_memory"
    )
    plan, policy = ParallelRollouts(workers, mode=mode), workers.local_worker().get_policy()
    rows, episodes = sum(batch.count for batch in plan.take(4)), set()
    for life, order in enumerate(["die", "hang", "raise", "die unnoticed"], start=1):
        policy.w = life  # Never synced, so only being brought back can give it this.
        if order == "die unnoticed" and mode == "bulk_sync":
            os.kill(pids_by_index(workers)[2], signal.SIGKILL)
            time.sleep(4)
        else:
            orders.write_text(f"{order} once")
        for batch in plan:
            rows, its_own = rows + batch.count, batch["worker_index"] == 2
            assert set(batch["w"][its_own]) <= {life - 1, life}
            if (batch["w"][its_own] == life).any():
                assert not episodes & set(batch["eps_id"][its_own])
                break
            episodes |= set(batch["eps_id"])
        assert len(workers.healthy_workers()) == 2
    assert plan.shared_metrics.get().counters["num_steps_sampled"] == rows
    with workers.following_changes():  # The restart must not count as sending them to worker 1.
        assert workers.foreach_policy(lambda policy, _: policy.w) == [4, 4, 4]
    said = [record.message for record in caplog.records if record.name == "rollflow"]
    assert [message.split(":")[0] for message in said] == [
        f"Worker 2 {what}" for what in ("died", "hung", "raised while sampling", "died")
    ]


@pytest.mark.parametrize(
    ("order", "mode", "message"),
    [
        ("die", "async", "Worker 2 died: .*process.*'recreate_failed_workers'"),
        ("hang", "bulk_sync", "Worker 2 hung: .*'worker_timeout_s', which is 2"),
    ],
)
def test_otherwise_the_error_names_the_worker_and_its_cause(
    start, order, mode, message, monkeypatch
):
    monkeypatch.setattr("rollflow.workers.actors._CLOSING_TIME_S", 0.1)
    workers, orders = start(worker_timeout_s=2)
    orders.write_text(order)
    with pytest.raises(WorkerFailedError, match=message):
        for _ in (plan := ParallelRollouts(workers, mode=mode)):
            pass
    assert [state["sampler"] is None for state in workers.get_states()[1:]] == [False, True]
    assert plan.get_state()["stages"]


def test_a_call_that_waits_behind_slow_fragments_is_no_hang(start):
    workers, _ = start(worker_timeout_s=2)
    plan = ParallelRollouts(workers, mode="raw").for_each(lambda _: time.sleep(1.2)).gather_async(3)
    next(plan)
    assert len(workers.foreach_worker(id)) == 3


def test_a_worker_that_keeps_failing_ends_the_run_with_its_cause(start):
    workers, orders = start(recreate_failed_workers=True, max_worker_failures=3)
    for order, cause in [("raise", "OSError: the simulator is on fire"), ("die", "died")]:
        plan = ParallelRollouts(workers, mode="async")
        while next(plan)["worker_index"][0] != 2:
            pass
        orders.write_text(order)
        with pytest.raises(WorkerFailedError, match=f"Worker 2 has failed 3 times.*{cause}"):
            for _ in plan:
                pass
        orders.unlink()
        plan.close()


def kill_and_recover(trainer, kills):
    for kill in range(kills):
        pids = pids_by_index(trainer.workers)
        os.kill(pids[1 + kill % 2], signal.SIGKILL)
        results = [trainer.train()]
        while results[-1]["num_healthy_workers"] < 2 or len(pids_by_index(trainer.workers)) < 2:
            results.append(trainer.train())
        assert pids_by_index(trainer.workers)[1 + kill % 2] != pids[1 + kill % 2]
    return trainer.train()


def counting(trainer_class):
    """Counts the rows that really reach the policy, by worker."""

    class Counting(trainer_class.default_policy):
        rows = np.zeros(3, int)

        def load_batch_into_buffer(self, batch, buffer_index=0):
            self.rows = self.rows + np.bincount(batch["worker_index"], minlength=3)
            return super().load_batch_into_buffer(batch, buffer_index)

    return trainer_class.with_updates(default_policy=Counting)


RECREATING = {"env": "CartPole-v1", "seed": 0, "num_workers": 2, "recreate_failed_workers": True}


@pytest.mark.parametrize(("trainer_class", "kills"), [(IMPALATrainer, 10), (PPOTrainer, 10)])
def test_training_goes_on_through_kills_and_its_counters_stay_true(trainer_class, kills, tmp_path):
    with counting(trainer_class)(RECREATING) as trainer:
        best = 0
        for _ in range(kills // 2):
            best = max(best, kill_and_recover(trainer, 2)["episode_reward_mean"])
        before = trainer.get_policy().rows
        for _ in range(3):
            trainer.train()
        assert (trainer.get_policy().rows > before)[1:].all()
        os.kill(pids_by_index(trainer.workers)[1], signal.SIGKILL)
        trainer.restore(trainer.save(tmp_path))
        counters, rows = trainer.plan.shared_metrics.get().counters, trainer.get_policy().rows.sum()
        threads = trainer.workers.local_worker().learner_threads
        uncounted = sum(steps for thread in threads for steps, _ in thread.outqueue.queue)
        assert counters["num_steps_trained"] + uncounted == rows
        assert 0 <= counters["num_steps_sampled"] - rows < 2 * trainer.config["train_batch_size"]
        assert trainer.train()["timesteps_total"] > rows and best > 40
        print(f" {kills} kills, {rows:,} steps trained and counted, best return {best:.0f}")


def test_a_replay_actor_comes_back_empty_and_its_rows_are_counted_as_lost(tmp_path):
    config = RECREATING | {"num_workers": 1, "buffer_size": 600, "learning_starts": 200}
    with ApexTrainer(config | {"timesteps_per_iteration": 2000, "compile": False}) as trainer:
        assert trainer.train()["info"]["num_replay_rows_lost"] == 0
        [replay] = [stage for stage in trainer.plan.stage.upstream() if stage.name == "Replay"]
        first, second = replay._actors
        for lost, victims in [(300, [first]), (900, [first, second])]:
            for victim in victims:
                ray.kill(victim, no_restart=False)
            trainer.save(tmp_path)
            while not all(link.is_up() for link in replay._links):
                trainer.train()
            trainer.train()
            assert trainer.train()["info"]["num_replay_rows_lost"] == lost
        trainer.restore(tmp_path)
        late = {"default_policy": (np.array([5]), np.array([1.0]))}
        ray.get([actor.update_priorities.remote(late) for actor in (first, second)])
        before, after = (trainer.train()["info"]["num_steps_trained"] for _ in range(2))
        assert after > before


def test_ddppos_workers_are_identical_again_after_a_kill():
    config = RECREATING | {"train_batch_size": 128, "sgd_minibatch_size": 64, "num_sgd_iter": 1}
    with DDPPOTrainer(config) as trainer:
        trainer.train()
        result = kill_and_recover(trainer, 1)
        _, first, second = trainer.workers.foreach_policy(lambda policy, _: policy.get_state())
        assert_same(
            *([state["weights"], state["learner"]["optimizer"]] for state in (first, second))
        )
        assert first["learner"]["optimizer"]["steps"] == result["info"]["num_steps_trained"] / 64


def test_asps_replicas_agree_after_a_kill():
    with ASPTrainer(RECREATING | {"max_staleness": 5, "timesteps_per_iteration": 800}) as trainer:
        kill_and_recover(trainer, 1)
        trainer.train()
        land_everything(trainer)
        assert_replicas_agree(trainer)


@pytest.mark.parametrize("size", [10, 10**6])
def test_a_worker_comes_back_however_large_its_arguments(size):
    table = np.random.default_rng(0).random(size)
    arguments = {"env_creator": CountingEnv, "policy_spec": StandInPolicy}
    config = {"recreate_failed_workers": True, "env_config": {"table": table}}
    workers = WorkerSet.start(1, **arguments, policy_config=config)
    try:
        os.kill(pids_by_index(workers)[1], signal.SIGKILL)
        workers.sample()
        assert_same(workers.foreach_worker(lambda w: w.config["env_config"]["table"]), [table] * 2)
    finally:
        workers.stop()


@pytest.mark.parametrize(
    ("last_file", "is_death"), [("python/ray/includes/common.pxi", True), ("my_env.py", False)]
)
def test_only_rays_own_os_error_means_that_a_node_is_lost(last_file, is_death):
    frames = [f'  File "{file}", line 1, in f' for file in ("python/ray/_raylet.pyx", last_file)]
    error = ray.exceptions.RayTaskError("f", "\n".join(frames), OSError("Connection reset by peer"))
    assert _is_death(error.as_instanceof_cause()) == is_death
