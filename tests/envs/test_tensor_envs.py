"""An environment of tensors gives the batches that one of NumPy arrays does."""

import pickle
import random

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rollflow import ConfigError, NonFiniteError
from rollflow.algorithms import DQNTrainer, PPOTrainer
from rollflow.envs.torch import PureEnv, TensorCartPole
from rollflow.learning.sequences import stacked_states
from rollflow.policies import DQNPolicy, IMPALAPolicy, PPOPolicy
from rollflow.sampling.callbacks import Callbacks
from tests.envs import tensor_envs
from tests.envs.tensor_envs import (
    GymnasiumsRepeatingCartPole,
    LikeManiSkill,
    RepeatingCartPole,
    TensorPendulum,
    WithTensors,
    counting,
    isaac_lab,
)
from tests.helpers import assert_same, flat, make_worker, relative_error
from tests.policies.test_models import Small
from tests.stateful_models import with_an_rnn

FAKE_GPU = {"num_gpus": 1, "_fake_gpus": True}
PLACES = pytest.mark.parametrize("place", [{}, FAKE_GPU], ids=["cpu", "fake gpu"])

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
LSTM |= {"max_seq_len": 3, "lstm_cell_size": 8}


class Following(Callbacks):
    def on_episode_step(self, **given):
        pass


def columns(batch):
    arrays = {**batch.to_numpy(), "new_obs": batch.to_numpy()["new_obs"]}
    for name in arrays.keys() & {"state_in", "state_out"}:
        rows = [row for row, state in enumerate(arrays[name]) if state is not None]
        arrays[name] = np.array(rows), stacked_states(arrays[name][rows])
    return arrays


def assert_alike(batch, expected):
    actual, expected = columns(batch), columns(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        for a, b in zip(*map(tree.flatten, (actual[name], expected[name])), strict=True):
            assert a.dtype == b.dtype, name
            np.testing.assert_allclose(a, b, 2e-4, 2e-4, err_msg=name)


@pytest.mark.parametrize("policy", [PPOPolicy, DQNPolicy])
@pytest.mark.parametrize(
    "way",
    [{}, {"compile": False}, FAKE_GPU, {"callbacks": Following}],
    ids=["compiled", "eager", "fake gpu", "step by step"],
)
def test_the_tensor_cartpole_gives_the_batches_of_gymnasiums(policy, way, said):
    config = {"policy": policy, "length": 20, "num_envs": 5, "observation_filter": "MeanStdFilter"}
    config |= {"normalize_rewards": True} if policy is PPOPolicy else {"epsilon_timesteps": 300}
    ours = make_worker(RepeatingCartPole, **config, **way)
    gymnasiums = make_worker(GymnasiumsRepeatingCartPole, **config, callbacks=way.get("callbacks"))
    for fragment in range(3):
        batch, expected = ours.sample(), gymnasiums.sample()
        assert (batch.device is not None) == (way is FAKE_GPU)
        assert_alike(batch, expected)
        assert ours.take_episodes() == gymnasiums.take_episodes()
        for worker, own in ((ours, batch), (gymnasiums, expected)):
            worker.learn_on_batch(own)
            normalizers = worker.get_policy().normalizers
            normalizers.merge(normalizers.take_pending())
            worker.set_global_vars({"timestep": 100 * (fragment + 1)})
    assert expected["terminateds"].any() or expected["truncateds"].any()
    assert not said


@PLACES
@pytest.mark.parametrize("model", [LSTM, {"use_attention": True}, with_an_rnn(torch.nn.GRU)])
def test_a_memory_gives_the_batches_and_gradients_that_it_does_in_numpy(model, place, said):
    config = {"policy": IMPALAPolicy if "use_attention" in model else PPOPolicy, "model": model}
    ours = make_worker(RepeatingCartPole, length=11, **config, **place)
    twin = make_worker(GymnasiumsRepeatingCartPole, length=11, **config)
    for _ in range(3):
        assert_alike(batch := ours.sample(), expected := twin.sample())
        assert (batch.device is not None) == bool(place)
    gradients = ours.get_policy().compute_gradients(pickle.loads(pickle.dumps(batch)).concat(batch))
    known = twin.get_policy().compute_gradients(expected.concat(expected))
    assert relative_error(flat(gradients[0]), flat(known[0])) < 1e-3
    assert not said


@pytest.mark.parametrize("config", [{}, {"model": {"custom_model": Small}}])
def test_compiled_steps_give_what_eager_ones_do_with_continuous_actions(config, said):
    compiled, eager = (make_worker(TensorPendulum, compile=c, **config) for c in ("auto", False))
    assert_alike(batch := compiled.sample(), eager.sample())
    torques = batch["rewards"] - batch["new_obs"][:, 0]
    assert torques == pytest.approx(np.clip(2 * batch["actions"][:, 0], -2, 2), abs=1e-5)
    assert abs(batch["actions"]).max() > 1
    assert not said


def test_a_pure_step_is_not_called_again_once_it_is_compiled(monkeypatch):
    calls, transition = [], TensorCartPole.transition
    monkeypatch.setattr(TensorCartPole, "transition", lambda *x: calls.append(1) or transition(*x))
    worker = make_worker(TensorCartPole)
    worker.sample()
    calls.clear()
    assert worker.sample().count == 64
    assert calls == []


def test_a_compiled_step_follows_changes_to_the_environment():
    compiled, eager = (make_worker(TensorCartPole, compile=c) for c in ("auto", False))
    for limit in (500, 4, 7):
        for worker in (compiled, eager):
            worker.foreach_env(lambda env, limit=limit: setattr(env, "time_limit", limit))
        assert_alike(batch := compiled.sample(), eager.sample())
        assert batch["truncateds"].any() == (limit < 500)


class Walk(PureEnv):
    """Its step is `config["move"](self, position)`."""

    def __init__(self, config):
        super().__init__(config, spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(2))
        self.move, self.stride, self.own = config["move"], torch.tensor(1.0), random.Random(0)

    def initial_state(self, count, generator):
        return torch.zeros(count)

    def transition(self, state, actions):
        return self.move(self, state), state, state < -1, state < -1

    def observe(self, state):
        return state


def assigning(env, position):
    env.stride = env.stride + 1
    return position + env.stride


IMPURE = [
    (lambda env, x: x + (1 if x.max() < 5 else 2), "test_tensor_envs.py"),
    (lambda env, x: x + float(env.stride), "depends on a tensor's values"),
    (lambda env, x: x + env.np_random.uniform(), "draws from NumPy or Python"),
    (lambda env, x: x + env.own.random(), "draws from NumPy or Python"),
    (lambda env, x: x + np.random.uniform(), "draws from NumPy or Python"),
    (assigning, "assigns 'stride'"),
]


def check_runs_eagerly(move, reason, said, **config):
    def sampled(compile):
        worker = make_worker(Walk, env_config={"move": move}, compile=compile, **config)
        first = worker.sample()
        worker.foreach_env(lambda env: env.stride.mul_(2))
        return first.concat(worker.sample())

    assert_alike(sampled("auto"), sampled(False))
    [notice] = said
    assert notice.startswith("Sampling runs eagerly")
    assert reason in notice


@pytest.mark.parametrize(("move", "reason"), IMPURE)
def test_a_step_that_is_not_pure_runs_eagerly_with_one_notice(move, reason, said):
    check_runs_eagerly(move, reason, said)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        (
            "initial_state",
            lambda count, _: torch.zeros(count).long(),
            r"state as initial_state does",
        ),
        ("initial_state", lambda *_: torch.zeros(2), r"64 rows, not torch.float32\[2\]"),
        ("observe", lambda x: x.numpy(), "observe must give tensors"),
        ("transition", lambda x, _: (x, 1.0, x < 0, x < 0), "rewards as 2 numbers"),
        ("transition", lambda x, _: (x, x[:, None], x < 0, x < 0), "rewards as 2 numbers"),
        ("transition", lambda x, _: (x, x < 0, x, x < 0), "rewards as 2 numbers, not torch.bool"),
        ("transition", lambda x, _: (x, x, x < 0, x), "truncated as 2 flags"),
    ],
)
def test_a_pure_environments_mistake_is_named(method, result, message):
    mistaken = type("Mistaken", (Walk,), {method: staticmethod(result)})
    with pytest.raises(ConfigError, match=message):
        make_worker(mistaken, env_config={"move": lambda _, x: x + 0.5}).sample()


def test_a_pure_environment_that_skips_its_base_is_told_so():
    with pytest.raises(ConfigError, match=r"must call super\(\).__init__"):
        make_worker(type("Hasty", (Walk,), {"__init__": lambda self, config: None}))


@PLACES
@pytest.mark.parametrize("mode", [*AutoresetMode, "ManiSkill"])
@pytest.mark.parametrize("model", [{}, LSTM], ids=["dense", "lstm"])
def test_each_way_of_resetting_gives_the_rows_of_its_numpy_twin(mode, model, place):
    make = LikeManiSkill if mode == "ManiSkill" else lambda: WithTensors(mode)
    mode = AutoresetMode.SAME_STEP if mode == "ManiSkill" else mode
    config = {"length": 7, "num_envs": 4, "normalize_rewards": True, "model": model}
    ours = make_worker(lambda _: make(), **config, **place)
    twin = make_worker(lambda _: counting(mode), **config)
    for _ in range(4):
        assert_alike(ours.sample(), twin.sample())
        assert ours.take_episodes() == twin.take_episodes()


@PLACES
@pytest.mark.parametrize("has_last_obs", [True, False])
def test_isaac_labs_time_outs_bootstrap_from_a_real_observation(has_last_obs, place):
    config = {"length": 7, "num_envs": 4}
    ours = make_worker(isaac_lab(compute_final_obs=has_last_obs), **config, **place)
    twin = make_worker(lambda _: counting(AutoresetMode.SAME_STEP), **config)
    for _ in range(4):
        batch, expected = ours.sample().to_numpy(), twin.sample()
        expected = expected if has_last_obs else expected.take(~expected["truncateds"])
        for name in ("eps_id", "terminateds", "truncateds", "segment_end"):
            assert_same(batch[name], expected[name])
        assert_same(batch["obs"], {"policy": expected["obs"], "critic": 2 * expected["obs"]})
        known = has_last_obs | ~expected["terminateds"]
        assert_same(batch["new_obs"]["policy"][known], expected["new_obs"][known])
        lengths = ([e.length for e in w.take_episodes().latest] for w in (ours, twin))
        assert next(lengths) == next(lengths)


@PLACES
def test_a_memory_bootstraps_from_the_state_before_an_unseen_time_out(place):
    config = {"length": 7, "num_envs": 4, "model": LSTM, **place}
    seeing, blind = (make_worker(isaac_lab(compute_final_obs=x), **config) for x in (True, False))
    for _ in range(3):
        whole, batch = seeing.sample().to_numpy(), blind.sample().to_numpy()
        kept = ~whole["truncateds"]
        assert batch["next_vf_preds"] == pytest.approx(whole["next_vf_preds"][kept], abs=1e-5)


@PLACES
def test_a_time_out_terminates_an_episode_of_finite_horizon(place):
    batch = make_worker(isaac_lab(is_finite_horizon=True), length=7, num_envs=4, **place).sample()
    assert batch.count == 28
    assert batch["truncateds"].any()
    assert_same(batch["terminateds"], batch["dones"])


def test_only_the_critic_sees_isaac_labs_privileged_observations():
    with PPOTrainer({"train_batch_size": 32}, isaac_lab()) as trainer:
        trainer.train()
        obs = {"policy": np.ones((2, 2), np.float32), "critic": np.eye(2, dtype=np.float32)}
        extras = trainer.get_policy().compute_actions(obs)[2]
    assert_same(*extras["action_dist_inputs"])
    assert extras["vf_preds"][0] != extras["vf_preds"][1]
    with pytest.raises(ConfigError, match="'model.policy_obs' names 'actor'"):
        make_worker(isaac_lab(), num_envs=4, model={"policy_obs": ["actor"]})


@PLACES
def test_an_episodes_end_without_its_last_observation_is_refused(place, monkeypatch):
    step = WithTensors.step
    monkeypatch.setattr(WithTensors, "step", lambda *given: (*step(*given)[:4], {}))
    worker = make_worker(lambda _: WithTensors(AutoresetMode.SAME_STEP), num_envs=4, **place)
    with pytest.raises(ConfigError, match="must hold each episode's last observation"):
        worker.sample()


class Faulty(PureEnv):
    """In its third step, environment 1 gives `env_config`'s values."""

    def __init__(self, config):
        leaves = {"x": spaces.Box(-1, 1, ()), "kind": spaces.Discrete(3)}
        space = spaces.Dict({**leaves, "action_mask": spaces.MultiBinary(3)})
        super().__init__(config, space, spaces.Discrete(3))
        self.values = {"x": 0.0, "kind": 0, "action_mask": 1, "reward": 0.0, **config}

    def initial_state(self, count, generator):
        return torch.arange(count) % self.num_envs * 100

    def value(self, name, state, usual):
        return torch.where(state == 103, self.values[name], usual)

    def transition(self, state, actions):
        return state + 1, self.value("reward", state + 1, 0.0), state < 0, state < 0

    def observe(self, state):
        mask = self.value("action_mask", state, 1)[:, None] * torch.tensor([1, 0, 1])
        own = {"x": self.value("x", state, 0.0), "kind": self.value("kind", state, 0)}
        return {**own, "action_mask": mask.to(torch.int8)}


@PLACES
@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"x": np.nan}, NonFiniteError, r"environment gave a NaN.*'obs.x'.*environment 1"),
        ({"reward": np.inf}, NonFiniteError, r"'rewards'.*environment 1"),
        ({"kind": 3}, ConfigError, "obs.kind holds 3"),
        ({"action_mask": 0}, ValueError, "allows no action"),
    ],
)
def test_a_faulty_value_is_named(values, error, message, place):
    with pytest.raises(error, match=message):
        make_worker(Faulty, env_config=values, compile=False, **place).sample()


@pytest.mark.parametrize("policy", [PPOPolicy, DQNPolicy])
def test_an_action_mask_is_heeded(policy):
    compiled = make_worker(Faulty, policy, length=200).sample()
    assert_alike(compiled, make_worker(Faulty, policy, length=200, callbacks=Following).sample())
    assert np.bincount(compiled["actions"]) == pytest.approx([200, 0, 200], rel=0.25)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"framework": "tf2"}, "not on PyTorch"),
        ({"batch_mode": "complete_episodes"}, "whole episodes"),
        ({"extra_columns": ["infos"]}, "keep infos"),
    ],
)
def test_what_needs_numpy_goes_step_by_step_with_one_notice(config, reason, said):
    worker = make_worker(RepeatingCartPole, **config)
    twin = make_worker(GymnasiumsRepeatingCartPole, **config)
    for _ in range(2):
        assert_same(worker.sample()["actions"], twin.sample()["actions"])
    [notice] = said
    assert reason in notice


def test_a_batch_of_tensors_is_cut_joined_and_pickled_as_one_of_arrays():
    batch = make_worker(RepeatingCartPole, **FAKE_GPU).sample()
    arrays, rows = batch.to_numpy(), np.array([5, 4, 9, 10, 11, 63])
    for change in (
        lambda b: b.take(rows),
        lambda b: b.take(torch.tensor(rows)),
        lambda b: b.take(b["terminateds"] | b["truncateds"]),
        lambda b: b[3:40].concat(arrays[50:]),
        lambda b: b.copy().shuffle(0),
        lambda b: b.split_by_episode()[1],
        lambda b: b.split_by_segment()[-1],
    ):
        assert change(batch).device == torch.device("cpu")
        assert_alike(change(batch), change(arrays))
    assert pickle.loads(pickle.dumps(batch)).device is None


@PLACES
@pytest.mark.parametrize(
    ("trainer_class", "config"),
    [
        (PPOTrainer, {"train_batch_size": 64, "num_sgd_iter": 2, "sgd_minibatch_size": 32}),
        (PPOTrainer, {"train_batch_size": 64, "num_sgd_iter": 1, "model": LSTM}),
        (DQNTrainer, {"learning_starts": 20, "buffer_size": 90, "timesteps_per_iteration": 64}),
    ],
)
def test_a_run_on_tensors_resumes_bit_for_bit(trainer_class, config, place, tmp_path):
    config = {**config, **place, "seed": 0, "num_envs_per_worker": 4}
    config["observation_filter"] = "MeanStdFilter"
    with trainer_class(config, TensorCartPole) as trainer:
        trainer.train(), trainer.train()
        path = trainer.save(tmp_path)
        trainer.train(), trainer.train()
        expected = trainer.get_policy().get_weights()
    with trainer_class(config, TensorCartPole) as trainer:
        trainer.restore(path)
        trainer.train(), trainer.train()
        assert_same(trainer.get_policy().get_weights(), expected)


@pytest.mark.slow
def test_remote_workers_send_their_tensors_as_arrays(ray_cluster):
    config = {"num_workers": 1, "num_gpus_per_worker": 1, "_fake_gpus": True}
    config |= {"train_batch_size": 64, "observation_filter": "MeanStdFilter"}
    with PPOTrainer(config, tensor_envs.TensorCartPole) as trainer:
        assert trainer.train()["timesteps_total"] == 64
        assert trainer.workers.sample()[0].device is None
