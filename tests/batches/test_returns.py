import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow.batches import SampleBatch, compute_advantages, discounted_sums

rates = st.sampled_from([0.0, 0.5, 0.95, 1.0])


@st.composite
def batches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    rows, chance = draw(st.integers(1, 150)), draw(st.sampled_from([0, 0.05, 0.5]))
    terminateds, truncateds, cut = rng.random((3, rows)) < chance
    ends = terminateds | truncateds | cut
    ends[-1] = True
    rewards, values, after = rng.normal(size=(3, rows))
    return SampleBatch(
        rewards=rewards,
        vf_preds=values,
        next_vf_preds=np.where(ends, after, np.roll(values, -1)),
        terminateds=terminateds,
        truncateds=truncateds,
        segment_end=ends,
    )


def lambda_returns(batch, gamma, lambda_):
    """The recursion for λ-returns, which is another route to GAE's targets."""
    targets = []
    for row in reversed(list(batch.rows())):
        after = 0 if row["terminateds"] else row["next_vf_preds"]
        if not row["segment_end"]:
            after = (1 - lambda_) * after + lambda_ * targets[0]
        targets.insert(0, row["rewards"] + gamma * after)
    return np.array(targets)


@given(batches(), rates, rates)
def test_gae_equals_lambda_returns(batch, gamma, lambda_):
    advantages, targets = compute_advantages(batch, gamma, lambda_)
    expected = lambda_returns(batch, gamma, lambda_)
    np.testing.assert_allclose(targets, expected, atol=1e-4)
    np.testing.assert_allclose(advantages, expected - batch["vf_preds"], atol=1e-4)


@given(batches(), batches(), rates)
def test_joining_batches_changes_no_advantage(first, second, gamma):
    apart = [compute_advantages(batch, gamma, 0.9)[0] for batch in (first, second)]
    together, _ = compute_advantages(first.concat(second), gamma, 0.9)
    np.testing.assert_allclose(together, np.concatenate(apart), atol=1e-5)


def test_discounted_sums_of_ones():
    assert discounted_sums(np.ones(3), np.full(3, 0.5)).tolist() == [1.75, 1.5, 1]


@pytest.mark.parametrize(("ending", "target"), [("terminateds", 1), ("truncateds", 1 + 0.5 * 10)])
def test_a_time_limit_bootstraps_and_termination_does_not(ending, target):
    columns = {"terminateds": [False], "truncateds": [False], ending: [True]}
    batch = SampleBatch(columns, rewards=[1.0], vf_preds=[3.0], next_vf_preds=[10.0])
    assert compute_advantages(batch, 0.5, 1)[1].tolist() == [target]


def test_a_missing_bootstrap_is_an_error():
    with pytest.raises(ValueError, match="next_vf_preds"):
        compute_advantages(SampleBatch(rewards=[1.0], vf_preds=[0.0], dones=[False]), 0.9, 1)


def test_a_column_of_columns_does_not_broadcast():
    batch = SampleBatch(rewards=[[1.0], [1.0]], vf_preds=[0.0, 0.0], dones=[False, True])
    with pytest.raises(ValueError, match=r"shape \[rows\]"):
        compute_advantages(batch, 0.9, 1)
