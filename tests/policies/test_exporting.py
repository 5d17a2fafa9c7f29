import json

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from typer.testing import CliRunner

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.cli.commands import app
from rollflow.policies import (
    DQNPolicy,
    DualPPOPolicy,
    LookaheadPolicy,
    PPOPolicy,
    RandomPolicy,
    SACPolicy,
    VMPOPolicy,
    export_onnx,
)
from rollflow.policies.torch import TorchModel
from tests.policies.test_tensorflow import SmallKeras

pytestmark = pytest.mark.slow

VECTOR, CHOICE = spaces.Box(-9, 9, (3,)), spaces.Discrete(4, start=2)
TORQUES = spaces.Box(np.float32([-0.1, 0]), np.float32([0.1, 5]))
MASKED = spaces.Dict(observations=VECTOR, action_mask=spaces.MultiBinary(4))
MIXED = spaces.Dict(
    eye=spaces.Box(0, 255, (12, 12, 3), np.uint8),
    rest=spaces.Tuple([CHOICE, spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,), np.float64)]),
)
PREVIOUS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}


class Mine(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(self.obs_flat_size, self.num_outputs + 1), torch.nn.Dropout()
        )

    def forward(self, batch):
        self.out = self.layers(batch["obs_flat"])
        return self.out[:, 1:], []

    def value_function(self):
        return self.out[:, 0]


def shaken(policy):
    """Fresh weights give outputs near 0, which any export would match."""
    rng = np.random.default_rng(0)
    weights = policy.get_weights()
    policy.set_weights({n: w + 0.2 * rng.random(w.shape) ** 8 for n, w in weights.items()})
    return policy


def observations(policy, rows):
    layout = policy.observation_layout
    layout.space.seed(rows)
    given = dict(
        zip(layout.names, layout.stack([layout.space.sample() for _ in range(rows)]), strict=True)
    )
    if "obs.action_mask" in given:
        given["obs.action_mask"][:, 0] = 1
    return given, layout.unflatten(list(given.values()))


def run(session, given):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


@pytest.mark.parametrize(
    ("policy_class", "obs", "actions", "config"),
    [
        (PPOPolicy, MIXED, spaces.Tuple([TORQUES, spaces.MultiDiscrete([2, 3])]), {}),
        (DQNPolicy, MASKED, CHOICE, {}),
        (PPOPolicy, MASKED, CHOICE, {"model": {"custom_model": Mine}}),
        (PPOPolicy, VECTOR, spaces.MultiBinary(3), {"framework": "tf2"}),
        (PPOPolicy, MASKED, CHOICE, {"framework": "tf2", "model": {"custom_model": SmallKeras}}),
        (PPOPolicy, MIXED, TORQUES, {"framework": "tf2", "model": {"custom_model": SmallKeras}}),
        (SACPolicy, VECTOR, TORQUES, {}),
        (VMPOPolicy, VECTOR, TORQUES, {}),
        (DualPPOPolicy, VECTOR, CHOICE, {}),
        (LookaheadPolicy, MASKED, CHOICE, {}),
    ],
)
def test_batches_of_any_size_act_as_the_policy_does(policy_class, obs, actions, config, tmp_path):
    config = {"seed": 0, "observation_filter": "MeanStdFilter", **config}
    export_onnx(policy := shaken(policy_class(obs, actions, config)), tmp_path / "p.onnx")
    session, layout = onnxruntime.InferenceSession(tmp_path / "p.onnx"), policy.action_layout
    for rows in (1, 7):
        given, nested = observations(policy, rows)
        found, chosen = run(session, given), policy.compute_actions(nested, explore=False)[0]
        wanted = dict(zip(layout.names, layout.clipped(layout.flatten(chosen)), strict=True))
        if isinstance(policy, DQNPolicy):
            wanted["q_values"] = policy.compute_q_values(nested)
        elif policy_class is not SACPolicy:
            wanted["values"] = policy.compute_values(nested)
        for name, value in wanted.items():
            np.testing.assert_allclose(found[name], value, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize(
    "memory",
    ["use_lstm", "use_gru", "use_attention"],
)
def test_a_memory_carries_over_from_step_to_step(memory, tmp_path):
    policy = shaken(PPOPolicy(VECTOR, TORQUES, {"seed": 0, "model": {memory: True, **PREVIOUS}}))
    export_onnx(policy, tmp_path / "p.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    initial = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    carried, state = {name: np.float32([part] * 7) for name, part in initial.items()}, None
    for step in range(4):
        obs = np.float32(np.random.default_rng(step).normal(size=(7, 3)))
        found = run(session, {"obs": obs, **carried})
        _, state, extras = policy.compute_actions(obs, state, explore=False)
        np.testing.assert_allclose(found["values"], extras["vf_preds"], 1e-4, 1e-4)
        state = policy.state_with_rewards(state, obs[:, 0])
        carried = {n.replace("_out", "_in"): x for n, x in found.items() if n.startswith("state")}
        carried["prev_rewards"] = obs[:, 0]


def test_the_command_exports_a_trained_policy_with_its_normaliser(tmp_path):
    config = {"observation_filter": "MeanStdFilter", "train_batch_size": 256, "seed": 0}
    with PPOTrainer(config, "Pendulum-v1") as trainer:
        trainer.train()
        trainer.save(tmp_path)
    done = CliRunner().invoke(app, ["export", str(tmp_path)], catch_exceptions=False)
    assert "in  obs: float[batch, 3]" in done.stdout
    obs = np.float32([0.3, -0.9, 6])
    found = run(onnxruntime.InferenceSession(tmp_path / "policy.onnx"), {"obs": obs[None]})
    wanted = trainer.compute_single_action(obs, explore=False)
    assert found["actions"][0] == pytest.approx(wanted, abs=1e-5)
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()
    refused = CliRunner().invoke(app, ["export", str(tmp_path), "--policy", "other"])
    assert (refused.exit_code, "default_policy" in refused.stderr) == (2, True)


class Contrary(PPOPolicy):
    def compute_actions(self, *arguments):
        actions, *rest = super().compute_actions(*arguments)
        return 7 - actions, *rest


@pytest.mark.parametrize(("kind", "cause"), [(Contrary, "differs"), (RandomPolicy, "no model")])
def test_nothing_is_written_unless_it_would_act_the_same(kind, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        export_onnx(kind(VECTOR, CHOICE), tmp_path / "p.onnx")
    assert not list(tmp_path.iterdir())


class Scaled(Mine):
    scale = 1

    def value_function(self):
        return self.scale * super().value_function()


def test_an_attribute_that_was_changed_is_exported_with_its_new_value(tmp_path):
    policy = PPOPolicy(VECTOR, CHOICE, {"model": {"custom_model": Scaled}})
    policy.model.scale, obs = 100, np.ones((2, *VECTOR.shape), np.float32)
    export_onnx(policy, tmp_path / "p.onnx")
    [values] = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(["values"], {"obs": obs})
    np.testing.assert_allclose(values, policy.compute_values(obs), rtol=1e-4)
