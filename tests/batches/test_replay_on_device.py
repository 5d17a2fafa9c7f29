"""A buffer that is given batches of tensors replays what one that is given arrays does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollflow.batches import DEFAULT_POLICY_ID as P
from rollflow.batches import MultiAgentReplayBuffer, SampleBatch
from rollflow.envs import CountingEnv
from tests.helpers import ZeroPolicy, make_worker


def fragments(count, length):
    config = {"length": 5, "truncate": length % 2 == 1}
    worker = make_worker(CountingEnv, ZeroPolicy, length, env_config=config)
    return [worker.sample() for _ in range(count)]


def as_tensors(batch):
    return SampleBatch({name: torch.tensor(batch[name]) for name in [*batch, "new_obs"]})


def replay_both(ours, known, rng):
    batch, expected = ours.replay()[P], known.replay()[P]
    assert batch.keys() == expected.keys()
    for name, column in batch.to_numpy().items():
        np.testing.assert_allclose(column, expected[name], 1e-6, err_msg=name)
    errors = rng.normal(size=50)[expected["batch_indexes"] % 50]
    ours.update_priorities({P: (batch["batch_indexes"], torch.tensor(errors))})
    known.update_priorities({P: (expected["batch_indexes"], errors)})
    return batch


@settings(max_examples=40)
@given(
    capacity=st.integers(8, 40),
    length=st.integers(1, 4),
    n_step=st.integers(1, 4),
    alpha=st.sampled_from([0, 0.6]),
    arrays_first=st.integers(0, 5),
    restore_at=st.integers(0, 9),
)
def test_it_draws_the_same_rows_across_a_move_and_a_restore(
    capacity, length, n_step, alpha, arrays_first, restore_at
):
    def make():
        return MultiAgentReplayBuffer(1, 0, capacity, 16, alpha, n_step=n_step, gamma=0.9, seed=0)

    ours, known, rng = make(), make(), np.random.default_rng(0)
    for number, fragment in enumerate(fragments(10, length)):
        ours.add_batch(fragment if number < arrays_first else as_tensors(fragment))
        known.add_batch(fragment)
        assert (replay_both(ours, known, rng).device is None) == (number < arrays_first)
        if number == restore_at:
            state, ours = ours.get_state(), make()
            ours.set_state(state)
            replay_both(ours, known, rng)


def test_replay_by_episodes_copies_to_the_host_with_one_notice(said):
    buffer = MultiAgentReplayBuffer(learning_starts=0, prioritize_episodes=True)
    for fragment in fragments(2, 4):
        buffer.add_batch(as_tensors(fragment))
    assert buffer.replay()[P].device is None
    assert len(said) == 1


def test_a_column_that_changes_its_shape_is_refused():
    buffer, [first, second] = MultiAgentReplayBuffer(), map(as_tensors, fragments(2, 4))
    buffer.add_batch(first)
    second["rewards"] = second["rewards"][:, None]
    with pytest.raises(ValueError, match=r"float32\[1\] does not fit"):
        buffer.add_batch(second)
    assert len(buffer) == first.count
