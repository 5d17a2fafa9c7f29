"""For any spaces: the batch holds what the environment gave, and every action is in its space."""

import copy
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
import tree
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollflow import load_policy
from rollflow.algorithms import PPOTrainer, SACTrainer
from rollflow.envs.spaces import SpaceLayout
from rollflow.policies import PPOPolicy, RandomPolicy, SACPolicy, export_onnx
from rollflow.policies.torch import TorchModel
from tests.helpers import assert_same, make_worker
from tests.workers.test_nothing_is_cast import ManyAgents

FLOATS = [np.float32, np.float64, np.float16]
INTEGERS = [np.uint8, np.int8, np.int32, np.int64, np.uint64]
RANGES = [(-1, 1), (15, 25), (-1001, -1000), (0, 100), (-1e-3, 1e-3), (0.1, 0.3)]
OTHER_BOUNDS = [(5, np.inf), (-np.inf, -5), (-np.inf, np.inf), (0.7, 0.7), (0, 0)]
SMALL = {"fcnet_hiddens": [4]}
LSTM = {"use_lstm": True, "lstm_cell_size": 4, "lstm_use_prev_action": True}


@st.composite
def float_boxes(draw, bounds=RANGES + OTHER_BOUNDS, huge=True):
    dtype = draw(st.sampled_from(FLOATS))
    largest = np.finfo(dtype).max
    shape = draw(st.sampled_from([(1,), (3,), (2, 2), ()]))
    size = int(np.prod(shape))
    choices = st.sampled_from(bounds + [(-largest, largest), (0, largest)] * huge)
    pairs = np.array(draw(st.lists(choices, min_size=size, max_size=size)), dtype)
    return spaces.Box(pairs[:, 0].reshape(shape), pairs[:, 1].reshape(shape), shape, dtype)


@st.composite
def integer_boxes(draw):
    limits = np.iinfo(dtype := draw(st.sampled_from(INTEGERS)))
    low, high = draw(st.sampled_from([(0, 3), (100, 120), (7, 7), (limits.min, limits.max)]))
    return spaces.Box(np.full(2, low, dtype), np.full(2, high, dtype), dtype=dtype)


STARTS = st.sampled_from([0, -3, 10])
CATEGORIES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=STARTS),
    st.builds(
        lambda sizes, start, dtype: spaces.MultiDiscrete(
            sizes, dtype, start=np.full_like(sizes, start)
        ),
        st.sampled_from([[3], [2, 4], [[2, 3], [1, 2]]]),
        STARTS,
        st.sampled_from([np.int64, np.int8]),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)


def nests_of(leaves):
    def containers(parts):
        by_key = st.lists(st.tuples(st.sampled_from("zbc"), parts), min_size=1, max_size=3)
        return by_key.map(spaces.Dict) | st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=3)


ANY = nests_of(float_boxes() | CATEGORIES | integer_boxes())
LEARNABLE = nests_of(float_boxes() | CATEGORIES)


def value_of(leaf, rng):
    """Floats stay small, as a network needs. Whole numbers reach their bounds."""
    if not isinstance(leaf, spaces.Box):
        leaf.seed(int(rng.integers(1000)))
        return leaf.sample()
    if leaf.dtype.kind != "f":
        return rng.integers(leaf.low, leaf.high, dtype=leaf.dtype, endpoint=True)
    return np.asarray(
        np.clip(rng.normal(0, 20, leaf.shape).astype(leaf.dtype), leaf.low, leaf.high)
    )


class Strict(gymnasium.Env):
    """Records its transitions, and raises at an action outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.transitions = []

    def observe(self):
        layout = SpaceLayout(self.observation_space)
        self.obs = layout.unflatten([value_of(leaf, self.np_random) for leaf in layout.leaves])
        return copy.deepcopy(self.obs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert_in(self.action_space, action)
        self.time += 1
        before, after, reward = self.obs, self.observe(), self.np_random.integers(8) / 4
        self.transitions.append((before, self.obs, reward))
        return after, reward, False, self.time == 3, {}


def assert_in(space, action):
    layout = SpaceLayout(space)
    for leaf, part in zip(layout.leaves, layout.flatten(action), strict=True):
        assert np.isfinite(part).all()
        assert leaf.contains(np.asarray(part)), f"{part!r} is outside {leaf}"


def assert_rows_in(space, actions, rows):
    for row in range(rows):
        assert_in(space, tree.map_structure(lambda leaf, row=row: leaf[row], actions))


class Mine(TorchModel):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = torch.nn.Linear(self.obs_flat_size, self.num_outputs + 1)

    def forward(self, batch):
        self.out = 3 * self.layer(batch["obs_flat"].tanh())
        return self.out[:, 1:], []

    def value_function(self):
        return self.out[:, 0]


def shake(policy):
    """Fresh weights choose near the middle, where no bound is put to the test."""
    rng = np.random.default_rng(0)
    weights = policy.get_weights()
    policy.set_weights({n: w + rng.normal(0, 0.7, w.shape) for n, w in weights.items()})


def observations(space, rows):
    env = Strict(space, space)
    layout = SpaceLayout(space)
    return layout.unflatten(layout.stack([env.reset(seed=row)[0] for row in range(rows)]))


def check_policy(policy, obs_space, action_space):
    obs, initial = observations(obs_space, 5), policy.get_initial_state()
    state = [np.stack([part] * 5) for part in initial]
    for explore in (True, False):
        assert_rows_in(action_space, policy.compute_actions(obs, state, explore)[0], 5)
        first = tree.map_structure(lambda leaf: leaf[0], obs)
        assert_in(action_space, policy.compute_single_action(first, initial, explore)[0])


ROUTES = {
    "serial": lambda env: env,
    "many agents": ManyAgents,
    "same step": lambda env: SyncVectorEnv([lambda: env], autoreset_mode="SameStep"),
    "next step": lambda env: SyncVectorEnv([lambda: env]),
}
PLAYERS = {
    "default model": (PPOPolicy, SMALL, LEARNABLE),
    "memory": (PPOPolicy, SMALL | LSTM, LEARNABLE),
    "user's model": (PPOPolicy, {"custom_model": Mine}, LEARNABLE),
    "SAC": (SACPolicy, SMALL, float_boxes(RANGES, huge=False)),
    "random": (RandomPolicy, {}, ANY),
}


@pytest.mark.parametrize("player", PLAYERS)
@settings(max_examples=30)
@given(data=st.data())
def test_samplers_and_policies(player, data):
    policy_class, model, action_spaces = PLAYERS[player]
    obs_space, action_space = data.draw(ANY), data.draw(action_spaces)
    for route in ROUTES.values():
        made = []

        def make(_, route=route, made=made):
            made.append(Strict(obs_space, action_space))
            return route(made[-1])

        worker = make_worker(make, policy_class, 7, 1, model=model)
        shake(worker.get_policy())
        batch = worker.sample()
        rows = batch["default_policy"] if route is ManyAgents else batch
        for row, (obs, new_obs, reward) in zip(rows.rows(), made[0].transitions, strict=True):
            assert_same((row["obs"], row["new_obs"], row["rewards"]), (obs, new_obs, reward))
    check_policy(worker.get_policy(), obs_space, action_space)


@pytest.mark.parametrize("player", ["default model", "memory", "SAC"])
@settings(max_examples=8)
@given(data=st.data())
def test_trainers_evaluation_and_loaded_policies(player, data):
    policy_class, model, action_spaces = PLAYERS[player]
    obs_space, action_space = data.draw(ANY), data.draw(action_spaces)
    config = {"env": lambda _: Strict(obs_space, action_space), "model": model, "seed": 0}
    trainer_class = SACTrainer if policy_class is SACPolicy else PPOTrainer
    with trainer_class(config) as trainer, tempfile.TemporaryDirectory() as folder:
        shake(policy := trainer.get_policy())
        obs, state = Strict(obs_space, action_space).reset(seed=0)[0], policy.get_initial_state()
        for explore in (True, False):
            chosen = trainer.compute_single_action(obs, explore, state=state or None)
            assert_in(action_space, greedy := chosen[0] if state else chosen)
        assert trainer.evaluate()["evaluation"]["episode_len_mean"] == 3
        loaded = load_policy(trainer.save(Path(folder, "checkpoint")))
    check_policy(loaded, obs_space, action_space)
    assert_same(loaded.compute_single_action(obs, state, False)[0], greedy)


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.lists(ANY, min_size=3, max_size=3), st.lists(LEARNABLE, min_size=4, max_size=4))
def test_onnx(obs_parts, action_parts):
    """An export takes seconds, so each has several spaces side by side."""
    obs_space, action_space = spaces.Tuple(obs_parts), spaces.Tuple(action_parts)
    shake(policy := PPOPolicy(obs_space, action_space, {"model": SMALL, "seed": 0}))
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(policy, path := Path(folder, "policy.onnx"))
        session = onnxruntime.InferenceSession(path)
    inputs, outputs = policy.observation_layout, policy.action_layout
    given_obs = dict(zip(inputs.names, inputs.flatten(observations(obs_space, 20)), strict=True))
    assert_rows_in(action_space, outputs.unflatten(session.run(outputs.names, given_obs)), 20)
