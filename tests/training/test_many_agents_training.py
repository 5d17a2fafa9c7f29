import json
import math
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner

from rollflow import ConfigError, PolicySpec, load_policy
from rollflow.algorithms import (
    A2CTrainer,
    A3CTrainer,
    APPOTrainer,
    ASPTrainer,
    DDPPOTrainer,
    EASGDTrainer,
    IMPALATrainer,
    PPOTrainer,
)
from rollflow.cli.commands import app
from rollflow.policies import A2CPolicy, IMPALAPolicy, PPOPolicy
from rollflow.policies.random_policy import RandomPolicy
from tests.helpers import ROOT, assert_same, flat
from tests.many_agents import Relay, Unlike, Visitors, by_name, tic_tac_toe

SMALL = {"seed": 0, "train_batch_size": 42, "num_envs_per_worker": 2, "num_sgd_iter": 1}


def two(policies=("a", "b"), **more):
    return {"multiagent": {"policies": policies, "policy_mapping_fn": by_name, **more}}


def test_policies_with_different_spaces_train_and_are_reported_apart():
    with PPOTrainer(SMALL | two({"b", "a"}), Unlike) as trainer:
        result = trainer.train()
        assert trainer.get_policy("b").action_space == Unlike.action_spaces["b"]
        assert trainer.compute_single_action(1, policy_id="a") in range(3)
        assert trainer.evaluate(2)["evaluation"]["policy_reward_mean"].keys() == {"a", "b"}
    assert (result["timesteps_total"], result["agent_timesteps_total"]) == (42, 84)
    assert result["info"]["num_agent_steps_trained"] == 84
    assert result["info"]["learner"].keys() == {"a", "b"}
    assert result["episode_reward_mean"] == pytest.approx(
        sum(result["policy_reward_mean"].values())
    )


def test_without_the_key_all_agents_share_the_default_policy():
    with PPOTrainer(SMALL, Relay) as trainer:
        for result in (trainer.train(), trainer.evaluate(2)["evaluation"]):
            assert result["episode_reward_mean"] == 10
            assert result["policy_reward_mean"] == {"default_policy": 5}


def test_only_the_policies_to_train_change():
    with PPOTrainer(SMALL | two(policies_to_train=["b"]), Relay) as trainer:
        before = trainer.get_weights()
        trainer.train()
        after = trainer.get_weights()
    assert_same(before["a"], after["a"])
    assert not np.array_equal(flat(before["b"]), flat(after["b"]))


def test_a_scripted_policy_is_not_trained_and_an_unused_one_reports_nan():
    policies = {"a": (None, None, None, {}), "b": PolicySpec(RandomPolicy), "c": None}
    with PPOTrainer(SMALL | two(policies) | {"normalize_rewards": True}, Relay) as trainer:
        result = trainer.train()
    assert result["info"]["learner"].keys() == {"a"}
    assert math.isnan(result["policy_reward_mean"]["c"])


def test_a_policy_gets_its_classs_defaults_under_the_given_keys_under_its_own():
    policies = {"a": PolicySpec(config={"lr": 0.5}), "b": PolicySpec(IMPALAPolicy)}
    given = {"lr": 0.25, "gamma": 0.5, "vtrace_clip_rho_threshold": 2}
    with PPOTrainer(SMALL | given | two(policies), Relay) as trainer:
        a, b = (trainer.get_policy(name).config for name in "ab")
    assert (a["lr"], a["gamma"], a["lambda"]) == (0.5, 0.5, 0.95)
    assert (b["lr"], b["gamma"], b["lambda"], b["vtrace_clip_rho_threshold"]) == (0.25, 0.5, 1, 2)


@pytest.mark.parametrize(("unit", "steps"), [("env_steps", 40), ("agent_steps", 20)])
@pytest.mark.parametrize("trainer_class", [PPOTrainer, A2CTrainer, IMPALATrainer])
def test_count_steps_by_sizes_the_batch(trainer_class, unit, steps):
    sizes = {"train_batch_size": 40, "rollout_fragment_length": 5, "timesteps_per_iteration": 0}
    config = {"num_workers": 0, "num_envs_per_worker": 2, **sizes, **two(count_steps_by=unit)}
    with trainer_class(config, Unlike) as trainer:
        assert trainer.train()["info"]["num_steps_trained"] == steps


def test_a_fragment_without_rows_for_a_policy_is_no_fault():
    config = {"train_batch_size": 1, "timesteps_per_iteration": 0, **two()}
    with A2CTrainer(config, Relay) as trainer:
        trained = [trainer.train()["info"]["num_agent_steps_trained"] for _ in range(5)]
    assert trained == [0, 1, 2, 3, 5]


def draws_lots(agent_id):
    return "ab"[np.random.randint(2)]


RESUMED = {
    "turns": {"env": tic_tac_toe, **two(policy_mapping_fn=draws_lots)},
    "new agents": {"env": Visitors, "extra_columns": ["infos", "prev_actions"]},
    "normalised": {"env": Unlike, "normalize_rewards": True, "train_batch_size": 40, **two()},
    "whole": {"env": tic_tac_toe, "batch_mode": "complete_episodes"},
}


def check_resumes(config, folder):
    with PPOTrainer(config) as trainer:
        trainer.train()
        trainer.save(folder)
        expected = [trainer.train()["policy_reward_mean"] for _ in range(2)], trainer.get_weights()
    with PPOTrainer(config) as trainer:
        trainer.restore(folder)
        trainer.evaluate(1)
        actual = [trainer.train()["policy_reward_mean"] for _ in range(2)], trainer.get_weights()
    assert_same(actual, expected)


@pytest.mark.parametrize("case", RESUMED)
def test_a_run_resumes_bit_for_bit(case, tmp_path):
    check_resumes(SMALL | RESUMED[case], tmp_path)


def test_a_checkpoints_policies_load_and_evaluate(tmp_path):
    of_a_script = eval("lambda agent: agent", {"__name__": "__main__"})
    config = SMALL | two({"a": None, "b": A2CPolicy}, policy_mapping_fn=of_a_script)
    with PPOTrainer(config, Unlike) as trainer:
        trainer.save(tmp_path)
        assert_same(load_policy(tmp_path, "b").get_weights(), trainer.get_weights()["b"])
    assert type(load_policy(tmp_path, "a")) is PPOPolicy
    flags = "evaluate", str(tmp_path), "--episodes", "2", "--seed", "0"
    done = CliRunner().invoke(app, [*flags, "--policy-mapping-fn", "tests.many_agents:by_name"])
    assert CliRunner().invoke(app, flags).stdout == done.stdout  # This process has the lambda.
    elsewhere = [sys.executable, "-m", "rollflow", *flags, "--trust", "tests.many_agents"]
    refusal = subprocess.run(elsewhere, capture_output=True, text=True, cwd=ROOT).stderr
    assert "--policy-mapping-fn" in refusal
    assert json.loads(done.stdout)["policy_reward_mean"].keys() == {"a", "b"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"multiagent": {"polices": ["a"]}}, "multiagent.polices.*'policies'"),
        ({"multiagent": {"policies": ["a", "b"]}}, "must say which one plays"),
        (two("ab"), "must be a list of names"),
        (two({"a": 3}), "must be a PolicySpec"),
        (two(policies_to_train=["c"]), "Unknown policy 'c'"),
        (two(count_steps_by="agents"), "agent_steps"),
        (two(policy_mapping_fn=lambda: "a"), "must be a function of"),
        (two({"a": PolicySpec(config={"gama": 1}), "b": None}), "a.config.gama.*'gamma'"),
        (two({"a": PolicySpec(config={"num_sgd_iter": 7}), "b": None}), "own 'num_sgd_iter'"),
        (two({"a": PolicySpec(action_space=spaces.Discrete(5)), "b": None}), "'a'.*Discrete.5"),
        ({"env": Unlike}, "plays 'a', whose observation_space is Discrete.3., and 'b'"),
        ({"env": Unlike, **two(["a", "b", "c"])}, "policy 'c' cannot be inferred"),
        ({"env": "CartPole-v1", **two()}, "has one agent"),
    ],
)
def test_bad_input_is_named(config, message):
    with pytest.raises(ConfigError, match=message), PPOTrainer({"env": Relay} | config) as trainer:
        trainer.train()


def test_an_algorithm_without_batches_refuses_count_steps_by():
    with pytest.raises(ConfigError, match="'count_steps_by' has no use"):
        A3CTrainer(two(count_steps_by="agent_steps"), Relay)


@pytest.mark.slow
def test_tensorflow_policies_train_and_resume(tmp_path):
    check_resumes(SMALL | RESUMED["turns"] | {"framework": "tf2"}, tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
class TestRemoteWorkers:
    def test_a_run_resumes_bit_for_bit(self, tmp_path):
        check_resumes(SMALL | RESUMED["turns"] | {"num_workers": 2}, tmp_path)

    @pytest.mark.parametrize(
        "trainer_class",
        [
            A3CTrainer,
            APPOTrainer,
            ASPTrainer,
            DDPPOTrainer,
            EASGDTrainer,
        ],
    )
    def test_each_algorithm_trains_and_counts_agents_apart(self, trainer_class):
        config = {"timesteps_per_iteration": 200, **two(["a", "b"])}
        with trainer_class(config, Unlike) as trainer:
            result = trainer.train()
        info = result["info"]
        assert info["learner"].keys() == {"a", "b"}
        assert info["num_agent_steps_sampled"] == 2 * info["num_steps_sampled"]
        assert info["num_agent_steps_trained"] == 2 * info["num_steps_trained"] > 0

    def test_ddppo_trains_a_policy_that_only_one_worker_has_rows_for(self):
        def mapping(agent_id, episode, worker):
            return agent_id if worker.worker_index == 1 else "a"

        with DDPPOTrainer(SMALL | two(policy_mapping_fn=mapping), Relay) as trainer:
            before = trainer.get_policy("b").get_weights()["value.head.bias"]
            assert trainer.train()["info"]["learner"].keys() == {"a", "b"}
            weights = trainer.workers.foreach_worker(lambda w: w.get_policy("b").get_weights())
        first, *others = (own["value.head.bias"] for own in weights)
        assert first != before
        assert others == [first, first]
