import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from rollflow import ConfigError, with_common_config
from rollflow.algorithms import A2CTrainer, PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.workers import WorkerSet


def three(_):
    return SyncVectorEnv([CountingEnv] * 3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gama": 0.9}, "Unknown config key 'gama'. Did you mean 'gamma'"),
        ({"model": {"fcnet_hidden": [4]}}, "'model.fcnet_hidden'. Did you mean 'fcnet_hiddens'"),
        ({"gamma": 1.5}, "'gamma' cannot be 1.5.*less than or equal to 1"),
        ({"lambda": -1}, "'lambda' cannot be -1"),
        ({"lr": float("nan")}, "'lr' cannot be nan"),
        ({"lr": "fast"}, "'lr' cannot be 'fast'.*number"),
        ({"num_sgd_iter": True}, "'num_sgd_iter' cannot be True"),
        ({"train_batch_size": 100.5}, "'train_batch_size' cannot be 100.5"),
        ({"batch_mode": "complete_episode"}, "Did you mean 'complete_episodes'"),
        ({"model": {"fcnet_hiddens": [0]}}, "'model.fcnet_hiddens'"),
        ({"lr_schedule": [1, 2]}, r"\[timestep, value\] pairs"),
        ({"lr_schedule": [[5, 1], [5, 0]]}, "increase"),
        ({"sgd_minibatch_size": 4096}, "'sgd_minibatch_size'.*larger than 'train_batch_size'"),
        ({"train_batch_size": 10**12}, r"GiB.*Lower 'train_batch_size' to [\d,]+"),
        ({"rollout_fragment_length": 10**12}, "Lower 'rollout_fragment_length'"),
        ({"env": None}, "No environment"),
        ({"env": three, "num_envs_per_worker": 2}, "vector environment has 3"),
        ({"lr_schedule": {"type": "cosin"}}, "Did you mean 'cosine'"),
        ({"lr_schedule": {"type": "cosine"}}, "needs 'total_steps'"),
        ({"lr_schedule": {"type": "inverse_sqrt", "warmup": 9}}, "mean 'warmup_steps'"),
        ({"lr_schedule": {"type": "linear", "total_steps": -1}}, "a 'total_steps' that should be"),
        ({"lr_schedule": {"type": "linear", "total_steps": 5, "warmup_steps": 5}}, "more 'total"),
        ({"num_gpus": 1.5}, "'num_gpus' cannot be 1.5"),
        ({"num_gpus": 4, "_fake_gpus": True, "sgd_minibatch_size": 3}, "is 3.*4 towers"),
        ({"ignore_worker_failures": True}, "Use 'recreate_failed_workers'"),
        ({"model": {"use_lstm": True, "use_gru": True}}, "'model.use_lstm'"),
    ],
)
def test_a_bad_config_is_refused_before_any_worker_starts(config, message, monkeypatch):
    monkeypatch.setattr(WorkerSet, "start", None)
    with pytest.raises(ConfigError, match=message):
        PPOTrainer({"env": "CartPole-v1", "num_workers": 2, **config})


@pytest.mark.parametrize(("framework", "name"), [("torch", "PyTorch"), ("tf", "TensorFlow")])
def test_more_gpus_than_exist_are_refused_before_any_actor_starts(framework, name, monkeypatch):
    monkeypatch.setattr("rollflow.workers.worker_set.reserve", None)
    with pytest.raises(ConfigError, match=f"64 GPUs, but {name} finds.*'num_gpus'.*'_fake_gpus'"):
        PPOTrainer({"num_workers": 2, "num_gpus": 64, "framework": framework}, "CartPole-v1")


def test_a_key_of_another_algorithm_is_not_ignored():
    with pytest.raises(ConfigError, match="Unknown config key 'clip_param'"):
        A2CTrainer({"clip_param": 0.1}, "CartPole-v1")


def test_numbers_are_taken_in_any_form_and_old_keys_are_kept():
    given = {
        "lr": "1e-4",
        "train_batch_size": 1e3,
        "num_sgd_iter": np.int64(3),
        "log_level": "INFO",
    }
    config = PPOTrainer.resolve_config(given | {"timesteps_per_iteration": "1e6"})
    assert [config[key] for key in given] == [1e-4, 1000, 3, "INFO"]
    assert type(config["train_batch_size"]) is type(config["timesteps_per_iteration"]) is int


def test_a_resolved_config_resolves_to_itself_and_the_given_one_is_untouched():
    given = {"env": three, "model": {"fcnet_hiddens": [8]}, "train_batch_size": 300}
    with PPOTrainer(given) as trainer:
        assert PPOTrainer.resolve_config(trainer.config) == trainer.config
        assert (
            trainer.config["num_envs_per_worker"],
            trainer.config["rollout_fragment_length"],
        ) == (3, 125)  # A quarter more, for the rows that this kind spends on resets.
    assert given == {"env": three, "model": {"fcnet_hiddens": [8]}, "train_batch_size": 300}


def test_with_common_config_merges_at_depth():
    config = with_common_config({"mine": 1, "model": {"fcnet_activation": "relu"}})
    assert (config["mine"], config["num_workers"], config["model"]["custom_model"]) == (1, 0, None)
    assert config["model"]["fcnet_activation"] == "relu"


def test_common_defaults_do_not_override_a_trainers_own():
    defaults = with_common_config({"mine": 1, "gamma": 0.5})
    defaults["model"]["fcnet_hiddens"] = [8]
    config = A2CTrainer.with_updates(default_config=defaults).resolve_config({})
    assert (config["train_batch_size"], config["gamma"], config["mine"]) == (128, 0.5, 1)
    assert config["model"]["fcnet_hiddens"] == [8]


def test_a_default_minibatch_shrinks_to_the_batch_and_an_overshoot_is_mentioned(caplog):
    with PPOTrainer(
        {"train_batch_size": 100, "rollout_fragment_length": 90}, CountingEnv
    ) as trainer:
        assert trainer.config["sgd_minibatch_size"] == 100
    assert "180 steps, not 100" in caplog.text


def test_each_subclass_adds_to_the_defaults_of_its_bases():
    class Mine(A2CTrainer.with_updates(default_config={"mine": 1, "lr": 0.1})):
        default_config = {"mine": 2}

    class Overriding(A2CTrainer):
        @classmethod
        def get_default_config(cls):
            return {"mine": 1, "lr": 0.1, "train_batch_size": 128}

    for trainer in (Mine, Overriding.with_updates(default_config={"mine": 2})):
        config = trainer.resolve_config({})
        assert (config["mine"], config["lr"], config["train_batch_size"]) == (2, 0.1, 128)
    with pytest.raises(ConfigError, match="default_policy instead"):
        type("Ported", (A2CTrainer,), {"get_default_policy_class": lambda self, config: None})
    with pytest.raises(ConfigError, match="@classmethod"):
        type("Mine", (A2CTrainer,), {"validate_config": lambda self, config: None})
