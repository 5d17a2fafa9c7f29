"""Environments as Gymnasium, PettingZoo and ale-py define them."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from pettingzoo.utils import BaseParallelWrapper, conversions

from rollflow import ConfigError, NonFiniteError, PolicySpec
from rollflow.envs import CountingEnv, EnvContext, WithActionMask
from rollflow.envs.creation import env_creator_for, is_atari
from rollflow.policies import PPOPolicy, RandomPolicy
from rollflow.workers import RolloutWorker
from tests.envs.test_many_agents_envs import MaskInInfo, turn_based_relay
from tests.helpers import ZeroPolicy, assert_same, make_worker, run_python
from tests.many_agents import CLOCK, Relay, clock, simple_spread, tic_tac_toe, worker_for

MODES = ["NextStep", "SameStep", "Disabled"]


class Informative(CountingEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"start": 1}

    def step(self, action):
        *rest, info = super().step(action)
        step = info["step"]
        return *rest, {"final_score": step, "_own": step, 7: step, "stock": {0: step}}


def infos_of(env):
    batch = make_worker(env, ZeroPolicy, 8, extra_columns=["infos"]).sample()
    return batch["infos"][batch["env_id"] == 1][:5].tolist()


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_environments_infos_are_its_members(mode):
    vector = infos_of(lambda _: SyncVectorEnv([Informative] * 2, autoreset_mode=mode))
    assert vector == infos_of(Informative)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("as_list", [False, True])
def test_what_a_vector_wrapper_adds_to_an_info_arrives(mode, as_list):
    def make(_):
        env = RecordEpisodeStatistics(SyncVectorEnv([CountingEnv] * 2, autoreset_mode=mode))
        return DictInfoToList(env) if as_list else env

    infos = infos_of(make)
    assert [info["step"] for info in infos] == [1, 2, 3, 1, 2]
    assert [len(info) for info in infos] == [1, 1, 2, 1, 1]
    assert infos[2]["episode"]["r"] == 6


def test_an_episodes_last_info_has_nothing_of_the_next_ones_first():
    def make(_):
        return RecordEpisodeStatistics(SyncVectorEnv([Informative] * 2, autoreset_mode="SameStep"))

    assert infos_of(make)[2].keys() == {"final_score", "_own", 7, "stock", "episode"}


class Masked(CountingEnv):
    def __init__(self, mask):
        super().__init__()
        self.info = {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info


class MaskedRelay(Relay):
    def __init__(self, mask):
        super().__init__()
        self.infos = {agent: {"action_mask": mask} for agent in "ab"}

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], self.infos

    def step(self, actions):
        return *super().step(actions)[:4], self.infos


@pytest.mark.parametrize(
    "mask",
    [[0, 1], np.array([False, True]), np.array([0, 0.5]), np.array([0, 256]), ([0], np.ones(1))],
)
def test_a_mask_of_any_type_allows_its_positive_entries(mask):
    def single(_=None):
        return WithActionMask(Masked(mask))

    batches = [
        make_worker(single).sample(),
        make_worker(lambda _: SyncVectorEnv([single] * 2, autoreset_mode="SameStep")).sample(),
        worker_for(MaskedRelay, 30, env_config={"mask": mask}).sample()["b"],
    ]
    for batch in batches:
        assert (batch["actions"] == 1).all()
        assert (batch["new_obs"]["action_mask"] == [0, 1]).all()


def test_masks_that_cannot_be_read_are_refused():
    with pytest.raises(NonFiniteError, match="action_mask"):
        WithActionMask(Masked([np.nan, 1])).reset()
    with pytest.raises(ConfigError, match="Wrap each member"):
        WithActionMask(SyncVectorEnv([CountingEnv]))


def test_a_mask_in_the_info_fits_a_space_with_pettingzoos_keys():
    space = spaces.Dict(observation=CLOCK, action_mask=spaces.Box(0, 1, (2,), np.int8))
    worker = RolloutWorker(
        env_creator=MaskInInfo,
        policy_spec={"default_policy": PolicySpec(PPOPolicy, space)},
        rollout_fragment_length=5,
    )
    obs = worker.sample()["default_policy"]["obs"]
    assert obs["observation"][:, 0].tolist() == [0, 2, 4, 1, 3]
    assert obs["action_mask"][:, 1].tolist() == [1, 1, 1, 0, 0]


def rock_paper_scissors(env_config):
    return pettingzoo.make("aec", "classic/rps-v2", max_cycles=3)


def assert_same_rows(env, other, length):
    ours, theirs = (
        worker_for(e, length, ids=None).sample()["default_policy"] for e in (env, other)
    )
    assert_same(dict(theirs), dict(ours))
    going_on = np.flatnonzero(~ours["terminateds"])
    assert_same(theirs.next_obs_at(going_on), ours.next_obs_at(going_on))


@pytest.mark.parametrize("wrap", [lambda env: env, BaseParallelWrapper])
@pytest.mark.parametrize("aec", [tic_tac_toe, rock_paper_scissors, turn_based_relay])
def test_turns_made_parallel_give_one_row_a_move(aec, wrap):
    assert_same_rows(aec, lambda _: wrap(conversions.turn_based_aec_to_parallel(aec({}))), 30)


def test_turns_made_parallel_and_turned_back_are_refused():
    def make(_):
        return conversions.parallel_to_aec(conversions.turn_based_aec_to_parallel(tic_tac_toe({})))

    with pytest.raises(ConfigError, match="actions that it ignores"):
        worker_for(make, 5, ids=None)


def test_a_parallel_environment_made_aec_gives_the_same_rows():
    def rows(env, length):
        worker = worker_for(env, length, ZeroPolicy, ids=None, env_config={"max_cycles": 4})
        return worker.sample()["default_policy"]

    ours = rows(simple_spread, 8)
    theirs = rows(lambda config: conversions.parallel_to_aec_wrapper(simple_spread(config)), 24)
    for name in ("obs", "new_obs", "rewards", "truncateds", "agent_index"):
        assert_same(theirs[name], ours[name])


class EarlyExit(pettingzoo.ParallelEnv):
    """a ends after one step, and is paid 10 with b after the third."""

    possible_agents, metadata, render_mode = ["a", "b"], {}, None

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return dict.fromkeys("ab", clock(0)), {"a": {}, "b": {}}

    def step(self, actions):
        self.time += 1
        present, over = self.agents, self.time == 3
        self.agents = [] if over else ["b"]
        rewards = dict.fromkeys("ab", 10) if over else dict.fromkeys(present, 1)
        ended = {agent: agent not in self.agents for agent in present}
        obs, never = dict.fromkeys(present, clock(self.time)), dict.fromkeys(present, False)
        return obs, rewards, ended, never, {agent: {} for agent in present}


@pytest.mark.parametrize("convert", [lambda env: env, conversions.parallel_to_aec])
def test_a_retired_pettingzoo_agent_gets_its_late_reward(convert):
    batch = worker_for(lambda _: convert(EarlyExit()), 12, ZeroPolicy).sample()
    episodes = batch["b"].count // 3
    assert batch["a"]["rewards"].tolist() == [11] * episodes
    assert batch["b"]["rewards"].tolist() == [1, 1, 10] * episodes


@pytest.mark.parametrize(
    ("name", "skips"),
    [
        ("SpaceInvadersNoFrameskip-v4", {4}),
        ("SpaceInvaders-v4", {2, 3, 4}),
        ("ale_py:ALE/SpaceInvaders-v5", {4}),
    ],
)
def test_every_atari_id_gets_the_usual_preprocessing(name, skips):
    config = {"env_config": {"max_num_frames_per_episode": 1000}, "extra_columns": ["infos"]}
    worker = make_worker(name, RandomPolicy, 360, 1, **config)
    batch = worker.sample()
    assert (batch["obs"].shape, batch["obs"].dtype) == ((360, 4, 84, 84), np.uint8)
    assert_same(batch["new_obs"][:, :3], batch["obs"][:, 1:])
    assert set(np.diff([info["episode_frame_number"] for info in batch["infos"][:100]])) == skips
    assert batch["rewards"].max() == 1
    [episode] = worker.take_episodes().latest
    assert episode.reward >= 5 * batch["rewards"][: episode.length].sum() > 0


@pytest.mark.parametrize("name", ["PongNoFrameskip-v0", "PongNoFrameskip-v4", "Pong-v0", "Pong-v4"])
def test_a_classic_id_keeps_its_own_sticky_actions(name, monkeypatch):
    import ale_py

    real, asked = ale_py.ALEVectorInterface, []
    monkeypatch.setattr(
        ale_py, "ALEVectorInterface", lambda **given: asked.append(given) or real(**given)
    )
    env_creator_for(name)(EnvContext()).close()
    assert asked[0]["repeat_action_probability"] == (0.25 if name.endswith("v0") else 0)


def test_classic_ids_are_known_before_ale_py_is_imported():
    assert run_python("""
        import sys
        from rollflow.envs.creation import is_atari
        print(is_atari("Humanoid-v4"), "ale_py" in sys.modules, is_atari("Pong-v4"), end="")
    """) == "False False True"  # fmt: skip


def test_a_users_own_id_for_an_atari_game_is_left_alone(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "RamPong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong", "obs_type": "ram"}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert not is_atari(spec.id)
