"""What a model holds besides trained weights, and what a policy's class may say and inherit."""

import enum

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.policies import DQNPolicy, PPOPolicy, SACPolicy, VMPOPolicy
from rollflow.policies.torch import TorchModel
from tests import stateful_models as models
from tests.helpers import assert_same, make_worker

SPACES = Box(-1, 1, (4,)), Discrete(2)
OUTSIDE = {"gain": 1.0}


def learner_stats(policy, batch):
    policy.load_batch_into_buffer(batch)
    return policy.learn_epochs(2, 16)["learner_stats"]


@pytest.mark.parametrize("model", [models.Dropout, models.RunningStatistics])
def test_ppos_ratio_is_one_while_the_weights_stand_still(model):
    worker = make_worker(model={"custom_model": model}, lr=1e-12)
    for _ in range(3):
        assert abs(learner_stats(worker.get_policy(), worker.sample())["kl"]) < 1e-6


@pytest.mark.parametrize("rows", [1, 17])
def test_batch_norm_learns_from_a_minibatch_of_one_row(rows):
    worker = make_worker(model={"custom_model": models.RunningStatistics})
    policy = worker.get_policy()
    before = policy.get_weights()["head.weight"]
    learner_stats(policy, worker.sample()[:rows])
    assert (policy.get_weights()["head.weight"] != before).all()


def test_a_frozen_module_stays_as_it_is_and_in_eval_mode():
    worker = make_worker(model={"custom_model": models.Frozen})
    policy = worker.get_policy()
    before = {n: w for n, w in policy.get_weights().items() if n.startswith("pretrained")}
    learner_stats(policy, worker.sample())
    assert_same({name: policy.get_weights()[name] for name in before}, before)
    assert not policy.model.in_eval.training
    assert (policy.model.in_eval.running_mean == 0).all()


@pytest.mark.parametrize(
    "model", [models.ExtraState, models.Buffers, models.PlainTensors, models.PythonValues]
)
def test_a_restored_model_is_the_saved_one(model, tmp_path):
    config = {"env": "CartPole-v1", "model": {"custom_model": model}}
    batch = {"obs": np.ones((2, 4), np.float32)}
    with PPOTrainer(config) as first, PPOTrainer(config) as second:
        first.get_policy().model.change()
        second.restore(first.save(tmp_path))
        assert_same(*(each.get_policy().compute_outputs(batch) for each in (first, second)))
        if model is models.Buffers:
            assert second.get_policy().model.b0.dtype == torch.bfloat16


class ReadsAGlobal(models.Base):
    def middle(self, x):
        return x * OUTSIDE["gain"]


@pytest.mark.slow
def test_a_compiled_learner_follows_a_global(monkeypatch):
    worker = make_worker(model={"custom_model": ReadsAGlobal}, lr=0, compile=True)
    policy = worker.get_policy()
    learner_stats(policy, worker.sample())
    assert policy.learner.compilations == 1
    monkeypatch.setitem(OUTSIDE, "gain", 30.0)
    assert abs(learner_stats(policy, worker.sample())["kl"]) < 1e-6


def keras_kernel(layer_of, **config):
    """The first layer's kernel, after a few updates."""
    import keras

    def model(obs_space, action_space, num_outputs, model_config):
        start = keras.initializers.RandomNormal(stddev=1, seed=0)
        hidden = layer_of(keras.layers, {"units": 16, "kernel_initializer": start})(
            obs := keras.Input((4,))
        )
        return keras.Model(obs, [keras.layers.Dense(n)(hidden) for n in (num_outputs, 1)])

    worker = make_worker(framework="tf2", model={"custom_model": model}, lr=0.01, **config)
    learner_stats(worker.get_policy(), worker.sample())
    [kernel] = [w for w in worker.get_policy().get_weights().values() if w.size == 64]
    return kernel


@pytest.mark.parametrize("compile", [False, True])
def test_keras_layers_keep_their_promises(compile):
    def kernel(**options):
        return keras_kernel(lambda layers, dense: layers.Dense(**dense, **options), compile=compile)

    spectral = keras_kernel(
        lambda layers, dense: layers.SpectralNormalization(layers.Dense(**dense)), compile=compile
    )
    assert np.linalg.norm(spectral, 2) == pytest.approx(1, abs=1e-3)
    assert kernel(kernel_constraint="non_neg").min() == 0
    assert np.abs(kernel(kernel_regularizer="l1")).sum() < np.abs(kernel()).sum()


def test_default_config_on_a_policys_class_applies():
    class Mine(PPOPolicy):
        default_config = {"clip_param": 0.05, "mine": 3}

    assert (Mine(*SPACES).config["clip_param"], Mine(*SPACES).config["mine"]) == (0.05, 3)
    with PPOTrainer.with_updates(default_policy=Mine)({"env": "CartPole-v1"}) as trainer:
        assert trainer.get_policy().hyper.value("clip_param") == pytest.approx(0.05)


def test_a_models_key_at_the_top_of_a_policys_config_is_refused():
    with pytest.raises(ConfigError, match="Put it under 'model'"):
        PPOPolicy(*SPACES, {"fcnet_hiddens": [4]})


def test_grad_gnorm_is_that_of_all_weight_groups():
    worker = make_worker(lambda _: gymnasium.make("Pendulum-v1"), SACPolicy)
    policy, batch = worker.get_policy(), worker.sample()
    with torch.random.fork_rng():  # The loss draws actions.
        gradients, _ = policy.compute_gradients(batch)
    whole = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
    reported = policy.learn_on_batch(batch)["learner_stats"]["grad_gnorm"]
    assert reported == pytest.approx(whole, rel=1e-4)


def test_inherited_methods_work_or_refuse():
    dqn, obs = DQNPolicy(*SPACES), np.ones((3, 4), np.float32)
    q_values = dqn.compute_q_values(obs)
    np.testing.assert_allclose(dqn.compute_values(obs), q_values.max(1))
    with pytest.raises(ConfigError, match="no distribution"):
        dqn.logp_of(q_values, np.zeros(3, int))
    with pytest.raises(ConfigError, match="gives no values"):
        SACPolicy(SPACES[0], Box(-1, 1, (1,))).compute_values(obs)
    with pytest.raises((NotImplementedError, ConfigError), match="V-MPO|VMPO"):
        VMPOPolicy(*SPACES).apply_gradients({})


class Mode(enum.Enum):
    PLAIN, DOUBLE = 1, 2


class Edited(models.Base):
    temperature = 1.0

    def __init__(self, *arguments, scale=1.0):
        super().__init__(*arguments)
        self.scale, self.shift, self.projection = torch.tensor(scale), scale, torch.randn(4, 4)
        self.order = np.random.permutation(4)
        self.activation, self.mode, self.muted, self.gains = (
            torch.nn.Tanh(),
            Mode.PLAIN,
            set(),
            {"x": 2},
        )
        self.norm = torch.nn.BatchNorm1d(4).requires_grad_(False).eval()

    def middle(self, x):
        x = self.activation(self.norm(x) @ self.projection) * self.scale + self.shift
        return x * self.mode.value * self.gains.get("x", 1) / (self.temperature + len(self.muted))


EDITS = {
    "number": lambda model, _: setattr(model, "shift", 3.0),
    "class attribute": lambda _, patch: patch.setattr(Edited, "temperature", 3.0),
    "enum": lambda model, _: setattr(model, "mode", Mode.DOUBLE),
    "set": lambda model, _: model.muted.add(1),
    "activation": lambda model, _: setattr(model, "activation", torch.nn.ReLU()),
    "removed key": lambda model, _: model.gains.pop("x"),
}


def logits(policy):
    return policy.compute_outputs({"obs": np.linspace(-3, 3, 8, dtype="f").reshape(2, 4)})[0]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_travels_with_the_weights_and_earlier_weights_undo_it(edit, monkeypatch):
    main, opponent = (PPOPolicy(*SPACES, {"model": {"custom_model": Edited}}) for _ in range(2))
    early = main.get_weights(), logits(main)
    EDITS[edit](main.model, monkeypatch)
    late = main.get_weights(), logits(main)
    monkeypatch.undo()
    assert not np.allclose(early[1], late[1])
    for weights, expected in (late, early, late):
        opponent.set_weights(weights)
        np.testing.assert_allclose(logits(opponent), expected, rtol=1e-6)


def test_a_new_config_changes_the_models_settings_and_keeps_the_rest():
    with PPOTrainer(
        {"env": "CartPole-v1", "train_batch_size": 32, "model": {"custom_model": Edited}}
    ) as trainer:
        policy = trainer.get_policy()
        projection, policy.config["gamma"] = policy.model.projection.clone(), 0.5
        policy.model.norm.requires_grad_(True).train()
        trainer.reset_config({"model": {"custom_model_config": {"scale": 5.0}}})
        assert (policy.model.scale, policy.model.shift, policy.config["gamma"]) == (5, 5, 0.5)
        assert torch.equal(policy.model.projection, projection)
        trainer.train()
        assert policy.model.norm.running_mean.all()
        for schedule in ({"type": "linear", "total_steps": 99}, {"type": "constant"}):
            trainer.reset_config({"lr_schedule": schedule})


class WithAPhase(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head = torch.nn.Linear(4, self.num_outputs)
        self.register_buffer("phase", torch.tensor([1j, 2j, 3j, 4j], dtype=torch.complex128))

    def forward(self, batch):
        return self.head(batch["obs"] * self.phase.imag.float()), []


def test_a_target_network_keeps_a_complex_buffer_whole():
    config = {"model": {"custom_model": WithAPhase}, "dueling": False}
    policy = DQNPolicy(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), config)
    policy.update_target()
    obs = np.ones((3, 4), np.float32)
    np.testing.assert_allclose(
        policy.target_q(torch.tensor(obs)), policy.compute_q_values(obs), atol=1e-6
    )
