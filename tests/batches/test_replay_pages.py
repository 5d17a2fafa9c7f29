"""Replay rows are saved page by page, and survive a change in the number of shards."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import SampleBatch
from rollflow.algorithms import ApexTrainer, DQNTrainer
from rollflow.batches import MultiAgentReplayBuffer
from rollflow.batches.replay import buffer as buffer_module
from rollflow.batches.replay.shards import paged_state, restore_shards
from rollflow.execution import Replay, StandardMetricsReporting
from rollflow.testing import make_batch
from tests.helpers import assert_same

P = "default_policy"


def episode(first, length, is_over=True):
    """Observations are stacks of two frames, and a row's reward is its number."""
    frames = np.arange(first, first + length + 2.0)
    obs = np.stack([frames[:-1], frames[1:]], 1)[:, :, None].repeat(3, 2)
    ends = (np.arange(length) == length - 1) & is_over
    columns = {"rewards": frames[:length], "dones": ends, "eps_id": np.full(length, first)}
    return make_batch(obs=obs[:-1], new_obs=obs[1:], priorities=frames[:length] % 5 + 1, **columns)


def shards(count, capacity, **settings):
    settings |= {"learning_starts": 0, "replay_batch_size": 8, "n_step": 2, "gamma": 1}
    return [MultiAgentReplayBuffer(count, capacity=capacity, **settings) for _ in range(count)]


def rows_in(buffers):
    pages = [page for buffer in buffers for page in buffer.get_state()["policies"].values()]
    return sorted(
        pair
        for rows, chooser in pages
        for pair in zip(rows["columns"]["rewards"], chooser["priorities"], strict=True)
    )


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=4),
    st.integers(1, 4),
    st.sampled_from([12, 36, 240]),
    st.booleans(),
)
def test_every_row_that_fits_survives_any_change_of_shards(lengths, count, capacity, by_episode):
    old, first = shards(len(lengths), 36 * len(lengths), prioritize_episodes=by_episode), 0
    for buffer, own in zip(old, lengths, strict=True):
        for length in own:
            buffer.add_batch(episode(first := first + 100, length))
    new = shards(count, capacity, prioritize_episodes=by_episode)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffer_module, "_BYTES_PER_PAGE", (500, 500))
        restore_shards([paged_state(b.call) for b in old], [b.call for b in new])
    before, after = rows_in(old), rows_in(new)
    assert set(after) <= set(before) and len(set(after)) == len(after)
    assert len(after) == min(len(before), capacity)
    for drawn in (batch[P] for buffer in new if (batch := buffer.replay())):
        number, steps = drawn["obs"][:, 0, 0], drawn["n_steps"]
        assert_same(drawn["rewards"], np.where(steps == 2, 2 * number + 1, number))
        assert_same(drawn["new_obs"], drawn["obs"] + steps[:, None, None])


@pytest.mark.parametrize("by_episode", [False, True])
def test_a_buffer_restored_from_many_pages_goes_on_exactly(by_episode, monkeypatch):
    monkeypatch.setattr(buffer_module, "_BYTES_PER_PAGE", (900, 900))
    [old], [new] = (shards(1, 50, prioritize_episodes=by_episode) for _ in range(2))
    for number in range(10):
        old.add_batch(episode(100 * number, 7, is_over=number < 9))
    state = paged_state(old.call)
    assert len(list(state["pages"][P])) > 5
    new.set_state(state)
    rest = episode(907, 4) | {"eps_id": np.full(4, 900)}
    for batch in (rest, *(episode(2000 + 100 * number, 6) for number in range(10))):
        for buffer in (old, new):
            buffer.add_batch(batch)
        assert_same(dict(old.replay()[P]), dict(new.replay()[P]))


@pytest.mark.slow
def test_saving_and_restoring_take_less_than_half_the_buffers_size(tmp_path):
    buffer = MultiAgentReplayBuffer(capacity=20_000)

    def plan(workers, config):
        return StandardMetricsReporting(Replay(local_buffer=buffer), workers, config)

    with DQNTrainer.with_updates(execution_plan=plan)({"env": "CartPole-v1"}) as trainer:
        tracemalloc.start()
        rng = np.random.default_rng(0)
        for _ in range(20):
            obs = rng.random((1001, 256))
            buffer.add_batch(SampleBatch(obs=obs[:-1], new_obs=obs[1:], rewards=obs[1:, 0]))
        for act in (trainer.save, trainer.restore):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            act(tmp_path)
            assert tracemalloc.get_traced_memory()[1] - before < buffer.stats()["bytes"] / 2
        tracemalloc.stop()
    assert len(buffer) == 20_000


@pytest.mark.slow
def test_apex_keeps_its_rows_in_fewer_shards(tmp_path, ray_cluster):
    config = {"env": "CartPole-v1", "num_workers": 0, "learning_starts": 64, "buffer_size": 10_000}
    config |= {
        "timesteps_per_iteration": 1500,
        "min_time_s_per_reporting": 0,
        "training_intensity": 0.1,
    }

    def sizes(trainer):
        held = [shard["held"] for shard in trainer.plan.get_state()["stages"]["Replay"]]
        return [own[P][1] - own[P][0] for own in held]

    with ApexTrainer(config | {"num_replay_buffer_shards": 2}) as trainer:
        trainer.train()
        before, saved = sizes(trainer), trainer.save(tmp_path)
    with ApexTrainer(config | {"num_replay_buffer_shards": 1}) as trainer:
        trainer.restore(saved)
        assert len(before) == 2 and sizes(trainer) == [sum(before)]
        trainer.train()
