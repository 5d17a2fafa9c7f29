"""`record_order` and `replay_order`."""

import random
import time

import pytest
import ray
from gymnasium.envs.classic_control import CartPoleEnv

from rollflow import ConfigError
from rollflow.algorithms import A3CTrainer, ASPTrainer, EASGDTrainer, IMPALATrainer, PPOTrainer
from rollflow.dataflow.answer_order import OrderRecorder, OrderReplayer
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts
from tests.helpers import assert_same, flat


class Delaying(CartPoleEnv):
    """No seed decides how long a step takes."""

    def __init__(self, config):
        super().__init__()

    def step(self, action):
        if random.SystemRandom().random() < 0.02:
            time.sleep(random.SystemRandom().uniform(0, 0.02))
        return super().step(action)


CONFIG = {"env": Delaying, "seed": 0, "num_workers": 3, "timesteps_per_iteration": 2000}
CONFIG |= {"observation_filter": "MeanStdFilter", "normalize_rewards": True}
CONFIG |= {"lr_schedule": {"type": "linear", "total_steps": 10**5}}


@pytest.mark.slow
@pytest.mark.parametrize("trainer_class", [A3CTrainer, EASGDTrainer, ASPTrainer])
def test_a_recorded_run_replays_to_identical_weights(trainer_class, tmp_path, ray_cluster, caplog):
    def run(trainer, saves):
        results = []
        for _ in range(4):
            result = trainer.train()
            results.append([result[key] for key in ("timesteps_total", "episode_reward_mean")])
            if saves:
                trainer.save(tmp_path / "checkpoint")
        return flat(trainer.get_policy().get_weights()), results

    order = str(tmp_path / "order")
    with trainer_class(CONFIG | {"record_order": order}) as trainer:
        recorded = run(trainer, saves=True)
        trainer.reset(CONFIG)
        assert (run(trainer, saves=False)[0] != recorded[0]).any()
    with trainer_class(CONFIG | {"replay_order": order}) as trainer:
        assert_same(run(trainer, saves=False), recorded)
        assert not caplog.text
        trainer.train()
        assert "The recording has ended" in caplog.text


@pytest.mark.slow
def test_a_loop_is_recorded_until_a_worker_fails_even_between_iterations(
    tmp_path, ray_cluster, caplog
):
    def loop(workers, config):
        for batch in ParallelRollouts(workers, mode="async"):
            yield {"worker": batch["worker_index"][0]}

    order, config = tmp_path / "order", CONFIG | {"num_workers": 2, "recreate_failed_workers": True}
    with A3CTrainer.with_updates(execution_plan=loop)(config | {"record_order": order}) as trainer:
        recorded = [trainer.train()["worker"] for _ in range(60)]
        trainer.reset(config | {"replay_order": order})
        assert [trainer.train()["worker"] for _ in range(59)] == recorded[:59]
        ray.kill(trainer.workers.remote_workers()[0], no_restart=False)
        while len(trainer.workers.foreach_worker(id)) == 3:
            pass
        trainer.train()
        assert "A worker has failed, so the run no longer follows" in caplog.text


SMALL = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 16, "num_sgd_iter": 1}


def test_a_replay_says_when_its_weights_differ_and_refuses_another_seed(tmp_path, caplog):
    order = str(tmp_path / "order")
    with PPOTrainer(SMALL | {"record_order": order}) as trainer:
        trainer.train(), trainer.train()
    with PPOTrainer(SMALL | {"replay_order": order, "lr": 0.1}) as trainer:
        trainer.train(), trainer.train()
    assert caplog.text.count("The weights differ from the recorded run's") == 1
    wider = SMALL | {"replay_order": order, "model": {"fcnet_hiddens": [7]}}
    with PPOTrainer(wider) as trainer, pytest.raises(ConfigError, match="from other weights"):
        trainer.train()
    with pytest.raises(ConfigError, match="recorded with seed=0 .* this run has seed=1"):
        PPOTrainer(SMALL | {"replay_order": order, "seed": 1})


def test_what_cannot_be_repeated_is_refused_and_writes_nothing(tmp_path):
    recording = {"record_order": str(tmp_path / "order")}
    with pytest.raises(ConfigError, match="needs a 'seed'"):
        PPOTrainer(recording, CountingEnv)
    with pytest.raises(ConfigError, match="does not work with a learner thread"):
        IMPALATrainer(recording | {"seed": 0, "num_workers": 0}, CountingEnv)
    assert not list(tmp_path.iterdir())


def answers(path, count):
    replayer = OrderReplayer(path, "run")
    return [replayer.ask("gather", lambda: ["live"], range(9)) for _ in range(count)]


def test_a_recording_is_never_replaced_and_replays_however_it_was_cut_or_saved(tmp_path):
    path, rng = tmp_path / "order.txt", random.Random(0)
    given = [rng.sample(range(9), rng.randrange(4)) for _ in range(10)]
    recorder = OrderRecorder(path, "run")
    for answer in given:
        recorder.ask("gather", answer.copy, range(9))
    assert OrderRecorder(path, "run").path.name == "order.1.txt"
    text = path.read_text()
    for length in range(text.index("\n") + 1, len(text) + 1):
        path.write_text(text[:length], encoding="utf-8-sig", newline="\r\n")
        whole = text[:length].count("\n") - 1
        assert answers(path, whole + 1) == [*given[:whole], ["live"]]


@pytest.mark.parametrize("line", ["moves 1", "gather 9", "gather -1", "gather x"])
def test_a_line_that_the_plan_cannot_follow_is_an_error(line, tmp_path):
    (path := tmp_path / "order").write_text(f"rollflow-order-1 run\n{line}\n")
    with pytest.raises(RuntimeError, match=f"Line 2 has '{line}'"):
        answers(path, 1)
    path.write_bytes(b"\xff" * 2**21)
    with pytest.raises(ConfigError, match="not a file that 'record_order' has written"):
        answers(path, 1)
