import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

from rollflow import ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv, MatchingEnv, WithActionMask
from rollflow.policies import PPOPolicy, register_model
from rollflow.policies.torch import TorchModel
from tests.helpers import assert_same, make_worker

NEST = spaces.Dict(
    [
        ("z", spaces.Discrete(3, start=2)),
        ("a", spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)])),
    ]
)
SPACES = [
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, (2, 1), np.float64),
    NEST,
]


class Small(TorchModel):
    def __init__(self, obs_space, action_space, num_outputs, model_config, width=16):
        super().__init__(obs_space, action_space, num_outputs, model_config)
        self.body = nn.Sequential(nn.Linear(self.obs_flat_size, width), nn.Tanh())
        self.logits, self.value = nn.Linear(width, num_outputs), nn.Linear(width, 1)

    def forward(self, batch):
        self.hidden = self.body(batch["obs_flat"])
        return self.logits(self.hidden), []

    def value_function(self):
        return self.value(self.hidden)[:, 0]


class Ported(Small):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config)

    def forward(self, input_dict, state, seq_lens):
        return super().forward(input_dict)[0], state


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_ppo_learns_to_match_in_every_space(space):
    config = {"env_config": {"space": space}, "train_batch_size": 512, "lr": 3e-3, "seed": 0}
    with PPOTrainer(config | {"sgd_minibatch_size": 128}, env=MatchingEnv) as trainer:
        returns = [trainer.train()["episode_reward_mean"] for _ in range(12)]
        assert space.contains(trainer.compute_single_action(space.sample()))
    assert returns[0] < 0.6 and returns[-1] > 0.75


def observing(space):
    def make(_):
        space.seed(0)
        return gymnasium.wrappers.TransformObservation(
            CountingEnv(), lambda _: space.sample(), space
        )

    return make


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("model", [None, Small, Ported])
@pytest.mark.parametrize(
    "space",
    [
        NEST,
        spaces.Box(0, 1, ()),
        pixels(40, 48, 3),
        pixels(2, 9, 9),
        pixels(9, 9),
        pixels(2, 8, 8, 3),
        spaces.Dict(camera=pixels(8, 8, 1), speed=spaces.Box(0, 1, (2,))),
    ],
    ids=str,
)
def test_the_learner_sees_the_policy_that_sampled(space, model):
    worker = make_worker(observing(space), length=8, model={"custom_model": model})
    batch = worker.sample()
    batch["value_targets"] = batch["vf_preds"]
    statistics = worker.learn_on_batch(batch)["default_policy"]["learner_stats"]
    assert abs(statistics["kl"]) < 1e-6 and statistics["vf_loss"] < 1e-10
    assert statistics["policy_loss"] == pytest.approx(-batch["advantages"].mean(), abs=1e-5)


def shapes(observations, actions, **model):
    weights = PPOPolicy(observations, actions, {"model": model}).get_weights()
    return {name: array.shape for name, array in weights.items() if not name.endswith("bias")}


def test_the_names_and_layouts_of_weights():
    assert shapes(spaces.Box(0, 1, (3,)), spaces.Box(0, 1, (2,)), fcnet_hiddens=[8]) == {
        "policy.hidden.0.weight": (8, 3),
        "policy.head.weight": (2, 8),
        "policy.log_std": (2,),
        "value.hidden.0.weight": (8, 3),
        "value.head.weight": (1, 8),
    }
    assert shapes(pixels(4, 84, 84), spaces.Discrete(6)) == {
        "shared.conv0.0.weight": (32, 4, 8, 8),
        "shared.conv0.1.weight": (64, 32, 4, 4),
        "shared.conv0.2.weight": (64, 64, 3, 3),
        "shared.hidden.0.weight": (512, 3136),
        "policy.head.weight": (6, 512),
        "value.head.weight": (1, 512),
    }


def test_channels_first_and_last_give_the_same_values():
    images = np.random.default_rng(0).integers(0, 256, (2, 9, 11, 3), np.uint8)
    last, first = (
        PPOPolicy(pixels(*s), spaces.Discrete(2), {"seed": 0}) for s in [(9, 11, 3), (3, 9, 11)]
    )
    assert_same(last.compute_values(images), first.compute_values(images.transpose(0, 3, 1, 2)))


def test_box_actions_are_clipped_for_the_environment_only():
    batch = make_worker(MatchingEnv, env_config={"space": spaces.Box(-0.1, 0.1, (1,))}).sample()
    assert np.abs(batch["actions"]).max() > 1


class Picky(CountingEnv):
    """One of two parts of the action is forced, by turns."""

    def __init__(self, config=None):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([2, 3])

    def action_masks(self):
        return np.array([1, 1, 0, 0, 1] if self._step % 2 else [0, 1, 1, 1, 0])

    def step(self, action):
        assert self.action_masks()[[action[0], 2 + action[1]]].all()
        return super().step(action)


@pytest.mark.parametrize("model", [None, Small])
def test_no_illegal_action_is_taken_or_learned_with_any_model(model):
    config = {"model": {"custom_model": model}, "observation_filter": "MeanStdFilter"}
    with PPOTrainer(
        config | {"train_batch_size": 256}, lambda _: WithActionMask(Picky())
    ) as trainer:
        for _ in range(3):
            statistics = trainer.train()["info"]["learner"]["default_policy"]["learner_stats"]
            assert 0 < statistics["entropy"] <= np.log(2) + 1e-6


def test_a_mask_is_taken_from_info():
    batch = make_worker(lambda _: WithActionMask(gymnasium.make("Taxi-v3")), length=100).sample()
    assert not batch["obs"]["action_mask"].all()
    assert batch["obs"]["action_mask"][np.arange(200), batch["actions"]].all()


def test_a_mask_that_allows_nothing_is_an_error():
    env = CountingEnv()
    env.action_masks = lambda: np.zeros(2)
    with pytest.raises(ValueError, match="allows no action"):
        make_worker(lambda _: WithActionMask(env), num_envs=1).sample()


def test_a_registered_model_gets_its_settings():
    register_model("small", Small)
    found = shapes(NEST, NEST, custom_model="small", custom_model_config={"width": 5})
    assert found["body.0.weight"] == (5, 7)


class ColumnOfValues(Small):
    def value_function(self):
        return self.value(self.hidden)


class NoState(Small):
    def forward(self, batch):
        return super().forward(batch)[0]


@pytest.mark.parametrize(
    ("space", "model", "message"),
    [
        (NEST, {"custom_model": ColumnOfValues}, r"value_function\(\) gave shape \(3, 1\)"),
        (NEST, {"custom_model": NoState}, r"must return \(dist_inputs, state\)"),
        (NEST, {"custom_model": "nothing"}, "Unknown model 'nothing'"),
        (NEST, {"custom_model": Small, "custom_model_config": {"widht": 1}}, "mean 'width'"),
        (NEST, {"custom_model": lambda *arguments, depth: None}, "missing.*'depth'"),
        (NEST, {"conv_filters": [[8, 3, 1]]}, "holds no image"),
        (NEST, {"fcnet_hiddens": [10**6, 10**6]}, "GiB"),
        (pixels(8, 8, 3), {"conv_filters": [[8, 5, 2], [8, [3, 3], 1]]}, r"Layer 1.*\(2, 2\)"),
        (spaces.Dict(action_mask=spaces.MultiBinary(3)), {}, "3 entries.*2 choices"),
    ],
)
def test_a_model_that_cannot_work_is_refused_at_the_start(space, model, message):
    with pytest.raises(ConfigError, match=message):
        PPOPolicy(space, spaces.Discrete(2), {"model": model})


@pytest.mark.parametrize("inputs", [1, 4, 64, 200])
def test_a_hidden_unit_starts_at_one_scale_however_few_its_inputs(inputs):
    policy = PPOPolicy(spaces.Box(-1, 1, (inputs,)), spaces.Discrete(2), {"seed": 0})
    for name in ("policy.hidden.0.weight", "value.hidden.0.weight", "value.hidden.1.weight"):
        assert np.square(policy.get_weights()[name]).sum(1).mean() == pytest.approx(2, 1e-4)
