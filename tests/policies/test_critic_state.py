import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from rollflow import ConfigError, PolicySpec, load_policy
from rollflow.algorithms import APPOTrainer, PPOTrainer
from rollflow.policies import RandomPolicy, export_onnx
from rollflow.policies.torch import TorchModel
from tests.helpers import FRAMEWORKS
from tests.many_agents import Relay, simple_spread

STATE = "state_for_critic"
CONFIG = {"critic_sees_state": True, "seed": 0, "compile": False, "num_envs_per_worker": 1}
CONFIG |= {"train_batch_size": 12, "num_workers": 0}


class RelayWithState(Relay):
    def __init__(self):
        super().__init__(length=4, truncate=True)
        self.whole = np.zeros(2, np.float32)

    def state(self):
        self.whole[:] = self.time, -self.time  # One array, overwritten.
        return self.whole


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("model", [{}, {"use_lstm": True}])
def test_the_state_reaches_the_value_and_not_the_actor(framework, model):
    with PPOTrainer(CONFIG | {"framework": framework, "model": model}, simple_spread) as trainer:
        trainer.train()
        policy, outputs = trainer.get_policy(), []
        obs = policy.observation_space.sample()
        for seed in range(2):
            obs[STATE], state = np.random.default_rng(seed).random(54), policy.get_initial_state()
            for _ in range(2):
                _, state, extras = policy.compute_single_action(obs, state, explore=False)
            outputs.append(extras)
        np.testing.assert_array_equal(*(one["action_dist_inputs"] for one in outputs))
        assert outputs[0]["vf_preds"] != outputs[1]["vf_preds"]


@pytest.mark.parametrize("trainer_class", [PPOTrainer, APPOTrainer])
def test_targets_at_a_time_limit_use_the_last_state(trainer_class):
    with trainer_class(CONFIG | {"rollout_fragment_length": 4}, RelayWithState) as trainer:
        policy, rows = (
            trainer.get_policy(),
            trainer.workers.sample()[0].policy_batches["default_policy"],
        )
        np.testing.assert_array_equal(rows["obs"][STATE], [[0, 0], [2, -2], [1, -1], [3, -3]])
        if trainer_class is APPOTrainer:
            rows.update(policy.compute_late_columns(rows, *policy.compute_outputs(rows)))

        def value(time):
            obs = {"own_observation": np.float32([[4]]), STATE: np.float32([[time, -time]])}
            return policy.compute_values(obs)[0]

        last = rows["truncateds"]
        bootstrapped = (rows["value_targets"] - rows["rewards"])[last] / policy.config["gamma"]
        assert bootstrapped == pytest.approx([value(4)] * 2, abs=1e-5)
        assert abs(value(4) - value(3)) > 1e-3
        assert trainer.train()["info"]["num_steps_trained"]


def test_a_policy_acts_on_an_agents_own_observation(tmp_path):
    with PPOTrainer(CONFIG | {"observation_filter": "MeanStdFilter"}, simple_spread) as trainer:
        trainer.train()
        assert np.isfinite(trainer.evaluate(1)["evaluation"]["episode_reward_mean"])
        policy = load_policy(trainer.save(tmp_path))
    own, state = (np.random.default_rng(0).random((9, size), np.float32) for size in (18, 54))
    expected = policy.compute_actions({"own_observation": own, STATE: state}, explore=False)[0]
    np.testing.assert_array_equal(policy.compute_actions(own, explore=False)[0], expected)
    assert policy.compute_single_action(own[0], explore=False)[0] == expected[0]


@pytest.mark.slow
def test_an_export_needs_no_state(tmp_path):
    with PPOTrainer(CONFIG | {"observation_filter": "MeanStdFilter"}, simple_spread) as trainer:
        trainer.train()
        export_onnx(trainer.get_policy(), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [one.name for one in session.get_inputs()] == ["obs.own_observation"]


def test_only_policies_with_a_critic_get_it():
    policies = {"a": PolicySpec(), "b": PolicySpec(RandomPolicy)}
    config = CONFIG | {"multiagent": {"policies": policies, "policy_mapping_fn": str}}
    with PPOTrainer(config, RelayWithState) as trainer:
        trainer.add_policy("dice", RandomPolicy)
        trainer.add_policy("new")
        trainer.add_policy(
            "old", policy="a", frozen=True, policy_mapping_fn={"a": "new", "b": "old"}.get
        )
        kinds = [
            type(trainer.get_policy(name).observation_space)
            for name in trainer.workers.policy_ids()
        ]
        assert kinds == [spaces.Dict, spaces.Box, spaces.Box, spaces.Dict, spaces.Dict]
        trainer.set_policies_to_train(["new"])
        assert "new" in trainer.train()["info"]["learner"]


class Peeking(TorchModel):
    def __init__(self, observation_space, action_space, num_outputs, config):
        super().__init__(observation_space, action_space, num_outputs, config)
        self.actor, self.critic = torch.nn.Linear(1, num_outputs), torch.nn.Linear(2, 1)
        self.key = config["custom_model_config"]["key"]

    def forward(self, batch, state=None, seq_lens=None):
        self._state = batch["obs"][STATE]
        return self.actor(batch["obs"][self.key][:, :1]), []

    def value_function(self):
        return self.critic(self._state)[:, 0]


def reading(key):
    return {"model": {"custom_model": Peeking, "custom_model_config": {"key": key}}}


def test_a_model_of_ones_own_may_give_it_to_its_critic():
    with PPOTrainer(CONFIG | reading("own_observation"), RelayWithState) as trainer:
        assert trainer.train()["info"]["num_steps_trained"]


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("CartPole-v1", {}, "many agents"),
        (Relay, {}, "does not define state"),
        (RelayWithState, {"model": {"vf_share_layers": True}}, "vf_share_layers"),
        (RelayWithState, reading(STATE), "only its value_function may read"),
    ],
)
def test_a_run_in_which_it_would_not_hold_is_refused(env, changes, message):
    with pytest.raises(ConfigError, match=message):
        PPOTrainer(CONFIG | changes, env)
