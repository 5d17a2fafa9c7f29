import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollflow.batches import SampleBatch, compute_advantages, discounted_sums, vtrace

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


def test_vtrace_on_its_worked_numbers():
    rewards, values, ratios = np.array([1.0, 2]), np.array([1.0, 2]), np.array([2, 0.5])
    never, ends = np.zeros(2, bool), np.array([False, True])
    targets, advantages = vtrace(
        rewards, values, np.array([2.0, 3]), never, ends, np.log(ratios), 0.9
    )
    assert targets == pytest.approx([4.015, 3.35])
    assert np.minimum(ratios, 1) * advantages == pytest.approx([3.015, 1.35])


@given(
    st.lists(st.sampled_from(["on", "on", "on", "cut", "terminated"]), min_size=1, max_size=40),
    st.floats(0, 1),
    st.sampled_from([(0.0, 1, 1), (1.0, 1, 1), (1.0, 2, 0.7)]),
    st.integers(0, 999),
)
def test_vtrace_follows_its_recursion_and_on_policy_gives_n_step_returns(kinds, gamma, case, seed):
    (spread, rho_limit, trace_limit), rng, kinds = (
        case,
        np.random.default_rng(seed),
        np.array(kinds),
    )
    terminateds, ends = kinds == "terminated", kinds != "on"
    ends[-1] = True
    rewards, values, bootstraps, noise = rng.normal(size=(4, len(kinds)))
    next_values, ratios = np.where(ends, bootstraps, np.roll(values, -1)), np.exp(spread * noise)
    targets, advantages = vtrace(
        rewards,
        values,
        next_values,
        terminateds,
        ends,
        np.log(ratios),
        gamma,
        1,
        rho_limit,
        trace_limit,
    )
    for row in reversed(range(len(kinds))):
        discount = 0 if terminateds[row] else gamma
        if ends[row]:
            target = n_step = next_values[row]
        assert advantages[row] == pytest.approx(
            rewards[row] + discount * target - values[row], abs=1e-4
        )
        error = rewards[row] + discount * next_values[row] - values[row]
        carried = discount * min(ratios[row], trace_limit) * (target - next_values[row])
        target = values[row] + min(ratios[row], rho_limit) * error + carried
        n_step = rewards[row] + discount * n_step
        assert targets[row] == pytest.approx(target if spread else n_step, abs=1e-4)
