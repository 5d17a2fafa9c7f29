import gymnasium
import numpy as np
import pytest
import torch

from rollflow import ConfigError, load_policy
from rollflow.algorithms import DQNTrainer, PPOTrainer, TD3Trainer
from rollflow.policies.torch import TorchModel
from tests.helpers import FRAMEWORKS, assert_same
from tests.many_agents import simple_spread

CONFIG = {
    "seed": 0,
    "train_batch_size": 128,
    "num_sgd_iter": 2,
    "observation_filter": "MeanStdFilter",
}
HEAD = ["policy.head.weight", "policy.head.bias"]


def three_actions(config):
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformAction(env, lambda a: a % 2, gymnasium.spaces.Discrete(3))


def weights_of(trainer):
    return trainer.get_policy().get_weights()


def unchanged(now, before):
    return {
        n
        for n in now
        if now[n].shape == before[n].shape and now[n].tobytes() == before[n].tobytes()
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with PPOTrainer(CONFIG | {"compile": False}, "CartPole-v1") as trainer:
        trainer.train()
        return trainer.save(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frozen_weights_and_filter_stay_the_checkpoints_bit_for_bit(
    source, framework, compile, tmp_path
):
    saved = load_policy(source).get_weights()
    frozen = {name for name in saved if name.startswith(("policy.hidden.", "normalizer."))}
    config = CONFIG | {"framework": framework, "compile": compile, "init_checkpoint": source}
    config |= {"frozen_weights": ["policy.hidden."], "freeze_filter": True}
    with PPOTrainer(config, three_actions) as trainer:
        assert sorted(trainer.fresh_weights["default_policy"]) == sorted(HEAD)
        assert unchanged(weights_of(trainer), saved) == saved.keys() - HEAD
        trainer.train()
        trainer.save(tmp_path)
        trainer.train()
        expected = weights_of(trainer)
    with PPOTrainer(config, three_actions) as trainer:
        trainer.restore(tmp_path)
        trainer.train()
        assert_same(weights_of(trainer), expected)
        assert len(frozen) == 7
        assert unchanged(expected, saved) == frozen
        trainer.reset_config({"frozen_weights": [], "freeze_filter": False})
        assert_same(weights_of(trainer), expected)
        trainer.train()
        assert not unchanged(weights_of(trainer), saved)


@pytest.mark.slow
def test_remote_workers_start_from_the_checkpoint_too(source, ray_cluster):
    config = CONFIG | {"num_workers": 1, "init_checkpoint": source, "freeze_filter": True}
    saved = load_policy(source).get_weights()
    with PPOTrainer(config, "CartPole-v1") as trainer:
        assert_same(trainer.workers.foreach_policy(lambda p, _: p.get_weights()), [saved] * 2)
        trainer.train()
        assert unchanged(weights_of(trainer), saved) == {n for n in saved if "normalizer" in n}


def test_a_filter_that_does_not_fit_starts_fresh_with_its_count(source):
    with PPOTrainer(CONFIG, "MountainCar-v0") as trainer:
        fresh = trainer.load_weights(source)
        assert {"normalizer.obs.rows", "policy.hidden.0.weight"} <= set(fresh)
        assert "policy.hidden.1.weight" not in fresh
        assert weights_of(trainer)["normalizer.obs.rows"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation_filter": "NoFilter"}, "another 'observation_filter'"),
        ({"model": {"fcnet_activation": "relu"}}, "another 'model.fcnet_activation'"),
        ({"init_policy_id": "other"}, "no policy 'other'"),
        ({"init_checkpoint": "nowhere"}, "nowhere"),
        ({"frozen_weights": ["polcy.hidden.0."]}, "Did you mean 'policy.hidden.0.'"),
        ({"frozen_weights": ["policy.", "value."]}, "nothing to train"),
        (
            {"freeze_filter": True, "observation_filter": "NoFilter"},
            "needs an 'observation_filter'",
        ),
    ],
)
def test_what_would_go_wrong_is_refused(source, changes, message):
    with pytest.raises(ConfigError, match=message):
        PPOTrainer(CONFIG | {"init_checkpoint": source} | changes, "CartPole-v1")


@pytest.mark.parametrize(
    ("trainer_class", "env"), [(DQNTrainer, "CartPole-v1"), (TD3Trainer, "Pendulum-v1")]
)
def test_freezing_holds_with_target_networks_and_several_objectives(trainer_class, env):
    config = {
        "learning_starts": 32,
        "timesteps_per_iteration": 64,
        "train_batch_size": 8,
        "compile": False,
    }
    with trainer_class(config, env) as trainer:
        prefix = (
            next(name for name in weights_of(trainer) if "hidden.0." in name).partition("0.")[0]
            + "0."
        )
    with trainer_class(config | {"frozen_weights": [prefix]}, env) as trainer:
        before = weights_of(trainer)
        trainer.train()
        same = unchanged(weights_of(trainer), before)
        assert {name for name in same if not name.startswith("target.")} == {
            f"{prefix}weight",
            f"{prefix}bias",
        }


class Normed(TorchModel):
    def __init__(self, observation_space, action_space, num_outputs, config):
        super().__init__(observation_space, action_space, num_outputs, config)
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.norm, self.head = torch.nn.BatchNorm1d(4), torch.nn.Linear(4, num_outputs + 1)

    def forward(self, batch, state=None, seq_lens=None):
        self._outputs = self.head(self.norm(self.body(batch["obs"])))
        return self._outputs[:, 1:], []

    def value_function(self):
        return self._outputs[:, 0]


def test_a_frozen_batch_norm_keeps_its_running_statistics():
    config = CONFIG | {
        "model": {"custom_model": Normed},
        "frozen_weights": ["body."],
        "compile": False,
    }
    with PPOTrainer(config, "CartPole-v1") as trainer:
        before = weights_of(trainer)
        trainer.train()
        assert unchanged(weights_of(trainer), before) == {
            n for n in before if n.startswith("body.")
        }
        assert np.any(weights_of(trainer)["norm.running_mean"])


@pytest.mark.parametrize("sees_state", [False, True])
def test_an_actor_keeps_its_filter_when_the_critic_gains_or_loses_the_state(tmp_path, sees_state):
    config = CONFIG | {"env": simple_spread, "compile": False}
    obs = np.random.default_rng(0).normal(size=(5, 18)).astype(np.float32)

    def logits(trainer):
        return trainer.get_policy().compute_actions(obs)[2]["action_dist_inputs"]

    with PPOTrainer(config | {"critic_sees_state": sees_state}) as first:
        first.train()
        config |= {"critic_sees_state": not sees_state, "init_checkpoint": first.save(tmp_path)}
        with PPOTrainer(config) as second:
            np.testing.assert_allclose(logits(second), logits(first), atol=1e-6)


def test_a_restore_that_unfreezes_says_so(tmp_path, said):
    with PPOTrainer(CONFIG | {"frozen_weights": ["policy."]}, "CartPole-v1") as trainer:
        trainer.save(tmp_path)
    with PPOTrainer(CONFIG, "CartPole-v1") as trainer:
        trainer.restore(tmp_path)
    assert any("had 'frozen_weights'" in notice for notice in said)
