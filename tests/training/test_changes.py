import random
import threading

import numpy as np
import pytest
import torch

from rollflow import Callbacks, ConfigError, PolicySpec
from rollflow.algorithms import DQNTrainer, PPOTrainer
from rollflow.algorithms.continuous import ContinuousTrainer
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts, StandardMetricsReporting
from rollflow.policies import PPOPolicy
from rollflow.workers import get_global_worker
from tests.helpers import assert_same, make_worker
from tests.many_agents import Relay, by_name, worker_for
from tests.training.test_resume import Noisy

SMALL = {"seed": 0, "compile": False, "train_batch_size": 64, "num_sgd_iter": 1}
SMALL |= {"num_envs_per_worker": 2}
TWO = {"policies": ["a", "b"], "policy_mapping_fn": by_name}


class Unsaved(Noisy):
    """No checkpoint can hold it, and it draws from every global generator."""

    def __init__(self, config=None):
        super().__init__({"length": 7})
        self.lock = threading.Lock()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + float(torch.rand(())), *rest


class UnsavedRelay(Relay):
    def __init__(self):
        super().__init__(length=7)
        self.lock = threading.Lock()


def drawn_opponent(agent_id):
    return "learner" if agent_id == "a" else random.choice(["past", "first"])


LEAGUE = {
    "policies": ["learner", "past", "first"],
    "policy_mapping_fn": drawn_opponent,
    "policies_to_train": ["learner"],
}
RUNS = {
    "one": (PPOTrainer, {"env": Unsaved, "normalize_rewards": True, "kl_coeff": 0.2}),
    "league": (PPOTrainer, {"env": UnsavedRelay, "multiagent": LEAGUE}),
    "replay": (DQNTrainer, {"env": Unsaved, "learning_starts": 8, "timesteps_per_iteration": 24}),
}


@pytest.mark.parametrize(
    ("name", "num_workers"), [("one", 0), ("league", 0), ("replay", 0), ("one", 1), ("league", 1)]
)
def test_reset_config_changes_no_weight_of_a_seeded_run(name, num_workers, request):
    if num_workers:
        request.getfixturevalue("ray_cluster")
    kind, config = RUNS[name]
    config = {"observation_filter": "MeanStdFilter", "num_workers": num_workers} | config
    config |= SMALL if kind is PPOTrainer else {"seed": 0, "compile": False}

    def weights(changes):
        with kind(config) as trainer:
            for change in changes:
                trainer.train()
                if change is not None:
                    trainer.reset_config(change)
            trainer.train()
            return trainer.get_weights()

    # The second and third build everything again, for a key that no update reads.
    changes = [{}, {"evaluation_duration": 3}, {"evaluation_duration": 4}]
    assert_same(weights(changes), weights([None] * 3))


def test_reset_config_keeps_the_objects_that_users_hold():
    class Noting(Callbacks):
        def on_train_result(self, *, trainer, result):
            result["calls"] = self.calls = getattr(self, "calls", 0) + 1
            trainer.reset_config({"lr": trainer.config["lr"] / 2})

    with PPOTrainer(SMALL | {"callbacks": Noting, "lr": 0.5}, Unsaved) as trainer:
        policy, envs = trainer.get_policy(), trainer.workers.local_worker().foreach_env(id)
        policy.hyper["entropy_coeff"] = 0.25
        assert [trainer.train()["calls"] for _ in range(2)] == [1, 2]
        assert trainer.get_policy() is policy
        assert trainer.workers.local_worker().foreach_env(id) == envs
        assert (policy.hyper.value("lr"), policy.hyper.value("entropy_coeff")) == (0.125, 0.25)


def test_a_checkpoint_after_reset_config_resumes_exactly(tmp_path):
    with PPOTrainer(SMALL, Noisy) as trainer:
        trainer.train()
        trainer.reset_config({"lr": 0.01})
        trainer.save(tmp_path)
        trainer.train()
        expected = trainer.get_weights()
    with PPOTrainer(SMALL | {"lr": 0.01}, Noisy) as trainer:
        trainer.restore(tmp_path)
        trainer.train()
        assert_same(trainer.get_weights(), expected)


def test_check_config_leaves_the_process_alone():
    def draws(checking):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(5)
        if checking:
            PPOTrainer.check_config(SMALL | {"env": Unsaved})
        return random.random(), np.random.rand(), float(torch.rand(()))

    worker = make_worker()
    assert draws(checking=True) == draws(checking=False)
    assert get_global_worker() is worker


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"multiagent": {"policies": {"a": None, "b": None, "c": None}}}, "from the policies"),
        ({"multiagent": {"policies": {"a": None}}}, "from the policies"),
        ({"multiagent": {"policies": ["a"]}}, "from the policies"),
        ({"model": {"fcnet_hiddens": [3]}}, "do not fit"),
    ],
)
def test_a_refused_change_changes_nothing(changes, cause):
    def weights(trying):
        multiagent = TWO | {"policies": {"a": None, "b": None}}
        with PPOTrainer(SMALL | {"multiagent": multiagent}, UnsavedRelay) as trainer:
            trainer.train()
            if trying:
                with pytest.raises(ConfigError, match=cause):
                    trainer.reset_config(changes)
            trainer.train()
            return trainer.get_weights()

    assert_same(weights(trying=True), weights(trying=False))


def test_an_operator_that_would_lose_its_state_refuses_a_new_config():
    class Counting:
        def __init__(self):
            self.calls = (number for number in range(9))

        def __call__(self, item):
            next(self.calls)
            return item

    def plan(workers, config):
        counted = ParallelRollouts(workers).for_each(Counting())
        return StandardMetricsReporting(counted, workers, config)

    with PPOTrainer.with_updates(execution_plan=plan)(SMALL, CountingEnv) as trainer:
        trainer.train()
        with pytest.raises(ConfigError, match="for its self.calls"):
            trainer.reset_config({"lr": 0})
        assert trainer.train()["timesteps_total"] == 128


def test_assignments_reach_every_worker(ray_cluster):
    config = SMALL | {"num_workers": 1, "multiagent": TWO, "env_config": {"length": 5}}
    with PPOTrainer(config, Relay) as trainer:
        trainer.train()
        trainer.config["lr"] = 0.125
        trainer.config["env_config"]["length"] = 2
        trainer.workers.local_worker().policy_mapping_fn = lambda agent_id: "b"
        trainer.workers.local_worker().policies_to_train.remove("a")
        assert trainer.train()["episode_reward_min"] == 4
        assert trainer.workers.foreach_policy(lambda p, _: p.hyper.value("lr")) == [0.125] * 4
        assert trainer.workers.foreach_worker(lambda w: w.policies_to_train) == [["b"]] * 2
        assert list(trainer.workers.sample()[0].policy_batches) == ["b"]


@pytest.mark.parametrize(
    ("assign", "cause"),
    [
        (lambda trainer: trainer.config.update(lr=-1), "'lr' cannot be -1"),
        (lambda trainer: trainer.config.update(learning_rate=1), "Unknown config key"),
        (lambda trainer: trainer.config.pop("gamma"), "cannot be removed"),
        (lambda trainer: trainer.config["model"].update(fcnet_hiddens=[3]), "do not fit"),
        (lambda trainer: trainer.get_policy().config.update(lr=1), r"hyper\['lr'\]"),
        (lambda trainer: setattr(trainer.workers.local_worker(), "explore", False), "arguments"),
    ],
)
def test_an_assignment_that_cannot_apply_is_refused_and_undone(assign, cause):
    with PPOTrainer(SMALL, CountingEnv) as trainer:
        before = repr(sorted(trainer.config.items()))
        with pytest.raises(ConfigError, match=cause):
            assign(trainer)
            trainer.train()
        assert trainer.train()["training_iteration"] == 1
        assert repr(sorted(trainer.config.items())) == before


def test_a_users_own_keys_may_be_written():
    def plan(workers, config):
        first = config["read_once"]
        results = StandardMetricsReporting(ParallelRollouts(workers), workers, config)
        return results.for_each(lambda result: result | {"mine": (first, config["stage"])})

    Mine = PPOTrainer.with_updates(
        execution_plan=plan,
        default_config={"stage": 0, "read_once": 0},
        before_init=lambda trainer: trainer.config.update(gamma=0.5),
        after_init=lambda trainer: trainer.config.update(note="ready"),
    )
    with Mine(SMALL, CountingEnv) as trainer:
        built = trainer.plan
        trainer.config = trainer.config | {"stage": 1}
        assert (trainer.train()["mine"], trainer.plan) == ((0, 1), built)
        trainer.config["read_once"] = 2
        assert trainer.train()["mine"] == (2, 1)
        assert [trainer.get_policy().config[key] for key in ("stage", "gamma")] == [1, 0.5]
        trainer.config["gamma"] = 0.9
        with pytest.raises(ConfigError, match="this trainer sets it"):
            trainer.train()


def test_a_lone_worker_takes_a_new_mapping():
    worker = worker_for(Relay, 5)
    worker.policy_mapping_fn = lambda agent_id: "a"
    assert list(worker.sample().policy_batches) == ["a"]


@pytest.mark.slow
def test_a_continuous_run_keeps_its_folder_under_a_new_config(ray_cluster, tmp_path):
    config = {"checkpoint_dir": str(tmp_path), "checkpoint_interval": 1, "publish_interval": 2}
    with ContinuousTrainer(config | {"compile": False}, CountingEnv) as trainer:
        trainer.train()
        trainer.reset_config({"gamma": 0.5})
        assert trainer.train()["training_iteration"] == 2


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"lr": 0.1}, "Nothing reads Mine.lr"),
        ({"fcnet_hiddens": [8]}, "Nothing reads Mine.fcnet_hiddens"),
        ({"config": {"lr": 0.1}}, "Call it default_config"),
        ({"policy_class": PPOPolicy}, "Call it default_policy"),
        ({"training_step": lambda self: {}}, "Define execution_plan"),
        ({"after_init": lambda self: self.config.update(lr=0)}, "before_init"),
    ],
)
def test_a_setting_on_the_class_that_nothing_reads_is_refused(members, cause):
    with pytest.raises(ConfigError, match=cause):
        type("Mine", (PPOTrainer,), members | {"__module__": __name__})(SMALL, CountingEnv)


def test_a_class_attribute_that_its_class_reads_is_allowed():
    class Mine(PPOTrainer):
        lr = 0.25

        @classmethod
        def get_default_config(cls):
            return {"lr": cls.lr}

    assert Mine.resolve_config({})["lr"] == 0.25


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"fcnet_hiddens": [8]}, "belongs under 'model'"),
        ({"policies_to_train": ["a"]}, "belongs under 'multiagent'"),
        ({"model": {"lr": 1}}, "'model.lr'"),
        ({"multiagent": TWO | {"lr": 1}}, "'multiagent.lr'"),
        *(
            ({"multiagent": {"policies": {"a": PolicySpec(config={key: 7})}}}, f"own '{key}'")
            for key in ("train_batch_size", "num_sgd_iter", "evaluation_duration")
        ),
    ],
)
def test_a_key_under_the_wrong_parent_is_refused(config, cause):
    with pytest.raises(ConfigError, match=cause):
        PPOTrainer(SMALL | config, Relay)
