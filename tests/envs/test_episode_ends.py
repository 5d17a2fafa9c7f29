import gym
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rollflow import ConfigError
from rollflow.core import memory
from rollflow.envs import CountingEnv
from rollflow.workers import EpisodeSummary
from tests.helpers import ZeroPolicy, assert_same, make_worker


def counting(mode, truncate, vector=SyncVectorEnv):
    """Three environments, with episodes of 1, 2 and 3 steps."""

    def one(index):
        return CountingEnv({"length": index + 1, "truncate": truncate})

    if mode is None:
        return lambda context: one(context.vector_index)
    makers = [lambda index=index: one(index) for index in range(3)]
    return lambda context: vector(makers, autoreset_mode=mode, copy=False)


def check_counting(worker, truncate, fragments=5):
    seen, episode_ids = [[], [], []], {}
    for _ in range(fragments):
        batch = worker.sample()
        assert (np.diff(batch["env_id"]) >= 0).all()
        for row in batch.rows():
            (episode, step), env = row["obs"], row["env_id"]
            assert row["new_obs"].tolist() == [episode, step + 1]
            assert row["rewards"] == row["infos"]["step"] == step + 1
            assert row["prev_rewards"] == step
            assert row["truncateds"] == (step == env and truncate)
            assert row["terminateds"] == (step == env and not truncate)
            assert episode_ids.setdefault(row["eps_id"], (env, episode)) == (env, episode)
            seen[env].append((episode, step))
    assert len(episode_ids) == len(set(episode_ids.values()))
    for env, steps in enumerate(seen):
        assert steps == [divmod(n, env + 1) for n in range(len(steps))]
    return sum(map(len, seen))


EXTRA = ["infos", "prev_rewards"]


@pytest.mark.parametrize("length", [1, 4, 7])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_no_row_spans_two_episodes(mode, truncate, length):
    worker = make_worker(counting(mode, truncate), ZeroPolicy, length, 3, extra_columns=EXTRA)
    rows = check_counting(worker, truncate)
    resets = sum(5 * length // (env + 2) for env in range(3))
    assert rows == 15 * length - (resets if mode is AutoresetMode.NEXT_STEP else 0)
    wanted = {EpisodeSummary(1, 1, 0), EpisodeSummary(3, 2, 1), EpisodeSummary(6, 3, 2)}
    assert set(worker.take_episodes().latest) == wanted


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_complete_episodes_gives_whole_ones_and_loses_none(mode):
    settings = {"batch_mode": "complete_episodes", "extra_columns": EXTRA}
    worker = make_worker(counting(mode, True), ZeroPolicy, 4, 3, **settings)
    check_counting(worker, truncate=True)
    batch = worker.sample()
    assert batch.count >= 12
    assert_same(batch["segment_end"], batch["dones"])
    assert all(part["obs"][0, 1] == 0 and part["dones"][-1] for part in batch.split_by_episode())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_asynchronous_vector_environment():
    creator = counting(AutoresetMode.SAME_STEP, True, AsyncVectorEnv)
    worker = make_worker(creator, ZeroPolicy, 4, 3, extra_columns=EXTRA)
    assert check_counting(worker, truncate=True) == 60
    worker.stop()


def test_a_second_vector_environment_does_not_change_the_firsts_mode():
    def make(mode):
        return gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": mode})

    first, _ = make(AutoresetMode.SAME_STEP), make(AutoresetMode.NEXT_STEP)
    batch = make_worker(lambda _: first, ZeroPolicy, 40).sample()
    assert batch.count == 80
    assert (np.abs(batch["new_obs"][batch["terminateds"], 2]) > 0.2).all()


def test_an_environment_that_ignores_the_reset_mask_is_refused():
    env = gymnasium.make_vec("CartPole-v1", 4)
    env.autoreset_mode = AutoresetMode.DISABLED
    with pytest.raises(ConfigError, match="ignores 'reset_mask'"):
        make_worker(lambda _: env, length=100, num_envs=4).sample()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_time_limit_bootstraps_from_the_real_last_observation(mode):
    worker = make_worker(counting(mode, True), length=8, num_envs=3, gamma=0.9)
    batch = worker.sample()
    last = batch.take(batch["truncateds"])
    values = worker.get_policy().compute_values(last["obs"] + [0, 1])
    np.testing.assert_allclose(last["value_targets"], last["rewards"] + 0.9 * values, rtol=1e-5)


class Reusing(CountingEnv):
    shared = np.zeros(2, np.float32)

    def _observe(self):
        self.shared[:] = super()._observe()
        return self.shared


def test_rows_do_not_change_when_environments_reuse_an_array():
    def sample(env):
        worker = make_worker(lambda c: env({"length": 2 + c.vector_index}), ZeroPolicy, 5)
        return [list(batch.rows()) for batch in [worker.sample(), worker.sample()]]

    assert_same(sample(Reusing), sample(CountingEnv))


class FourValues(gym.Env):
    """Gym 0.21's interface."""

    def __init__(self):
        self.env = gymnasium.make("CartPole-v1", max_episode_steps=15)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = gym.spaces.Discrete(2)
        self.next_seed = None

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        seed, self.next_seed = self.next_seed, None
        return self.env.reset(seed=seed)[0]

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        limit = {"TimeLimit.truncated": not terminated} if truncated else {}
        return obs, reward, terminated or truncated, limit


@pytest.mark.parametrize(
    ("env", "env_config"), [(FourValues, {}), ("gym/CartPole-v1", {"max_episode_steps": 15})]
)
def test_old_gym_gives_the_same_batches(env, env_config):
    new = make_worker("CartPole-v1", length=100, env_config={"max_episode_steps": 15}).sample()
    old = make_worker(env, length=100, env_config=env_config).sample()
    assert new["terminateds"].any() and (new["truncateds"] & ~new["terminateds"]).any()
    for column in ("obs", "new_obs", "actions", "terminateds", "dones", "value_targets"):
        np.testing.assert_allclose(old[column], new[column], atol=1e-5)


@pytest.mark.parametrize(
    "env", ["envpool/CartPole-v1", lambda c: gymnasium.make_vec("CartPole-v1", c.num_envs)]
)
def test_native_cartpoles_are_seeded_and_their_resets_are_dropped(env):
    batch, again = (make_worker(env, length=100, num_envs=4).sample() for _ in range(2))
    assert_same(dict(batch), dict(again))
    assert 400 - batch["dones"].sum() <= batch.count < 400
    assert (batch["rewards"] == 1).all()
    # A cart moves by its velocity each step, which no row across a reset would satisfy.
    moved = batch["obs"][:, 0] + 0.02 * batch["obs"][:, 1]
    np.testing.assert_allclose(batch["new_obs"][:, 0], moved, atol=1e-5)


def test_atari_keeps_its_last_frame_and_reports_the_real_score():
    limit = {"max_num_frames_per_episode": 1200}
    worker = make_worker("ALE/SpaceInvaders-v5", length=320, env_config=limit)
    batch = worker.sample()
    assert (batch["obs"].shape, batch["obs"].dtype) == ((640, 4, 84, 84), np.uint8)
    ends = np.flatnonzero(batch["dones"])
    assert len(ends) == 2
    assert_same(batch.next_obs_at(ends)[:, :3], batch["obs"][ends, 1:])
    assert batch["rewards"].max() == 1
    assert (
        sum(episode.reward for episode in worker.take_episodes().latest)
        > 2 * batch["rewards"].sum()
    )
    assert worker.learn_on_batch(batch[:32])["default_policy"]["learner_stats"]["kl"] < 1e-6


def test_infos_do_not_change_when_an_environment_reuses_them():
    class ReusingInfo(CountingEnv):
        info = {"step": np.zeros(1)}

        def _observe(self):
            self.info["step"][0] = self._step
            return super()._observe()

        def step(self, action):
            return *super().step(action)[:4], self.info

    batch = make_worker(ReusingInfo, ZeroPolicy, 4, 1, extra_columns=["infos"]).sample()
    assert [info["step"][0] for info in batch["infos"]] == [1, 2, 3, 1]


def test_an_episode_that_never_ends_is_not_waited_for_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(memory, "memory_limit", lambda: 3_000_000)
    settings = {"batch_mode": "complete_episodes", "env_config": {"length": 10**9}}
    with pytest.raises(ConfigError, match="unfinished episodes.*time limit"):
        make_worker(CountingEnv, ZeroPolicy, 1000, 1, **settings).sample()
    assert "has not ended in 10,000 steps" in caplog.text
