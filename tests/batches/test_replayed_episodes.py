"""What a replay buffer draws by episode: sequences for a memory, and goals in hindsight."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollflow import ConfigError
from rollflow.algorithms import ApexTrainer, DQNTrainer, SACTrainer
from rollflow.algorithms.td3 import TD3Policy
from rollflow.batches import Hindsight, MultiAgentReplayBuffer
from rollflow.envs import BitFlippingEnv, CountingEnv
from rollflow.policies import DQNPolicy, RandomPolicy, SACPolicy
from tests.helpers import FRAMEWORKS, ZeroPolicy, make_worker


class Remembering(ZeroPolicy):
    """Its state is the number of steps so far."""

    def get_initial_state(self):
        return [np.zeros(1, np.float32)]

    def compute_actions(self, obs, state=None, explore=True):
        return super().compute_actions(obs)[0], [state[0] + 1], {}


def filled(worker, fragments, **arguments):
    buffer = MultiAgentReplayBuffer(learning_starts=0, seed=0, **arguments)
    for _ in range(fragments):
        buffer.add_batch(worker.sample())
    return buffer


@settings(max_examples=40)
@given(*[st.integers(1, top) for top in (30, 9, 3, 6, 3)], st.integers(0, 5), st.integers(40, 90))
def test_a_sequence_follows_its_state_and_its_burn_in_and_every_row_is_drawn(
    episode, fragment, envs, length, n_step, burn_in, capacity
):
    config = {"env_config": {"length": episode}, "model": {"max_seq_len": length}}
    worker = make_worker(CountingEnv, Remembering, fragment, envs, **config)
    sizes = {"max_seq_len": length, "burn_in": burn_in, "n_step": n_step, "capacity": capacity}
    buffer = filled(worker, 120 // (fragment * envs), replay_batch_size=50, **sizes)
    drawn = set()
    for _ in range(40):
        batch = buffer.replay()["default_policy"]
        drawn |= set(batch["batch_indexes"])
        assert batch.count == 50 and batch["seq_lens"].max() <= length
        ends = batch["seq_lens"].cumsum()[:2]
        for rows in (batch[start:end] for start, end in zip([0, *ends], ends, strict=False)):
            context, state = rows["sequence_context"][0], rows["state_in"][0][0][0]
            steps, skipped = context["inputs"]["obs"][:, 1], context["burn_in"]
            assert steps.tolist() == list(state + np.arange(context["length"]))
            at = skipped + np.arange(rows.count)
            assert (context["inputs"]["obs"][at] == rows["obs"]).all()
            assert (context["inputs"]["obs"][at + rows.get("n_steps", 1)] == rows["new_obs"]).all()
            is_old = rows["batch_indexes"][0] < 120 - capacity + envs * (fragment + 2 * burn_in + 6)
            assert skipped >= burn_in or state == 0 or is_old
    added = buffer.stats()["rows_added"]
    assert drawn >= set(range(added - capacity + envs * (fragment + length), added))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_with_unchanged_weights_a_replayed_row_gets_the_values_that_acting_gave(framework):
    model = {"use_gru": True, "max_seq_len": 5, "lstm_use_prev_action": True}
    model |= {"lstm_use_prev_reward": True, "fcnet_hiddens": [8], "lstm_cell_size": 6}
    config = {"model": model, "framework": framework, "compile": False, "gamma": 0.5}
    worker = make_worker("CartPole-v1", DQNPolicy, 60, 1, **config, batch_mode="complete_episodes")
    policy, rng, batch = worker.get_policy(), np.random.default_rng(0), worker.sample()
    heads = {"policy.head.weight": rng.normal(size=(2, 12))}
    policy.set_weights(policy.get_weights() | heads)
    policy.update_target()
    expected = []
    for episode in batch.split_by_episode():
        state, q = [part[None] for part in policy.get_initial_state()], []
        for obs, action in zip(
            [*episode["obs"], episode["new_obs"][-1]], [*episode["actions"], 0], strict=True
        ):
            q.append(policy.compute_q_values(obs[None], state)[0])
            after = policy.compute_raw_actions(obs[None], state)[1]
            state = policy.state_with_rewards(
                policy.with_actions(np.array([action]), after, {})[0], [1]
            )
        for step, action in enumerate(episode["actions"]):
            steps = min(2, episode.count - step)
            later = 0.5**steps * q[step + steps].max() * (step + steps < episode.count)
            expected.append(q[step][action] - (1, 1.5)[steps - 1] - later)
    buffer = MultiAgentReplayBuffer(1, 0, 999, 40, n_step=2, gamma=0.5, max_seq_len=5, burn_in=3)
    buffer.add_batch(batch)
    rows = buffer.replay()["default_policy"]
    errors = policy.compute_gradients(rows)[1]["td_error"]
    assert errors == pytest.approx(np.array(expected)[rows["batch_indexes"]], abs=1e-4)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("kind", [SACPolicy, TD3Policy])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_critics_learn_a_memory_of_their_own(kind, framework, compile):
    model = {"use_lstm": True, "max_seq_len": 3, "fcnet_hiddens": [8], "lstm_cell_size": 4}
    worker = make_worker(
        "Pendulum-v1", kind, 1, 1, model=model, framework=framework, compile=compile
    )
    buffer, policy = (
        filled(worker, 40, replay_batch_size=9, max_seq_len=3, burn_in=2),
        worker.get_policy(),
    )
    before = policy.get_weights()
    policy.learn_on_batch(buffer.replay()["default_policy"])
    unmoved = [name for name, w in policy.get_weights().items() if (w == before[name]).all()]
    assert all(name.startswith("target.") for name in unmoved)
    assert any(name.startswith("critics.memory.") for name in before)
    assert bool(policy.learner.compilations) == compile


def test_the_states_of_short_fragments_are_thinned_out():
    config = {"env_config": {"length": 999}, "model": {"max_seq_len": 16}}
    buffer = filled(make_worker(CountingEnv, Remembering, 1, 1, **config), 400)
    states = buffer.get_state()["policies"]["default_policy"][0]["columns"]["state_in"]
    gaps = np.diff(np.flatnonzero([state is not None for state in states]))
    assert len(gaps) < 110 and gaps.max() <= 16


class OneAtATime(BitFlippingEnv):
    """Its functions give one answer, however many rows they get. It falls over at step 5."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated or self._step == 5, False, info


@pytest.mark.parametrize("env", [BitFlippingEnv, OneAtATime])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_goal_in_hindsight_comes_from_later_in_the_episode_and_decides_the_return(env, n_step):
    worker = make_worker(env, RandomPolicy, 2, 3, env_config={"bits": 7})
    fragments = [worker.sample() for _ in range(40)]
    hindsight = Hindsight(lambda: env({"bits": 7}))
    buffer = MultiAgentReplayBuffer(
        1, 0, 150, 600, n_step=n_step, gamma=0.5, hindsight=hindsight, seed=0
    )
    for fragment in fragments:
        buffer.add_batch(fragment)
    stored = [row for fragment in fragments for row in fragment.rows()]
    changed = 0
    buffer.replay()
    for row in buffer.replay()["default_policy"].rows():
        rest = [one for one in stored[row["batch_indexes"] :] if one["eps_id"] == row["eps_id"]]
        goal, own = row["obs"]["desired_goal"], rest[0]["obs"]["desired_goal"]
        arrives = [(one["new_obs"]["achieved_goal"] == goal).all() for one in rest]
        changed += (goal != own).any()
        assert any(arrives) or (goal == own).all()
        steps = min(n_step, len(rest), [*arrives, True].index(True) + 1)
        last = rest[steps - 1]
        assert row["rewards"] == sum(0.5**n * (arrives[n] - 1.0) for n in range(steps))
        assert row["terminateds"] == (
            arrives[steps - 1] or (last["terminateds"] and last["rewards"] < 0)
        )
        assert (row["new_obs"]["desired_goal"] == goal).all()
        assert (row["new_obs"]["achieved_goal"] == last["new_obs"]["achieved_goal"]).all()
    assert changed / 600 == pytest.approx(0.8, abs=0.07)


QUICK = {"hindsight": True, "learning_starts": 60, "timesteps_per_iteration": 120, "seed": 0}
QUICK |= {"train_batch_size": 32, "model": {"fcnet_hiddens": [8]}, "compile": False}


def test_rewards_that_a_wrapper_has_changed_are_refused():
    def doubled(_):
        return gymnasium.wrappers.TransformReward(BitFlippingEnv(), lambda reward: 2 * reward)

    with DQNTrainer(QUICK, doubled) as trainer, pytest.raises(ConfigError, match="earned -2, but"):
        trainer.train()


@pytest.mark.slow
def test_a_gymnasium_robotics_environment_trains_with_hindsight():
    env = "gymnasium_robotics:PointMaze_UMaze-v3"
    with SACTrainer(QUICK | {"rollout_fragment_length": 10}, env) as trainer:
        assert trainer.train()["info"]["num_steps_trained"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"hindsight": False, "model": {"use_lstm": True}}])
def test_replay_actors_draw_by_episode_too(changes, ray_cluster, tmp_path):
    config = QUICK | changes | {"num_workers": 0, "training_intensity": 2}
    with ApexTrainer(config, BitFlippingEnv) as trainer:
        trainer.train()
        trainer.restore(trainer.save(tmp_path))
        assert [trainer.train() for _ in range(3)][-1]["info"]["num_steps_trained"] > 0
