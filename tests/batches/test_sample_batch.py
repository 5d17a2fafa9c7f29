import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow import MultiAgentBatch, SampleBatch
from rollflow.batches import per_policy
from rollflow.testing import make_batch
from tests.helpers import assert_same


@st.composite
def batches(draw):
    """Row `i` observes `i`, and leads to `i + 1`, or to `-i` where its segment ends."""
    ends = np.array([*draw(st.lists(st.booleans(), max_size=20)), True])
    rows = np.arange(len(ends))

    def nested(x):
        return {"a": x, "b": (np.stack([x, x], 1),)}

    columns = {"obs": nested(rows), "segment_end": ends, "follows": np.where(ends, -rows, rows + 1)}
    return SampleBatch(columns, final_obs=nested(-rows[ends]))


def assert_next_obs_is_right(batch):
    goes_on = ~batch["segment_end"]
    assert not goes_on[-1:].any()
    assert_same(batch["obs"]["a"][1:][goes_on[:-1]], batch["follows"][goes_on])
    assert_same(batch["new_obs"]["a"], batch["follows"])
    assert_same(batch["new_obs"]["b"][0][:, 1], batch["follows"])


@given(batches(), st.slices(22))
def test_any_slice_has_the_right_rows_and_next_observations(batch, rows):
    part = batch[rows]
    assert_same(part["obs"]["a"], np.arange(batch.count)[rows])
    assert_next_obs_is_right(part)


@given(batches(), st.integers(0, 99))
def test_shuffling_keeps_rows_whole(batch, seed):
    shuffled = batch.copy().shuffle(seed)
    assert sorted(shuffled["obs"]["a"]) == batch["obs"]["a"].tolist()
    assert_same(shuffled["follows"], batch["follows"][shuffled["obs"]["a"]])
    assert_next_obs_is_right(shuffled)


@given(batches(), st.integers(1, 7), st.booleans())
def test_timeslices_join_up_again(batch, size, one_is_built):
    parts = batch.timeslices(size)
    assert [part.count for part in parts[:-1]] == [size] * (len(parts) - 1)
    if one_is_built:
        assert_next_obs_is_right(parts[0])
    joined = SampleBatch.concat_samples(parts)
    assert_same(joined["obs"], batch["obs"])
    assert_next_obs_is_right(joined)


@given(batches())
def test_a_batch_survives_compressing_and_pickling(batch):
    sent = pickle.loads(pickle.dumps(batch.copy().compress()))
    assert sent.count == batch.count
    assert_same(dict(sent.decompress_if_needed()), dict(batch))
    assert_next_obs_is_right(sent)


@given(batches())
def test_replacing_observations_does_not_spoil_the_next_ones(batch):
    batch["obs"] = np.zeros(batch.count)
    assert_same(batch["new_obs"]["a"], batch["follows"])


def test_compressing_saves_room():
    batch = SampleBatch(obs=np.zeros((10, 84, 84), np.uint8))
    assert batch.copy().compress().size_bytes() < batch.size_bytes() / 10


def test_a_copy_is_independent_and_a_shallow_one_shares_arrays():
    batch = SampleBatch(rewards=[1.0])
    deep, shallow = batch.copy(), batch.copy(shallow=True)
    batch["rewards"][0] = 5
    shallow["more"] = [1]
    assert (deep["rewards"][0], shallow["rewards"][0], "more" in batch) == (1, 5, False)


def test_episodes_split_by_id_or_else_by_dones():
    by_id = SampleBatch(eps_id=[7, 7, 3, 7]).split_by_episode()
    by_dones = SampleBatch(terminateds=[0, 1, 0, 0], truncateds=[0, 0, 1, 0]).split_by_episode()
    assert [len(part) for part in by_id] == [len(part) for part in by_dones] == [2, 1, 1]


def test_rows_are_dictionaries():
    batch = SampleBatch(obs={"x": [1, 2]}, rewards=[3, 4])
    assert list(batch.rows()) == [{"obs": {"x": 1}, "rewards": 3}, {"obs": {"x": 2}, "rewards": 4}]


def test_sequences_are_cut_by_slices_and_kept_whole_by_shuffling():
    batch = SampleBatch(seq_lens=[2, 3, 1], x=[10, 11, 20, 21, 22, 30])
    assert batch.count == 6
    assert batch[1:4]["seq_lens"].tolist() == [1, 2]
    for seed in range(5):
        shuffled = batch.copy().shuffle(seed)
        parts = np.split(shuffled["x"], np.cumsum(shuffled["seq_lens"])[:-1])
        assert sorted(part.tolist() for part in parts) == [[10, 11], [20, 21, 22], [30]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SampleBatch(a=[1], b=[1, 2]), "a has 1, b has 2"),
        (lambda: SampleBatch(a=[1]).update(b=[1, 2]), "'b' has 2 rows"),
        (lambda: SampleBatch(a=1), "one entry per row"),
        (lambda: SampleBatch(rewards=[1])["reward"], "Did you mean 'rewards'"),
        (lambda: SampleBatch(a=[1]).concat(SampleBatch(a=[1], b=[1])), "only some have.*'b'"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((ValueError, KeyError), match=message):
        misuse()


def test_many_agents_count_environment_and_agent_steps_apart():
    many = MultiAgentBatch({"a": SampleBatch(x=[1, 2]), "b": SampleBatch(x=[3])}, env_steps=2)
    joined = SampleBatch.concat_samples([many, SampleBatch(x=[9]), many])
    assert (joined.count, joined.agent_steps()) == (5, 7)
    rows = {name: batch["x"].tolist() for name, batch in per_policy(joined).items()}
    assert rows == {"a": [1, 2, 1, 2], "b": [3, 3], "default_policy": [9]}


@given(batches())
def test_adding_a_column_keeps_the_next_observations(batch):
    assert_next_obs_is_right(SampleBatch(batch, bonus=np.zeros(batch.count)))


def test_dones_follow_their_two_causes():
    batch = SampleBatch(terminateds=[False, False], truncateds=[False, True], dones=[False, True])
    batch["terminateds"] = [True, False]
    assert batch["dones"].tolist() == [True, True]


def test_two_made_batches_are_two_episodes():
    first, second = make_batch(3), make_batch(dones=[1, 0, 0])
    assert [len(part) for part in first.concat(second).split_by_episode()] == [3, 1, 2]
    assert len(set(first.concat(second)["eps_id"])) == 3
    assert len(first.concat(first).split_by_episode()) == 2


def test_what_a_batch_inherits_from_dict_keeps_it_whole():
    def lazy():
        return SampleBatch(obs=[0, 1], segment_end=[False, True], final_obs=np.array([2]))

    batch = lazy()
    for add in (batch.__ior__, batch.__or__, lambda columns: batch.setdefault("x", columns["x"])):
        with pytest.raises(ValueError, match="has 3 rows"):
            add({"x": [1, 2, 3]})
    assert (batch | {"x": [1, 2]})["new_obs"].tolist() == [1, 2]
    assert batch.pop("new_obs").tolist() == [1, 2]
    assert "new_obs" not in batch
    del (batch := lazy())["obs"]
    assert batch["new_obs"].tolist() == [1, 2]
    (batch := lazy()).clear()
    assert "new_obs" not in batch


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("rows", [[2], [2, 0], [0, 1]])
def test_next_observations_are_those_of_the_rows_in_any_integer_type(rows, dtype):
    columns = {"obs": np.arange(3.0), SampleBatch.SEGMENT_END: np.array([False, False, True])}
    batch = SampleBatch(columns, final_obs=np.array([3.0]))
    assert batch.next_obs_at(np.array(rows, dtype)).tolist() == [row + 1 for row in rows]


def test_a_made_batch_has_several_episodes_that_end_as_asked():
    endings = ["truncated", "cut", "terminated"]
    batch = make_batch(episodes=[2, 1, 2], endings=endings, rewards=np.arange(5.0))
    assert batch["obs"].ravel().tolist() == [0, 1, 0, 0, 1]
    assert batch["new_obs"].ravel().tolist() == [1, 2, 1, 1, 2]
    assert [np.flatnonzero(batch[name]).tolist() for name in ("truncateds", "terminateds")] == [
        [1],
        [4],
    ]
    assert [part["rewards"].tolist() for part in batch.split_by_episode()] == [[0, 1], [2], [3, 4]]
    with pytest.raises(ValueError, match="3 rows, but the columns 2"):
        make_batch(episodes=[3], rewards=[1, 2])
