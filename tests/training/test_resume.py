import json
import random
import re
import threading

import gymnasium
import numpy as np
import pytest
from torch import nn

from rollflow import Callbacks
from rollflow.algorithms import A2CTrainer, PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts, StandardMetricsReporting, TrainOneStep
from tests.helpers import assert_same, flat, run_python
from tests.policies.test_learner import WithTorchAdam
from tests.policies.test_models import Small

RUN = """
    import hashlib, json, sys
    from rollflow.algorithms import PPOTrainer
    from rollflow.learning import compile_schedule

    compile_schedule.EAGER_STEPS["native"] = 56  # So that `auto` compiles in the eighth iteration.
    config, folder, resuming = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3] == "resume"
    with PPOTrainer(config) as trainer:
        if resuming:
            trainer.restore(folder)
        while trainer.iteration < 10:
            result = trainer.train()
            if trainer.iteration == 5 and sys.argv[3] == "save":
                trainer.save(folder)
                break
        policy = trainer.get_policy()
        weights = b"".join(w.tobytes() for w in policy.get_weights().values())
        print(hashlib.sha256(weights).hexdigest(), policy.learner.compilations)
        print({k: v for k, v in result.items() if "time_" not in k and k != "timers"})
"""


@pytest.mark.parametrize(
    ("num_workers", "compile"),
    [
        (0, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(0, True), (0, "auto"), (2, False), (2, True)]
        ),
    ],
)
def test_ten_iterations_equal_five_and_five_more_in_a_new_process(num_workers, compile, tmp_path):
    config = {
        "env": "CartPole-v1",
        "seed": 3,
        "num_workers": num_workers,
        "compile": compile,
        "train_batch_size": 256,
        "sgd_minibatch_size": 64,
        "num_sgd_iter": 2,
        "observation_filter": "MeanStdFilter",
        "normalize_rewards": True,
        "kl_coeff": 0.2,
        "kl_target": 0.001,
    }
    straight, halfway, resumed = (
        run_python(RUN, json.dumps(config), tmp_path, role)
        for role in ("straight", "save", "resume")
    )
    assert resumed == straight != halfway
    assert straight.split()[1] == ("1" if compile else "0")
    assert float(re.search(r"'cur_kl_coeff': ([^,}]+)", halfway)[1]) != 0.2


class Noisy(CountingEnv):
    """Draws from the global generators, as careless environments do."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + random.random() + np.random.rand(), *rest


class Guarded(CountingEnv):
    """Cannot be pickled, but gives its state."""

    def __init__(self, config=None):
        super().__init__()
        self.lock = threading.Lock()

    def get_state(self):
        return self._episode, self._step

    def set_state(self, state):
        self._episode, self._step = state


class Dropping(Small):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body.extend([nn.Dropout(0.5), nn.BatchNorm1d(16)])


class Counting(Callbacks):
    ended = 0

    def on_episode_step(self, *, episode):
        episode.user_data["steps"] = episode.user_data.get("steps", 0) + 1

    def on_episode_end(self, *, episode):
        self.ended += 1
        episode.custom_metrics |= {"steps": episode.user_data["steps"], "ended": self.ended}

    def get_state(self):
        return self.ended

    def set_state(self, state):
        self.ended = state


def buffering_plan(workers, config):
    pieces = ParallelRollouts(workers).combine(lambda batch: batch.timeslices(50)).shuffle(3)
    return StandardMetricsReporting(pieces.for_each(TrainOneStep(workers)), workers, config)


def comparable(result):
    return repr(
        {key: value for key, value in result.items() if "time_" not in key and key != "timers"}
    )


CASES = {
    "a2c": (A2CTrainer, {"timesteps_per_iteration": 300, "lr_schedule": [[0, 1e-2], [3e3, 0]]}),
    "continuous": (PPOTrainer, {"env": "Pendulum-v1", "extra_columns": ["prev_actions"]}),
    "whole episodes": (PPOTrainer, {"batch_mode": "complete_episodes", "callbacks": Counting}),
    "native": (
        PPOTrainer,
        {"env": lambda c: gymnasium.make_vec("CartPole-v1", 4), "callbacks": Counting},
    ),
    "sync vector": (PPOTrainer, {"env": lambda c: gymnasium.make_vec("Acrobot-v1", 2, "sync")}),
    "old gym": (PPOTrainer, {"env": "gym/CartPole-v1"}),
    "global generators": (PPOTrainer, {"env": Noisy, "model": {"custom_model": Dropping}}),
    "own get_state": (PPOTrainer, {"env": lambda _: gymnasium.wrappers.TimeLimit(Guarded(), 2)}),
    "own optimizer": (PPOTrainer.with_updates(default_policy=WithTorchAdam), {}),
    "buffered batches": (PPOTrainer.with_updates(execution_plan=buffering_plan), {}),
    "evaluation": (PPOTrainer, {"evaluation_interval": 2, "evaluation_duration": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_resuming_is_exact_in_a_new_trainer_and_in_a_used_one(case, tmp_path, caplog):
    trainer_class, changes = CASES[case]
    config = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 120, **changes}

    def go_on(trainer):
        return [comparable(trainer.train()) for _ in range(3)], trainer.get_weights()

    with trainer_class(config) as first:
        go_on(first)
        saved = first.save(tmp_path)
        expected = go_on(first)
        first.restore(saved)
        assert_same(go_on(first), expected)
    with trainer_class(config) as second:
        second.restore(tmp_path)
        assert_same(go_on(second), expected)
    assert [record.message for record in caplog.records if record.name == "rollflow"] == []


SMALL = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 128, "kl_coeff": 0.4, "kl_target": 9}


def after_restoring(folder, saved_with, restored_with):
    with PPOTrainer(SMALL | saved_with) as trainer:
        trainer.train()
        trainer.save(folder)
    with PPOTrainer(SMALL | restored_with) as trainer:
        trainer.restore(folder)
        before, result = flat(trainer.get_policy().get_weights()), trainer.train()
        moved = (flat(trainer.get_policy().get_weights()) != before).any()
    return result["info"]["learner"]["default_policy"]["learner_stats"], moved


@pytest.mark.parametrize("policy_settings", [{}, {"lr_schedule": [[0, 1e-3], [1, 5e-4]]}])
def test_settings_come_from_the_new_config_and_learned_values_from_the_checkpoint(
    tmp_path, policy_settings
):
    statistics, moved = after_restoring(tmp_path, {"lr": 0} | policy_settings, {"lr": 0})
    assert (statistics["cur_lr"], statistics["cur_kl_coeff"], moved) == (0, 0.2, False)
    statistics, moved = after_restoring(
        tmp_path, {"lr": 0, "vf_clip_param": 1}, {"lr": 0.01, "kl_coeff": 0}
    )
    assert (statistics["cur_lr"], statistics["cur_kl_coeff"], moved) == (0.01, 0, True)
    assert "cur_vf_clip_param" not in statistics


def test_a_new_env_config_is_not_overridden_by_saved_environments(tmp_path, caplog):
    with PPOTrainer(SMALL | {"env": CountingEnv}) as trainer:
        trainer.train()
        trainer.save(tmp_path)
    with PPOTrainer(SMALL | {"env": CountingEnv, "env_config": {"length": 4}}) as trainer:
        trainer.restore(tmp_path)
        assert trainer.train()["episode_reward_max"] == 10
    assert "new episodes, because 'env_config' has changed" in caplog.text


def test_another_seed_goes_on_differently_and_no_seed_goes_on_the_same(tmp_path):
    losses = [after_restoring(tmp_path, {}, {"seed": s})[0]["total_loss"] for s in (0, None, 1)]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.slow
def test_the_number_of_workers_and_environments_may_change(tmp_path, ray_cluster, caplog):
    with PPOTrainer(SMALL) as trainer:
        trainer.train()
        weights, saved = trainer.get_weights(), trainer.save(tmp_path)
    for changes in ({"num_workers": 1}, {"num_envs_per_worker": 2}):
        with PPOTrainer(SMALL | changes) as trainer:
            trainer.restore(saved)
            assert_same(trainer.workers.foreach_worker(lambda w: w.get_weights())[-1], weights)
            assert trainer.train()["timesteps_total"] == 256
    assert "has 0 workers and this run 1" in caplog.text and "number has changed" in caplog.text


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("envpool/CartPole-v1", "not in its attributes"),
        ("ALE/Pong-v5", "cannot be pickled"),
    ],
)
def test_an_environment_that_cannot_give_its_state_says_so(env, reason, tmp_path, caplog):
    config = {"env": env, "train_batch_size": 8, "num_sgd_iter": 1, "num_envs_per_worker": 1}
    with PPOTrainer(config) as trainer:
        trainer.train()
        trainer.save(tmp_path)
        assert "state is not saved" in caplog.text and reason in caplog.text
        trainer.restore(tmp_path)
        assert "start new episodes" in caplog.text
        assert trainer.train()["training_iteration"] == 2


def test_reset_config_keeps_what_was_learned_or_changes_nothing():
    with PPOTrainer(SMALL) as trainer:
        trainer.train()
        weights = trainer.get_weights()
        with pytest.raises(ValueError, match="do not fit"):
            trainer.reset_config(SMALL | {"model": {"fcnet_hiddens": [3]}})
        assert trainer.reset_config({"lr": 0, "train_batch_size": 64})
        assert trainer.config["kl_target"] == 9
        assert trainer.train()["timesteps_total"] == 192
        assert_same(trainer.get_weights(), weights)


@pytest.mark.parametrize(
    ("limit", "scale", "edited"), [(3, 1, "_max_episode_steps"), (5, 100, "func.scale()")]
)
def test_an_edit_to_the_environment_is_not_undone(limit, scale, edited, tmp_path, caplog):
    def creator(limit, scale):
        def make(_):
            env = gymnasium.make("CartPole-v1", max_episode_steps=limit)
            return gymnasium.wrappers.TransformReward(env, lambda reward: scale * reward)

        return SMALL | {"env": make}

    with PPOTrainer(creator(5, 1)) as trainer:
        trainer.train()
        trainer.save(tmp_path)
    with PPOTrainer(creator(limit, scale)) as trainer:
        trainer.restore(tmp_path)
        trainer.workers.sample()
        assert {e.reward for e in trainer.workers.take_episodes().latest} == {limit * scale}
    assert f".{edited} is not what it was" in caplog.text
