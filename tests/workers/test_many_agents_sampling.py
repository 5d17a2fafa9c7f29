import gc
import sys

import numpy as np
import pytest

from rollflow import Callbacks, ConfigError, MultiAgentBatch
from rollflow.policies import PPOPolicy
from tests.helpers import ZeroPolicy, assert_same, flat
from tests.many_agents import Relay, Unlike, Visitors, worker_for


@pytest.mark.parametrize("length", [1, 2, 3, 30])
def test_each_reward_is_credited_once_wherever_fragments_end(length):
    extras = ["infos", "prev_rewards", "prev_actions"]
    worker = worker_for(Relay, length, extra_columns=extras)
    batch = MultiAgentBatch.concat_samples([worker.sample() for _ in range(30 // length)])
    a, b = batch["a"], batch["b"]
    assert (batch.count, batch.agent_steps()) == (30, 30)
    assert a["rewards"].tolist() == [2, 2, 1] * 6
    assert b["rewards"].tolist() == [3, 2] * 6  # The first includes what it earned before moving.
    assert a["obs"][:, 0].tolist() == [0, 2, 4] * 6
    assert a["new_obs"][:, 0].tolist() == [info["time"] for info in a["infos"]] == [2, 4, 5] * 6
    assert b["new_obs"][:, 0].tolist() == [3, 5] * 6
    assert b["terminateds"].tolist() == [False, True] * 6
    assert b["prev_rewards"].tolist() == [0, 3] * 6
    assert_same(b["prev_actions"][1::2], b["actions"][::2])
    assert len(set(b["eps_id"])) == 6 and set(b["agent_index"]) == {1}
    assert [episode.reward for episode in worker.take_episodes().latest] == [10] * 6


@pytest.mark.parametrize("truncate", [False, True])
def test_only_a_truncated_agent_bootstraps_and_from_its_last_observation(truncate):
    worker = worker_for(Relay, 5, env_config={"truncate": truncate}, gamma=0.5)
    [last_value] = worker.get_policy("b").compute_values(np.array([[5]], np.float32))
    target = worker.sample()["b"]["value_targets"][-1]
    assert target == pytest.approx(2 + 0.5 * last_value * truncate, abs=1e-5)


def test_a_carried_row_keeps_the_extras_of_the_weights_that_chose_it():
    worker = worker_for(Relay, 2)
    policy = worker.get_policy("b")
    assert "b" not in worker.sample()
    version, value = policy.weights_version, policy.compute_values(np.ones((1, 1), np.float32))
    policy.set_weights({name: w + 1 for name, w in policy.get_weights().items()})
    rows = worker.sample()["b"]
    assert rows["weights_version"].tolist() == [version]
    np.testing.assert_allclose(rows["vf_preds"], value, rtol=1e-5)


def test_each_policy_is_called_once_a_step():
    calls = []

    class Counted(ZeroPolicy):
        def compute_actions(self, obs, state=None, explore=True):
            calls.append(len(obs))
            return super().compute_actions(obs)

    worker_for(Visitors, 3, Counted, ids=None, num_envs=4).sample()
    assert calls == [4, 8, 8]


def test_complete_episodes_are_whole_segments():
    def uneven(config):
        return Relay(5 + 2 * config.vector_index)

    worker = worker_for(uneven, 2, num_envs=2, batch_mode="complete_episodes")
    for _ in range(6):
        batch = worker.sample()
        assert batch.count == batch.agent_steps() >= 4
        assert batch["a"]["rewards"].sum() == batch["b"]["rewards"].sum() == batch.count
        assert_same(batch["a"]["segment_end"], batch["a"]["dones"])


def test_rewards_are_clipped_and_normalisers_are_each_policys_own():
    worker = worker_for(Relay, 5, clip_rewards=1.5, observation_filter="MeanStdFilter")
    assert worker.sample()["a"]["rewards"].tolist() == [1.5, 1.5, 1]
    assert {n: float(m["obs"].rows) for n, (m, _) in worker.take_statistics().items()} == {
        "a": 3,
        "b": 2,
    }
    worker = worker_for(Relay, 5, normalize_rewards=True, gamma=0.5)
    np.testing.assert_allclose(worker.sample()["b"]["rewards"], np.array([3, 2]) / np.std([3, 3.5]))


def test_postprocessing_and_callbacks_see_the_other_agents():
    seen = []

    class Nosy(PPOPolicy):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            [(policy, rows)] = other_agent_batches.values()
            assert policy is not self and "others" not in rows
            batch["others"] = np.full(batch.count, rows.count)
            return batch

    class Watching(Callbacks):
        def on_episode_end(self, *, episode):
            episode.custom_metrics["b"] = episode.agent_rewards["b", episode.policy_for("b")]
            seen.append((episode.length, episode.last_info_for("a"), episode.get_agents()))

        def on_postprocess_trajectory(self, *, agent_id, policy_id, original_batches):
            seen.append((agent_id, policy_id, len(original_batches)))

    worker = worker_for(Relay, 5, Nosy, callbacks=Watching)
    batch = worker.sample()
    assert (batch["a"]["others"].tolist(), batch["b"]["others"].tolist()) == ([2] * 3, [3] * 2)
    assert seen == [(5, {"time": 5}, ["a", "b"]), ("a", "a", 2), ("b", "b", 2)]
    assert worker.take_episodes().latest[0].custom_metrics == {"b": 5}


@pytest.mark.parametrize(
    "mapping",
    [
        lambda agent_id: agent_id,
        lambda agent_id, episode, **kwargs: agent_id[episode.env_index],
        lambda agent_id, episode, worker, **kwargs: agent_id[worker.worker_index],
        lambda agent_id, *, worker: agent_id[worker.worker_index],
        lambda agent_id, *args, **kwargs: agent_id,
        {"a": "a", "b": "b"}.get,
        "tests.many_agents:by_name",
    ],
)
def test_a_mapping_gets_the_arguments_it_names(mapping):
    assert worker_for(Relay, 5, ZeroPolicy, mapping=mapping).sample()["b"].count == 2


def test_the_mapping_is_asked_once_per_agent_and_episode():
    asked = []

    def mapping(agent_id, episode):
        asked.append((agent_id, episode.episode_id))
        return agent_id

    worker = worker_for(Relay, 3, ZeroPolicy, mapping=mapping, num_envs=2)
    for _ in range(4):
        worker.sample()
    assert len(asked) == len(set(asked)) == 12


def test_an_unknown_policy_names_the_agent_and_the_known_ones():
    with pytest.raises(ConfigError, match="agent 'a' to the unknown policy 'c'.* 'a', 'b'"):
        worker_for(Relay, 5, mapping=lambda agent_id: "c").sample()


def test_policies_start_from_different_weights():
    weights = worker_for(Relay, 5).get_weights()
    assert not np.array_equal(flat(weights["a"]), flat(weights["b"]))


def test_a_revived_worker_starts_new_episodes():
    worker = worker_for(Unlike, 3)
    first = worker.sample()["b"]
    worker.reinitialize(1, None)
    second = worker.sample()["b"]
    assert second["eps_id"][0] != first["eps_id"][0]
    assert not np.array_equal(second["obs"], first["obs"])


@pytest.mark.parametrize(
    ("episode_length", "steps"),
    [(2, 6_000), (10**9, 6_000), pytest.param(2, 200_000, marks=pytest.mark.slow)],
)
def test_memory_is_flat_though_every_agent_is_new(episode_length, steps):
    worker = worker_for(
        Visitors, 100, ZeroPolicy, ids=None, num_envs=2, env_config={"length": episode_length}
    )

    def blocks_after(steps):
        for _ in range(steps // 200):
            worker.sample()
            worker.take_episodes()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(3000)
    assert blocks_after(steps) - before < 2500
