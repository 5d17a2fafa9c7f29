import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rollflow import ConfigError, MultiAgentBatch, NonFiniteError, SampleBatch
from rollflow.batches import MultiAgentReplayBuffer, n_step_transitions
from rollflow.batches.replay.sum_tree import SumTree
from rollflow.envs import CountingEnv
from rollflow.testing import make_batch
from tests.helpers import ZeroPolicy, assert_same, make_worker

P = "default_policy"


def buffer_of(*batches, rows=256, **settings):
    settings = {"learning_starts": 0, "replay_batch_size": rows, "seed": 0, **settings}
    buffer = MultiAgentReplayBuffer(**settings)
    for batch in batches:
        buffer.add_batch(batch)
    return buffer


def frequencies(buffer, rows, draws=200):
    serials = np.concatenate([buffer.replay()[P]["batch_indexes"] for _ in range(draws)])
    return np.bincount(serials, minlength=rows)


def fits(counts, masses):
    return stats.chisquare(counts, counts.sum() * masses / masses.sum()).pvalue > 0.01


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize("rows", [1, 256])
def test_rows_are_drawn_as_often_as_their_priorities_say(alpha, rows):
    errors = np.random.default_rng(0).uniform(0.2, 3, 40)
    buffer = buffer_of(make_batch(40), rows=rows, prioritized_replay_alpha=alpha)
    buffer.update_priorities({P: (np.arange(40), -errors)})
    counts = frequencies(buffer, 40, 4000 if rows == 1 else 100)
    assert fits(counts, errors**alpha)
    assert not fits(counts, errors ** (alpha + 0.3))


@pytest.mark.parametrize(("beta", "lighter"), [(1, 1 / 3), (0.5, 3**-0.5), (0, 1)])
def test_importance_weights_for_a_quarter_and_three_quarters(beta, lighter):
    buffer = buffer_of(make_batch(2), prioritized_replay_alpha=1, prioritized_replay_beta=beta)
    buffer.update_priorities({P: ([0, 1], [1, 3])})
    batch = buffer.replay()[P]
    expected = np.where(batch["batch_indexes"] == 0, 1, lighter)
    np.testing.assert_allclose(batch["weights"], expected, rtol=1e-5)


def test_beta_rises_to_one():
    buffer = buffer_of(make_batch(2), beta_annealing_batches=4)
    betas = [(buffer.beta, buffer.replay())[0] for _ in range(6)]
    assert betas == pytest.approx([0.4, 0.55, 0.7, 0.85, 1, 1])


def test_a_new_row_has_the_largest_priority_unless_it_brings_its_own():
    buffer = buffer_of(make_batch(2), prioritized_replay_alpha=1)
    buffer.update_priorities({P: ([0, 1], [5, 2])})
    buffer.add_batch(make_batch(1))
    assert fits(frequencies(buffer, 3), np.array([5, 2, 5]))
    own = buffer_of(make_batch(priorities=[1.0, 4.0]), prioritized_replay_alpha=1)
    assert fits(frequencies(own, 2), np.array([1, 4]))


@pytest.mark.parametrize("by_episode", [False, True])
def test_a_late_priority_for_a_replaced_row_changes_nothing(by_episode):
    buffer = buffer_of(make_batch(4), capacity=4, prioritize_episodes=by_episode)
    stale = buffer.replay()[P]["batch_indexes"]
    buffer.add_batch(make_batch(4))
    before = buffer.get_state()
    buffer.update_priorities({P: (stale, np.full(len(stale), 1e6))})
    assert_same(buffer.get_state(), before)


def test_episodes_are_drawn_by_their_largest_priority_and_then_rows_by_their_own():
    settings = {"prioritized_replay_alpha": 1, "prioritized_replay_beta": 1, "capacity": 6}
    buffer = buffer_of(make_batch(3), make_batch(2), prioritize_episodes=True, **settings)
    buffer.update_priorities({P: (np.arange(5), [1, 1, 2, 6, 2])})
    chances = np.array([2 / 8 / 4, 2 / 8 / 4, 2 / 8 / 2, 6 / 8 * 3 / 4, 6 / 8 / 4])
    assert fits(frequencies(buffer, 5), chances)
    batch = buffer.replay()[P]
    expected = (chances.min() / chances)[batch["batch_indexes"]]
    np.testing.assert_allclose(batch["weights"], expected, rtol=1e-4)
    buffer.add_batch(make_batch(2))  # The first episode loses a row.
    assert fits(frequencies(buffer, 7)[1:], np.array([2 / 3, 4 / 3, 4.5, 1.5, 3, 3]))


@given(st.lists(st.sampled_from([0, 0, 1e-12, 1, 1e9]), min_size=1, max_size=1100))
def test_the_tree_never_finds_an_empty_leaf(masses):
    masses = np.array([*masses, 1.0, 0])
    tree = SumTree(len(masses))
    tree.set(np.arange(len(masses)), masses)
    assert masses[tree.find(np.array([0, 1e-18, 0.3, 0.5, np.nextafter(1, 0), 1]))].all()


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_n_steps_span_fragments_stop_at_the_end_and_bootstrap_at_a_time_limit(truncate, length):
    env_config = {"length": 5, "truncate": truncate}
    worker = make_worker(CountingEnv, ZeroPolicy, length, 3, env_config=env_config)
    fragments = [worker.sample() for _ in range(70 // length)]
    batch = buffer_of(*fragments, capacity=100, n_step=3, gamma=0.5).replay()[P]
    step = batch["obs"][:, 1].astype(int)
    sums = np.array([1 + 2 / 2 + 3 / 4, 2 + 3 / 2 + 4 / 4, 3 + 4 / 2 + 5 / 4, 4 + 5 / 2, 5])
    assert set(step) == set(range(5))
    assert_same(batch["rewards"], sums[step])
    assert_same(batch["n_steps"], np.minimum(3, 5 - step))
    assert_same(batch["new_obs"], np.stack([batch["obs"][:, 0], np.minimum(step + 3, 5)], 1))
    assert_same(batch["terminateds"], (step >= 2) & (not truncate))
    assert_same(batch["truncateds"], (step >= 2) & truncate)


def test_n_steps_do_not_leap_over_a_fragment_that_was_lost():
    worker = make_worker(CountingEnv, ZeroPolicy, 2, 1, env_config={"length": 99})
    first, _, third = (worker.sample() for _ in range(3))
    batch = buffer_of(first, third, n_step=3).replay()[P]
    reached = dict(zip(batch["obs"][:, 1], batch["new_obs"][:, 1], strict=True))
    assert reached == {0: 2, 1: 2, 4: 6, 5: 6}


def test_n_step_transitions_of_one_batch():
    batch = make_batch(rewards=[1.0, 2, 4, 8], truncateds=[0, 1, 0, 0])
    result = n_step_transitions(batch, 2, 0.5)
    assert result["rewards"].tolist() == [2, 2, 8, 8]
    assert result["n_steps"].tolist() == [2, 1, 2, 1]
    assert result["new_obs"].ravel().tolist() == [2, 2, 4, 4]
    assert result["terminateds"].tolist() == [False, False, True, True]
    assert batch["rewards"].tolist() == [1, 2, 4, 8]


class Noise(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (6, 40), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, ending=0.02):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(0, 256, (6, 40), np.uint8)
        return frame, 0.0, self.np_random.random() < self.ending, False, {}


def stacked(form, ending):
    env = Noise(ending)
    if form == "unstacked":
        return env
    env = gymnasium.wrappers.FrameStackObservation(env, 4)
    change, space = {
        "first": (lambda x: x, env.observation_space),
        "last": (lambda x: np.moveaxis(x, 0, -1), spaces.Box(0, 255, (6, 40, 4), np.uint8)),
        "nested": (
            lambda x: {"frames": x, "sum": x.sum() % 5},
            spaces.Dict(frames=env.observation_space, sum=spaces.Discrete(5)),
        ),
    }[form]
    return gymnasium.wrappers.TransformObservation(env, change, space)


@pytest.mark.parametrize("ending", [0.01, 0.7])
@pytest.mark.parametrize("form", ["unstacked", "first", "last", "nested"])
def test_each_frame_is_kept_once_and_every_row_comes_back_as_it_was(form, ending):
    worker = make_worker(lambda _: stacked(form, ending), ZeroPolicy, 4, 3)
    fragments = [worker.sample() for _ in range(150)]
    buffer, everything = buffer_of(*fragments, capacity=500), SampleBatch.concat_samples(fragments)
    smaller = buffer_of(capacity=123)
    smaller.set_state(buffer.get_state())
    for one, capacity in ((buffer, 500), (smaller, 123)):
        batch = one.replay()[P]
        assert batch["batch_indexes"].min() >= everything.count - capacity
        for name in ("obs", "new_obs", "dones"):
            assert_same(batch[name], everything.take(batch["batch_indexes"])[name])
    frames = buffer.get_state()["policies"][P][0]["frames"][0]["frames"]
    assert frames.shape[1:] == (6, 40)
    assert len(frames) < 500 * (1.15 if ending < 0.1 else 4.2)


def test_rows_in_any_order_keep_their_own_next_observations():
    obs = np.arange(10.0)[:, None]
    batch = buffer_of(SampleBatch(obs=obs, new_obs=obs + 100, rewards=obs[:, 0]), n_step=3).replay()
    assert_same(batch[P]["new_obs"], batch[P]["obs"] + 100)
    assert_same(batch[P]["rewards"], batch[P]["obs"][:, 0])


def test_nothing_is_replayed_before_learning_starts_and_shards_share_the_sizes():
    buffer = MultiAgentReplayBuffer(2, learning_starts=10, buffer_size=12, replay_batch_size=3)
    buffer.add_batch(MultiAgentBatch({"a": make_batch(4), "b": make_batch(1)}, 4))
    assert buffer.replay() is None
    buffer.add_batch(MultiAgentBatch({"a": make_batch(20)}, 20))
    assert list(buffer.replay().policy_batches) == ["a"]
    assert len(buffer) == 6 + 1


def test_stored_rows_do_not_follow_their_source_or_what_was_replayed():
    source = make_batch(3)
    buffer = buffer_of(source)
    source["obs"][:] = source["rewards"][:] = buffer.replay()[P]["obs"][:] = -1
    assert set(buffer.replay()[P]["obs"].ravel()) == {0, 1, 2}


def test_bad_input_is_refused_and_changes_nothing():
    buffer = buffer_of(make_batch(3))
    before = buffer.get_state()
    with pytest.raises(ValueError, match="only one of that and this has ..extra"):
        buffer.add_batch(make_batch(extra=[1]))
    with pytest.raises(ValueError, match="observations of shape"):
        buffer.add_batch(make_batch(obs=np.zeros((2, 5))))
    with pytest.raises(ValueError, match="'actions' is int64"):
        buffer.add_batch(make_batch(actions=["left"]))
    with pytest.raises(NonFiniteError, match="priority"):
        buffer.update_priorities({P: ([0, 1], [1, np.nan])})
    assert_same(buffer.get_state(), before)
    with pytest.raises(ConfigError, match="prioritized_replay_beta"):
        buffer_of(prioritized_replay_beta=2)
    with pytest.raises(ConfigError, match=r"10,000,000 rows needs about [\d,.]+ GiB"):
        buffer_of(make_batch(obs=np.zeros((2, 10**6))), capacity=10**7)


@pytest.mark.parametrize(
    ("first", "later"),
    [(0, 0.5), (np.int8(1), 300), (False, 2), (np.float32(1), 1e300), ("ab", "abcdef")],
)
def test_a_column_widens_for_values_that_its_dtype_cannot_hold(first, later):
    buffer = MultiAgentReplayBuffer(learning_starts=0, replay_batch_size=64, seed=0)
    for value in (first, later):
        buffer.add_batch(SampleBatch({"x": [value]}))
    assert set(buffer.replay()["default_policy"]["x"].tolist()) == {first, later}
