import json
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rollflow import Callbacks, ConfigError
from rollflow.algorithms import PPOTrainer
from rollflow.cli.commands import app
from rollflow.envs import CountingEnv
from rollflow.sampling import env_statistics
from rollflow.training import evaluation
from tests.many_agents import Relay, Visitors, by_name

SMALL = {"seed": 0, "compile": False, "train_batch_size": 64, "num_sgd_iter": 1}
SEEN = Counter()


class Watched(CountingEnv):
    def reset(self, **options):
        SEEN["resets"] += 1
        return super().reset(**options)

    def step(self, action):
        SEEN["steps"] += 1
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


class WatchedRelay(Relay):
    def reset(self, **options):
        SEEN["resets"] += 1
        return super().reset(**options)

    def step(self, actions):
        SEEN["steps"] += 1
        return super().step(actions)


class Watching(Callbacks):
    def on_episode_start(self):
        SEEN["started"] += 1

    def on_episode_step(self):
        SEEN["stepped"] += 1

    def on_episode_end(self, *, episode):
        SEEN["ended"] += 1
        episode.custom_metrics["truncated"] = episode.truncated


def evaluated(env, episodes, **config):
    with PPOTrainer(SMALL | {"callbacks": Watching} | config, env) as trainer:
        SEEN.clear()
        return trainer.evaluate(episodes)["evaluation"]


@pytest.mark.parametrize(("env", "length"), [(Watched, 3), (WatchedRelay, 5)])
def test_three_episodes_are_three_to_the_environment_and_the_callbacks(env, length):
    result = evaluated(env, 3)
    assert (result["episodes_this_iter"], result["episodes_cut_short"]) == (3, 0)
    per_episode = dict.fromkeys(("resets", "started", "ended"), 3)
    assert per_episode | dict.fromkeys(("steps", "stepped"), 3 * length) == SEEN


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 14), min_size=1, max_size=4),
    episodes=st.integers(1, 9),
    mode=st.sampled_from(AutoresetMode),
)
def test_a_vector_environment_plays_fixed_shares_up_to_the_limit(lengths, episodes, mode):
    def make(_):
        makers = [lambda n=n: Watched({"length": n}) for n in lengths]
        return SyncVectorEnv(makers, autoreset_mode=mode)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "LONGEST_EPISODE", 10)
        result = evaluated(make, episodes)
    whole = [lengths[number % len(lengths)] for number in range(episodes)]
    played = np.minimum(whole, 10)
    assert result["episode_reward_mean"] == result["episode_len_mean"] == played.mean()
    assert result["episodes_cut_short"] == sum(length > 10 for length in whole)
    assert SEEN["started"] == SEEN["ended"] == result["episodes_this_iter"] == episodes
    assert SEEN["steps"] == SEEN["stepped"] == played.sum()


def test_episodes_that_are_cut_short_count_with_what_they_earned(monkeypatch):
    class MostlyEndless(Watched):
        def reset(self, **options):
            self._length = 1 if self._episode == 6 else 10**9
            return super().reset(**options)

    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 500)
    result = evaluated(MostlyEndless, 8)
    assert result["episode_reward_mean"] == (7 * 500 + 1) / 8
    assert (result["episodes_this_iter"], result["episodes_cut_short"]) == (8, 7)
    assert result["custom_metrics"]["truncated_mean"] == 7 / 8


def test_many_agents_are_cut_short_and_credited_by_policy(monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 7)
    multiagent = {"policies": ["a", "b"], "policy_mapping_fn": by_name}
    result = evaluated(Relay, 2, env_config={"length": 50}, multiagent=multiagent)
    assert (result["episode_reward_mean"], result["episodes_cut_short"]) == (14, 2)
    assert result["policy_reward_mean"] == {"a": 7, "b": 7}


def test_agents_that_come_and_go_score_as_in_training():
    with PPOTrainer(SMALL, Visitors) as trainer:
        trained, result = trainer.train(), trainer.evaluate(2)["evaluation"]
    assert result["policy_reward_mean"] == pytest.approx(trained["policy_reward_mean"])


class Level(gymnasium.Env):
    """Shows 90 and 110 in turn, and starts with 110."""

    observation_space = gymnasium.spaces.Box(0, 200, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([110]), {}

    def step(self, action):
        self.time += 1
        return np.float32([90 if self.time % 2 else 110]), 1.0, self.time == 3, False, {}


class Unsaved(Level, gymnasium.utils.EzPickle):
    pass


def single(_):
    return wrappers.NormalizeObservation(Level())


def unsaved(_):
    return wrappers.NormalizeObservation(Unsaved())


def around_a_vector(_):
    return wrappers.vector.NormalizeObservation(SyncVectorEnv([Level] * 2))


def inside_a_vector(_):
    return SyncVectorEnv([lambda: single({})] * 2)


def in_other_processes(_):
    return AsyncVectorEnv([lambda: single({})] * 2)


class FirstSight(Callbacks):
    def on_episode_start(self, *, episode):
        episode.custom_metrics["first"] = float(episode.last_obs[0])


@pytest.mark.parametrize(
    ("env", "num_workers"),
    [(single, 0), (around_a_vector, 0), (inside_a_vector, 0), (in_other_processes, 0), (single, 1)],
)
def test_evaluation_uses_the_wrapper_statistics_of_training_frozen(env, num_workers, request):
    if num_workers:
        request.getfixturevalue("ray_cluster")
    config = SMALL | {"callbacks": FirstSight, "num_workers": num_workers, "train_batch_size": 256}
    with PPOTrainer(config, env) as trainer:
        assert trainer.evaluate(1)["evaluation"]["episodes_this_iter"] == 1
        trainer.train()
        before = repr(trainer.workers.foreach_worker(lambda worker: worker.env_statistics()))
        first = trainer.evaluate(6)["evaluation"]["custom_metrics"]
        assert repr(trainer.workers.foreach_worker(lambda w: w.env_statistics())) == before
    assert first["first_min"] == first["first_max"] == pytest.approx(1, abs=0.05)


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=5), min_size=1, max_size=4))
def test_pooled_statistics_are_those_of_all_observations(parts):
    each = [{"w": {"mean": np.mean(p), "var": np.var(p), "count": len(p)}} for p in parts]
    pooled, everything = env_statistics.pooled(each)["w"], np.concatenate(parts)
    assert (pooled["mean"], pooled["var"]) == pytest.approx((everything.mean(), everything.var()))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_checkpoint_keeps_the_statistics_and_is_not_exported_without_them(tmp_path):
    config = SMALL | {"callbacks": FirstSight, "train_batch_size": 256}
    with PPOTrainer(config, unsaved) as trainer:
        trainer.train()
        trainer.save(tmp_path)
        expected = trainer.evaluate(2)["evaluation"]["custom_metrics"]
        with pytest.raises(ConfigError, match="NormalizeObservation"):
            trainer.export_model("onnx", tmp_path)
    assert json.loads(command("evaluate", tmp_path).stdout)["custom_metrics"] == expected
    refused = command("export", tmp_path)
    assert (refused.exit_code, "NormalizeObservation" in refused.stderr) == (2, True)
    with PPOTrainer(config, unsaved) as trainer:
        trainer.restore(tmp_path)
        assert trainer.evaluate(2)["evaluation"]["custom_metrics"] == pytest.approx(expected)


def test_a_wrapper_that_training_never_had_is_refused(tmp_path):
    with PPOTrainer(SMALL, Level) as trainer:
        trainer.train()
        trainer.save(tmp_path)
    refused = command("evaluate", tmp_path, "--env", f"{__name__}:single")
    assert (refused.exit_code, "NormalizeObservation.obs_rms" in refused.stderr) == (2, True)
