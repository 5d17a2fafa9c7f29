"""Every way of asking for an action rescales, clips, checks and explores alike."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from rollflow import CheckpointError, ConfigError, NonFiniteError, load_policy
from rollflow.algorithms import A2CTrainer, IMPALATrainer, PPOTrainer, SACTrainer, VMPOTrainer
from rollflow.policies import PPOPolicy, export_onnx
from tests.helpers import FRAMEWORKS

OBS = np.zeros(1, np.float32)
SMALL = {"fcnet_hiddens": [8]}


class Stock(gymnasium.Env):
    """One step. The best order is `best`, as a share of the way from `low` to `high`."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, config):
        self.low, self.high, self.best = config["low"], config["high"], config.get("best", 0.2)
        self.action_space, self.orders = Box(self.low, self.high, (1,)), []

    def reset(self, *, seed=None, options=None):
        return OBS, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.orders.append(action[0])
        share = (action[0] - self.low) / (self.high - self.low)
        return OBS, -abs(share - self.best), True, False, {}


def config_for(low, high, **more):
    return {"env": Stock, "env_config": {"low": low, "high": high}, "seed": 0, **more}


@pytest.mark.parametrize("kind", [PPOTrainer, A2CTrainer, IMPALATrainer, VMPOTrainer, SACTrainer])
def test_actions_cover_a_range_that_is_far_from_zero(kind):
    with kind(config_for(15, 25, num_workers=0, model=SMALL)) as trainer:
        worker, orders = trainer.workers.local_worker(), []
        while len(orders) < 200:
            worker.sample()
            orders = np.concatenate(worker.foreach_env(lambda env: env.orders))
    assert np.histogram(orders, 5, (15, 25))[0].min() > 10


@pytest.mark.parametrize(
    ("low", "high", "middle"),
    [(0, 100, 50), (5, np.inf, 5), (-np.inf, np.inf, 0), (-3e38, 3e38, 0), (7, 7, 7)],
)
def test_a_fresh_policy_acts_in_the_middle_of_what_can_be_rescaled(low, high, middle):
    policy = PPOPolicy(Stock.observation_space, Box(low, high, (1,)), {"model": SMALL})
    assert policy.compute_single_action(OBS, explore=False)[0] == pytest.approx([middle])


def test_without_normalize_actions_they_are_only_clipped():
    policy = PPOPolicy(Stock.observation_space, Box(15, 25, (1,)), {"normalize_actions": False})
    assert (policy.compute_actions(np.zeros((50, 1)))[0] == 15).all()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_trainer_policy_loaded_policy_and_onnx_give_one_action(framework, tmp_path):
    config = config_for(0, 100, framework=framework, explore=False, model=SMALL)
    with PPOTrainer(config) as trainer:
        weights = trainer.get_policy().get_weights()
        weights["policy.head.bias"][:] = -0.6
        trainer.set_weights({"default_policy": weights})
        loaded = load_policy(trainer.save(tmp_path / "checkpoint"), framework="torch")
        worker = trainer.workers.local_worker()
        assert worker.sample()["actions"] == pytest.approx(-0.6)
        actions = [
            *worker.foreach_env(lambda env: env.orders[0]),
            *trainer.compute_single_action(OBS),
        ]
        for policy in (trainer.get_policy(), loaded):
            actions += [*policy.compute_single_action(OBS)[0], *policy.compute_actions([OBS])[0][0]]
        assert len({trainer.compute_single_action(OBS, explore=True)[0] for _ in range(9)}) > 1
    export_onnx(loaded, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actions += [*session.run(["actions"], {"obs": OBS[None]})[0][0]]
    assert actions == pytest.approx([20] * len(actions), abs=1e-3)


@pytest.mark.parametrize(
    ("day", "level", "field"),
    [(9, 0, "day"), (-1, 0, "day"), (0.5, 0, "day"), (1, np.nan, "level")],
)
def test_a_bad_observation_is_refused_by_the_name_of_its_field(day, level, field):
    policy = PPOPolicy(Dict(day=Discrete(7), level=Box(0, 1, ())), Discrete(2), {"model": SMALL})
    with pytest.raises((ValueError, NonFiniteError), match=field):
        policy.compute_single_action({"day": day, "level": level})
    with pytest.raises((ValueError, NonFiniteError), match=field):
        policy.compute_actions({"day": np.array([0, day]), "level": np.array([0, level])})


def test_a_checkpoint_is_refused_by_a_trainer_that_was_told_to_scale_otherwise(tmp_path):
    with PPOTrainer(config_for(15, 25, model=SMALL)) as trainer:
        trainer.save(tmp_path)
        with pytest.raises(ConfigError, match="normalize_actions"):
            trainer.reset_config({"normalize_actions": False})
    other = PPOTrainer(config_for(15, 25, model=SMALL, normalize_actions=False))
    with other, pytest.raises(CheckpointError, match="normalize_actions"):
        other.restore(tmp_path)
    with pytest.raises(CheckpointError, match="normalize_actions"):
        load_policy(tmp_path, config={"normalize_actions": False})


@pytest.mark.learning
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(("low", "high"), [(15, 25), (0, 100), (-0.01, 0.01)])
def test_ppos_defaults_find_the_best_constant_action(low, high, seed):
    with PPOTrainer(config_for(low, high, seed=seed)) as trainer:
        while trainer.train()["timesteps_total"] < 40_000:
            pass
        share = (trainer.compute_single_action(OBS, explore=False)[0] - low) / (high - low)
    print(f" off by {abs(share - 0.2):.4f} of the range")
    assert share == pytest.approx(0.2, abs=1 / 20)
