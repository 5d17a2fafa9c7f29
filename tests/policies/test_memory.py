import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

from rollflow import ConfigError, SampleBatch, load_policy
from rollflow.algorithms import A2CTrainer, APPOTrainer, IMPALATrainer, PPOTrainer, VMPOTrainer
from rollflow.batches import per_policy
from rollflow.envs import CountingEnv, CueRecallEnv, WithActionMask
from rollflow.learning.minibatches import minibatch_rows
from rollflow.learning.sequences import Sequences
from rollflow.models.attention import Gate, GatedTransformer, _Block
from rollflow.models.cells import GRU, LSTM
from rollflow.models.config import ModelConfig
from rollflow.policies import IMPALAPolicy, PPOPolicy, ops, ppo_loss, pure
from rollflow.policies.tf2 import KerasModel
from rollflow.policies.torch import TorchModel
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error
from tests.many_agents import Relay, Visitors

MEMORIES = ["use_lstm", "use_gru", "use_attention"]
SMALL = {"fcnet_hiddens": [8], "lstm_cell_size": 8, "attention_dim": 8, "attention_memory": 3}
PREVIOUS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
RNG = np.random.default_rng(0)


def model(memory, **changes):
    return {**SMALL, memory: True, "max_seq_len": 5, **changes}


@pure
def loss_with_logp_errors(policy, model, dist_class, batch):
    loss, statistics = ppo_loss(policy, model, dist_class, batch)
    logp = dist_class(model(batch)[0], model).logp(batch["actions"])
    errors = ops.abs(logp - batch["action_logp"]) + ops.abs(
        model.value_function() - batch["vf_preds"]
    )
    return loss, {**statistics, "td_error": errors}


Checking = PPOPolicy.with_updates("Checking", loss_fn=loss_with_logp_errors)


def sharp_worker(env="CartPole-v1", policy=Checking, length=13, **config):
    """With large weights, so that whatever the model is wrongly given shows."""
    worker = make_worker(env, policy, length, 3, **{"lr": 0, "compile": False, **config})
    weights = dict(sorted(worker.get_policy().get_weights().items()))
    noise = np.random.default_rng(1)
    worker.get_policy().set_weights(
        {n: w + noise.normal(0, 0.4, w.shape) for n, w in weights.items()}
    )
    return worker


def largest_error(worker, fragments=3):
    batch = SampleBatch.concat_samples([worker.sample() for _ in range(fragments)])
    rows, policy = per_policy(batch)["default_policy"], worker.get_policy()
    assert len(set(rows["seq_lens"])) > 1
    policy.load_batch_into_buffer(rows)
    errors = policy.learn_epochs(1, 47)["td_error"]
    assert len(errors) == rows.count
    np.testing.assert_allclose(policy.compute_outputs(rows)[1], rows["vf_preds"], atol=1e-4)
    return errors.max()


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("memory", MEMORIES)
def test_the_learner_gives_the_sampled_log_probabilities_on_two_towers(memory, framework):
    config = {"framework": framework, "num_gpus": 2, "_fake_gpus": True}
    assert largest_error(sharp_worker(model=model(memory, **PREVIOUS), **config)) < 1e-4


@pytest.mark.parametrize(
    ("framework", "memory"),
    [
        ("tf2", "use_lstm"),
        pytest.param("tf2", "use_attention", marks=pytest.mark.slow),
        *(pytest.param("torch", memory, marks=pytest.mark.slow) for memory in MEMORIES),
    ],
)
def test_so_does_the_compiled_learner(framework, memory):
    worker = sharp_worker(model=model(memory), framework=framework, compile=True)
    assert largest_error(worker) < 1e-4
    assert worker.get_policy().learner.compilations


def masked_cartpole(_):
    env = gymnasium.make("CartPole-v1")
    env.action_masks = lambda: [1, int(env.unwrapped.state[2] > 0)]
    return WithActionMask(env)


@pytest.mark.parametrize(
    ("env", "config"),
    [
        (Relay, {"env_config": {"length": 17}}),
        (Visitors, {}),
        (masked_cartpole, {}),
        (lambda context: gymnasium.make_vec("CartPole-v1", context.num_envs), {}),
        ("CartPole-v1", {"batch_mode": "complete_episodes", "extra_columns": ["prev_rewards"]}),
        ("Pendulum-v1", {"normalize_rewards": True, "env_config": {"max_episode_steps": 7}}),
    ],
)
def test_so_it_does_with_many_agents_masks_resets_and_whole_episodes(env, config):
    worker = make_worker(env, Checking, 13, 3, model=model("use_lstm", **PREVIOUS), lr=0, **config)
    policy = worker.get_policy()
    policy.set_weights({n: 3 * w if "lstm" in n else w for n, w in policy.get_weights().items()})
    assert largest_error(worker) < 1e-4


@pytest.mark.parametrize("env", [CountingEnv, Relay])
@pytest.mark.parametrize("memory", MEMORIES)
def test_memory_lasts_across_fragments_ends_with_the_episode_and_bootstraps(memory, env):
    config = {"env_config": {"length": 9, "truncate": True}, "model": model(memory, **PREVIOUS)}
    worker = sharp_worker(env, length=2, **config)
    rows = per_policy(SampleBatch.concat_samples([worker.sample() for _ in range(9)]))[
        "default_policy"
    ]
    policy, of_one = worker.get_policy(), rows.get("agent_index", np.zeros(rows.count)) == 0
    for episode in np.unique(rows["eps_id"]):
        state, reward = policy.get_initial_state(), None
        for row in rows.take((rows["eps_id"] == episode) & of_one).rows():
            _, state, extras = policy.compute_single_action(row["obs"], state, prev_reward=reward)
            state[-2], reward = row["actions"], row["rewards"]
            after = policy.compute_single_action(row["new_obs"], state, prev_reward=reward)[2]
            assert extras["vf_preds"] == pytest.approx(row["vf_preds"], abs=1e-4)
            assert after["vf_preds"] == pytest.approx(row["next_vf_preds"], abs=1e-4)
        assert row["truncateds"]


@pytest.mark.parametrize("memory", MEMORIES)
def test_neither_padding_nor_towers_nor_the_framework_change_the_gradient(memory, monkeypatch):
    def gradient(**config):
        policy = sharp_worker(policy=PPOPolicy, model=model(memory), **config).get_policy()
        return flat(policy.compute_gradients(batch)[0])

    batch = sharp_worker(model=model(memory)).sample()
    expected = gradient()
    assert relative_error(gradient(num_gpus=3, _fake_gpus=True), expected) < 1e-5
    assert relative_error(gradient(framework="tf2"), expected) < 1e-4
    monkeypatch.setattr(Sequences, "grid_for", lambda *_: np.zeros((1, 41, 11), bool))
    assert relative_error(gradient(), expected) < 1e-5


def test_rows_after_an_episodes_end_never_continue_its_sequence():
    worker = make_worker(
        CountingEnv, PPOPolicy, 3, 1, env_config={"length": 2}, model=model("use_gru")
    )
    batch = worker.sample()
    assert (batch["dones"].tolist(), batch["seq_lens"].tolist()) == ([0, 1, 0], [2, 1])
    assert not np.any(batch["state_in"][2])


def test_minibatches_keep_sequences_together_and_drop_no_row():
    lengths = np.array([3, 1, 4, 2])
    minibatches = list(minibatch_rows(10, 3, 1, np.random.default_rng(0), seq_lens=lengths))
    order = np.concatenate(minibatches)
    assert sorted(order) == list(range(10)) != list(order)
    assert all(order[at - 1] == row - 1 for at, row in enumerate(order) if row not in (0, 3, 4, 8))


@pytest.mark.parametrize(("ours", "theirs"), [(LSTM, torch.nn.LSTM), (GRU, torch.nn.GRU)])
def test_the_cells_are_pytorchs(ours, theirs):
    reference, x = theirs(3, 4, batch_first=True), RNG.normal(size=(2, 5, 3)).astype(np.float32)
    weights = {
        f"cell.{part}.{kind}": getattr(reference, f"{kind}_{short}_l0").detach().numpy()
        for part, short in (("input", "ih"), ("hidden", "hh"))
        for kind in ("weight", "bias")
    }
    outputs, _ = ours("cell", 3, 4)(weights, x, [np.zeros((2, 4), np.float32)] * ours.states)
    np.testing.assert_allclose(outputs, reference(torch.tensor(x))[0].detach(), atol=1e-6)


def test_with_zero_weights_a_gate_gives_0_8808_of_its_input():
    gate = Gate("gate", 2, bias=2.0)
    weights = {n: w * n.endswith("bias") for n, w in gate.initial_weights(RNG).items()}
    np.testing.assert_allclose(gate(weights, np.ones((1, 2)), np.ones((1, 2))), 0.8808, atol=1e-4)


def test_the_transformer_is_the_same_stepwise_and_sees_only_its_window():
    settings = ModelConfig.read({**SMALL, "attention_num_transformer_units": 2})
    memory, x = GatedTransformer("t", 4, settings), RNG.normal(size=(1, 12, 4))
    weights = {n: w + RNG.normal(0, 0.3, w.shape) for n, w in memory.initial_weights(RNG).items()}
    blank = state = [np.zeros((1, *shape)) for shape in memory.state_shapes]
    whole = memory(weights, x, blank)[0]
    for step in range(12):
        one, state = memory(weights, x[:, step : step + 1], state)
        np.testing.assert_allclose(one[:, 0], whole[:, step], atol=1e-6)
    changed = memory(weights, x + (np.arange(12) == 2)[:, None], blank)[0]
    assert np.flatnonzero(np.abs(changed - whole).max((0, 2)) > 1e-9).tolist() == list(range(2, 9))
    stale = [blank[0], *(part + 5 for part in blank[1:])]
    np.testing.assert_allclose(memory(weights, x, stale)[0], whole, atol=1e-9)


def test_attention_scores_content_and_distance_as_transformer_xl_does():
    block, known = _Block("b", width=4, heads=2, gate_bias=2), RNG.normal(size=(1, 5, 4))
    weights = {n: RNG.normal(size=w.shape) for n, w in block.initial_weights(RNG).items()}
    ahead = np.arange(5) - np.arange(3)[:, None]
    actual = block._attend(weights, known, 3, (ahead < 0) | (ahead > 2))[0]

    def linear(name, x):
        return x @ weights[f"b.{name}.weight"].T + weights[f"b.{name}.bias"]

    keys, values = np.split(linear("key_value", known[0]), 2, 1)
    angles = np.array([2, 1, 0])[:, None] * [1, 1 / 100]
    positions = linear("position", np.hstack([np.sin(angles), np.cos(angles)]))
    for step, query in enumerate(linear("query", known[0, 2:])):
        terms = (query + weights["b.content_bias"]) * keys[step : step + 3]
        terms += (query + weights["b.position_bias"]) * positions
        odds = np.exp(terms.reshape(3, 2, 2).sum(2) / 2**0.5)
        mixed = ((odds / odds.sum(0)).repeat(2, 1) * values[step : step + 3]).sum(0)
        np.testing.assert_allclose(actual[step], linear("merge", mixed), rtol=1e-4)


class TorchMemory(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gru = torch.nn.GRU(self.obs_flat_size, 6, batch_first=True)
        self.head = torch.nn.Linear(6, self.num_outputs + 1)

    def get_initial_state(self):
        return [torch.ones(6)]

    def forward(self, batch, state, seq_lens):
        x, after = self.gru(
            batch["obs_flat"].view(len(seq_lens), -1, self.obs_flat_size), state[0][None]
        )
        self.outputs = self.head(x.flatten(0, 1))
        return self.outputs[:, 1:], [after[0]]

    def value_function(self):
        return self.outputs[:, 0]


class KerasMemory(KerasModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gru = keras.layers.GRU(6, return_sequences=True, return_state=True, unroll=True)
        self.head = keras.layers.Dense(self.num_outputs + 1)

    def get_initial_state(self):
        return [np.ones(6)]

    def forward(self, batch, state, seq_lens):
        x = tf.reshape(batch["obs_flat"], (seq_lens.shape[0], -1, self.obs_flat_size))
        x, after = self.gru(x, initial_state=state)
        self.both = self.head(tf.reshape(x, (-1, 6)))
        return self.both[:, 1:], [after]

    def value_function(self):
        return self.both[:, 0]


@pytest.mark.parametrize(("framework", "own"), [("torch", TorchMemory), ("tf2", KerasMemory)])
def test_a_users_model_with_memory(framework, own):
    config = {"framework": framework, "model": {"custom_model": own, "max_seq_len": 5}}
    assert largest_error(sharp_worker(**config), fragments=1) < 1e-4


def test_vtrace_with_unchanged_weights_gives_the_n_step_returns():
    batch = sharp_worker(model=model("use_attention"), **{"lambda": 1}).sample()
    policy = sharp_worker(policy=IMPALAPolicy, model=model("use_attention")).get_policy()
    late = policy.compute_late_columns(batch, *policy.compute_outputs(batch))
    np.testing.assert_allclose(late["value_targets"], batch["value_targets"], atol=1e-3)


@pytest.mark.parametrize(
    ("trainer_class", "memory"),
    [
        *zip(
            (A2CTrainer, IMPALATrainer, APPOTrainer, VMPOTrainer),
            [*MEMORIES, "use_lstm"],
            strict=True,
        )
    ],
)
def test_each_algorithm_learns_to_recall_a_cue(trainer_class, memory):
    config = {
        "seed": 0,
        "num_workers": 0,
        "lr": 0.01,
        "train_batch_size": 256,
        "env_config": {"delay": 2},
    }
    config |= {"model": {**model(memory), "lstm_cell_size": 16}, "timesteps_per_iteration": 1024}
    with trainer_class(config, CueRecallEnv) as trainer:
        assert any(trainer.train()["episode_reward_mean"] > 0.9 for _ in range(30))


@pytest.mark.parametrize("env", ["CartPole-v1", Relay])
def test_a_run_with_memory_resumes_bit_for_bit_and_its_policy_loads(env, tmp_path):
    config = {"seed": 0, "train_batch_size": 64, "num_sgd_iter": 1, "rollout_fragment_length": 3}
    config["model"] = model("use_attention", **PREVIOUS)
    with PPOTrainer(config, env) as first, PPOTrainer(config, env) as second:
        first.train()
        second.restore(first.save(tmp_path))
        loaded, obs = load_policy(tmp_path), first.get_policy().observation_space.sample()
        state = loaded.get_initial_state()
        _, state, _ = expected = first.compute_single_action(obs, False, state=state)
        assert_same(loaded.compute_single_action(obs, loaded.get_initial_state(), False), expected)
        with pytest.raises(ValueError, match="Pass prev_reward"):
            loaded.compute_single_action(obs, state)
        with pytest.raises(ValueError, match="pass its state"):
            first.compute_single_action(obs)
        first.train(), second.train()
        assert_same(second.get_weights(), first.get_weights())
        assert first.evaluate(2)["evaluation"]["episodes_this_iter"] == 2


def test_rows_that_were_parted_from_their_state_are_refused_and_shuffling_parts_none():
    worker = sharp_worker(model=model("use_lstm"))
    batch, policy = worker.sample(), worker.get_policy()
    assert policy.learn_on_batch(batch.copy().shuffle(0))["td_error"].max() < 1e-4
    with pytest.raises(ValueError, match="no stored state"):
        policy.learn_on_batch(batch[1:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lstm_use_prev_action": True}, "needs a model with memory"),
        ({"use_lstm": True, "custom_model": TorchMemory}, "for the default model"),
        ({"use_attention": True, "attention_num_heads": 5}, "multiple of"),
    ],
)
def test_a_memory_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_worker(model=settings)
