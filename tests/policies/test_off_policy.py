import gymnasium
import keras
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollflow import ConfigError, SampleBatch
from rollflow.batches import n_step_transitions
from rollflow.envs import MatchingEnv, SparseGridEnv
from rollflow.policies import DQNPolicy, LookaheadPolicy, SACPolicy, SquashedGaussian
from rollflow.policies.methods.dqn import q_values
from rollflow.policies.tf2 import KerasModel
from rollflow.policies.torch import TorchModel
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error

VECTOR, THREE = spaces.Box(-9, 9, (2,)), spaces.Discrete(3)
MASKED = spaces.Dict(observations=VECTOR, action_mask=spaces.MultiBinary(3))
SMALL = {"model": {"fcnet_hiddens": [16]}, "compile": False}


def table(policy, online, target):
    """Makes Q the same for every observation."""
    weights = {name: 0 * array for name, array in policy.get_weights().items()}
    policy.set_weights(weights | {"policy.head.bias": online, "target.policy.head.bias": target})
    return policy


def transitions(obs=None, **columns):
    obs = np.zeros((2, 2), np.float32) if obs is None else obs
    usual = {"actions": [0, 0], "rewards": [1.0, 1.0], "terminateds": [False, True]}
    return SampleBatch({"obs": obs, "new_obs": obs, **usual, **columns})


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("double_q", "next_value"), [(False, 30), (True, 20)])
def test_dqns_targets_and_weighted_huber_loss(framework, double_q, next_value):
    config = {"framework": framework, "double_q": double_q, "dueling": False, "gamma": 0.5}
    policy = table(DQNPolicy(VECTOR, THREE, config), [1.5, 3, 2], [10, 20, 30])
    batch = transitions(n_steps=[2, 2], weights=[0.5, 1.0])
    errors = [1.5 - (1 + 0.25 * next_value), 1.5 - 1]
    np.testing.assert_allclose(policy.compute_td_error(batch), errors)
    info = policy.learn_on_batch(batch)
    np.testing.assert_allclose(info["td_error"], errors)
    expected = (0.5 * (-errors[0] - 0.5) + 0.5 * 0.5**2) / 2
    assert info["learner_stats"]["total_loss"] == pytest.approx(expected)


def test_dueling_centres_over_the_legal_actions_alone():
    q = q_values(np.array([[1, -1e9, 3]], np.float32), np.array([10.0]), dueling=True)
    assert q.tolist() == [[9, -1e9, 11]]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
def test_no_illegal_action_is_in_a_target(framework, double_q, dueling):
    config = {"framework": framework, "double_q": double_q, "dueling": dueling, "gamma": 1}
    policy = table(DQNPolicy(MASKED, THREE, config), [1, 3, 99], [2, 4, 99])
    obs = {"observations": np.zeros((2, 2)), "action_mask": np.array([[1, 1, 0]] * 2)}
    after = {**obs, "action_mask": np.array([[1, 1, 0], [0, 0, 0]])}
    errors = policy.compute_td_error(transitions(obs, new_obs=after, terminateds=[False] * 2))
    assert errors.tolist() == ([-1 - (1 + 1), -1 - 1] if dueling else [1 - (1 + 4), 1 - 1])


@pytest.mark.parametrize("policy_class", [DQNPolicy, LookaheadPolicy])
@pytest.mark.parametrize("explore", [False, True])
def test_no_illegal_action_is_taken(policy_class, explore):
    rng = np.random.default_rng(0)
    mask = np.eye(3, dtype=np.int8)[rng.integers(3, size=300)] | (rng.random((300, 3)) < 0.3)
    obs = {"observations": rng.normal(size=(300, 2)), "action_mask": mask}
    policy = policy_class(MASKED, spaces.Discrete(3, start=5), {"num_candidates": 2})
    assert mask[np.arange(300), policy.compute_actions(obs, explore=explore)[0] - 5].all()
    with pytest.raises(ValueError, match="allows no action"):
        policy.compute_actions({**obs, "action_mask": 0 * mask}, explore=explore)


def test_epsilon_falls_with_the_steps_and_is_the_share_of_random_actions():
    config = {"dueling": False, "final_epsilon": 0.2, "epsilon_timesteps": 100, "seed": 0}
    policy = table(DQNPolicy(VECTOR, THREE, config), [0, 1, 0], [0, 0, 0])
    for timestep, epsilon in ((0, 1), (50, 0.6), (999, 0.2)):
        policy.on_global_var_update({"timestep": timestep})
        actions = policy.compute_actions(np.zeros((20_000, 2)))[0]
        expected = [epsilon / 3, 1 - 2 * epsilon / 3, epsilon / 3]
        np.testing.assert_allclose(np.bincount(actions) / 20_000, expected, atol=0.015)


def test_each_worker_has_its_own_exploration_rate():
    config = {"per_worker_exploration": True, "num_workers": 3}
    rates = [DQNPolicy(VECTOR, THREE, {**config, "worker_index": i}).epsilon for i in (1, 2, 3)]
    assert rates == pytest.approx([0.4, 0.4**4.5, 0.4**8])


class TorchQ(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body = torch.nn.Linear(self.obs_flat_size, self.num_outputs)
        self.drop = torch.nn.Dropout(0.5)

    def forward(self, batch):
        return self.drop(self.body(batch["obs_flat"])), []


class KerasQ(KerasModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body, self.drop = keras.layers.Dense(self.num_outputs), keras.layers.Dropout(0.5)

    def forward(self, batch):
        return self.drop(self.body(batch["obs_flat"])), []


@pytest.mark.parametrize(
    ("framework", "model", "compile"),
    [
        *((framework, None, False) for framework in FRAMEWORKS),
        ("torch", TorchQ, False),
        ("tf2", KerasQ, False),
        ("tf2", KerasQ, True),
    ],
)
def test_any_models_target_moves_only_when_told_and_softly_or_hard(framework, model, compile):
    config = {"framework": framework, "dueling": False, "tau": 0.1, "compile": compile}
    policy = DQNPolicy(VECTOR, THREE, {**config, "gamma": 1, "model": {"custom_model": model}})
    policy.set_weights({n: 0 * w + (n[:7] != "target.") for n, w in policy.get_weights().items()})
    policy.update_target()
    policy.update_target()
    np.testing.assert_allclose(flat(targets := policy.get_weights(), "target."), 0.19, rtol=1e-6)
    batch = transitions(terminateds=[False] * 2)
    info = policy.learn_on_batch(SampleBatch.concat_samples([batch] * 20))
    if model is not None:  # Dropout is off, as when it acts.
        assert info["td_error"] == pytest.approx(-0.19)
    assert_same(flat(policy.get_weights(), "target."), flat(targets, "target."))
    policy.update_target(1.0)
    weights = policy.get_weights()
    assert all(np.array_equal(w, weights[n.removeprefix("target.")]) for n, w in weights.items())


CASES = {
    "dqn": (DQNPolicy, "CartPole-v1"),
    "sac": (SACPolicy, "Pendulum-v1"),
    "lookahead-vector": (LookaheadPolicy, "CartPole-v1"),
    "lookahead-grid": (LookaheadPolicy, SparseGridEnv),
}


@pytest.mark.parametrize("case", CASES)
def test_both_frameworks_and_any_number_of_towers_take_the_same_step(case):
    policy_class, env = CASES[case]
    worker = make_worker(env, policy_class, 17, 1, **SMALL)
    batch, first = n_step_transitions(worker.sample(), 1, 0.9), worker.get_policy()
    weights = first.get_weights()
    if case == "sac":  # The frameworks draw different noise, so there is to be none.
        weights["policy.head.bias"][1], weights["temperature.log_alpha"][0] = -30, -30
    results = []
    for framework, towers in (("torch", 0), ("torch", 2), ("tf2", 0), ("tf2", 2)):
        config = {"framework": framework, "num_gpus": towers, "_fake_gpus": True, **SMALL}
        policy = policy_class(first.observation_space, first.action_space, config)
        policy.set_weights(weights)
        gradients, info = policy.compute_gradients(batch)
        gradients.pop("temperature.log_alpha", None)
        results.append((flat(gradients), info["td_error"]))
    for gradient, errors in results[1:]:
        assert relative_error(gradient, results[0][0]) < 1e-4
        assert relative_error(errors, results[0][1]) < 1e-4


def test_the_squashed_density_is_that_of_its_samples():
    space, inputs = spaces.Box(0, 4, (1,)), np.tile(np.float32([0.3, -0.2]), (100_000, 1))
    distribution = SquashedGaussian(inputs, space=space)
    actions = distribution.sample(np.random.default_rng(0))
    density, edges = np.histogram(actions / 2 - 1, 20, (-0.9, 0.9))
    middles = (edges[1:] + edges[:-1]) / 2
    logp = SquashedGaussian(inputs[:20], space=space).logp(2 * middles[:, None] + 2)
    assert 0 < actions.min() < actions.max() < 4
    np.testing.assert_allclose(density / 100_000 / 0.09, np.exp(logp), rtol=0.1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_sacs_target_takes_the_lower_critic_and_each_part_has_its_own_rate(framework):
    rates = {"lr": 0, "critic_lr": 0.01, "alpha_lr": 0.1}
    config = {"framework": framework, "gamma": 0.5, "initial_alpha": 1e-9, **rates, **SMALL}
    policy = SACPolicy(VECTOR, spaces.Box(-1, 1, (1,)), config)
    before = {n: w * ("alpha" in n) for n, w in policy.get_weights().items()}
    for name, q in {
        "critics.0": 1,
        "critics.1": 2,
        "target.critics.0": 8,
        "target.critics.1": 6,
    }.items():
        before[f"{name}.head.bias"][0] = q
    policy.set_weights(before)
    info = policy.learn_on_batch(transitions(actions=np.zeros((2, 1), np.float32)))
    np.testing.assert_allclose(info["td_error"], [(3 + 2) / 2, (0 + 1) / 2], rtol=1e-5)
    moved = {
        n: (w - before[n]).sum() for n, w in policy.get_weights().items() if (w != before[n]).any()
    }
    expected = {"critics.0.head.bias": 0.01, "critics.1.head.bias": 0.01}
    is_too_random = info["learner_stats"]["entropy"] > -1
    expected["temperature.log_alpha"] = -0.1 if is_too_random else 0.1
    assert moved == pytest.approx(expected, rel=1e-3)


def test_lookahead_takes_the_candidate_that_leads_to_the_best_state():
    config = {"num_candidates": 2, "model": {"fcnet_hiddens": []}}
    policy = table(LookaheadPolicy(spaces.Box(-9, 9, (1,)), THREE, config), [3, 2, 1], [0, 0, 0])
    moves = {"dynamics.head.weight": [[0, 1, 2, 3]], "state_value.head.weight": [[1], [0]]}
    policy.set_weights(policy.get_weights() | moves)
    assert policy.compute_single_action([0], explore=False)[0] == 1


def test_the_grid_model_learns_to_move_the_walker():
    worker = make_worker(SparseGridEnv, LookaheadPolicy, 100, 2, env_config={"size": 4})
    policy, batch, unseen = worker.get_policy(), worker.sample(), worker.sample()
    policy.hyper["forward_lr"] = 0.03
    policy.load_batch_into_buffer(batch)
    policy.learn_epochs(40, 50)
    states, actions = policy.state_of(unseen["obs"]), np.eye(4, dtype=np.float32)[unseen["actions"]]
    predicted = policy.dynamics.predict(policy.get_weights(), states, actions).reshape(-1, 4, 4, 3)
    assert (predicted.argmax(-1) == unseen["new_obs"]).all((1, 2)).mean() > 0.9
    rare = policy.dynamics.columns(np.int64([[0] * 999 + [1]]))["class_weights"][0]
    assert rare[:2] == pytest.approx([1, np.log(50)])


@pytest.mark.parametrize(
    ("policy_class", "space", "config", "message"),
    [
        (DQNPolicy, VECTOR, {}, "Use SAC"),
        (DQNPolicy, spaces.MultiBinary(2), {}, "Use PPO"),
        (SACPolicy, THREE, {}, "Use DQN"),
        (SACPolicy, gymnasium.spaces.Box(-np.inf, np.inf, (1,)), {}, "no finite range"),
        (DQNPolicy, THREE, {"model": {"custom_model": TorchQ}}, "set 'dueling' to false"),
        (LookaheadPolicy, THREE, {}, "two-dimensional grid"),
        (LookaheadPolicy, THREE, {"n_step": 2}, "'n_step' must be 1"),
    ],
)
def test_what_cannot_work_says_what_to_use(policy_class, space, config, message):
    with pytest.raises(ConfigError, match=message):
        make_worker(MatchingEnv, policy_class, env_config={"space": space}, **config)
