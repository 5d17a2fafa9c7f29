import json
import threading

import pytest

from rollflow import ConfigError, load_policy
from rollflow.algorithms import (
    ApexTrainer,
    DDPGTrainer,
    DQNTrainer,
    LookaheadTrainer,
    PPOTrainer,
    SACTrainer,
    TD3Trainer,
)
from rollflow.envs import BitFlippingEnv, MatchingEnv, SparseGridEnv
from rollflow.policies.methods.dqn import DQNPolicy
from rollflow.policies.methods.ppo import PPOPolicy
from tests.helpers import FRAMEWORKS, assert_same, flat
from tests.many_agents import Relay

QUICK = {"seed": 0, "learning_starts": 50, "timesteps_per_iteration": 40, "train_batch_size": 16}
NARROW = {"model": {"fcnet_hiddens": [16]}}
EIGHT = {"rollout_fragment_length": 8}
MEMORY = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
MEMORY |= {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("trainer_class", "env", "changes"),
    [
        (DQNTrainer, "CartPole-v1", {"observation_filter": "MeanStdFilter"}),
        (DQNTrainer, "CartPole-v1", {"framework": "tf2", "compile": True}),
        (DQNTrainer, "CartPole-v1", {"training_intensity": 7.3, "num_envs_per_worker": 3}),
        (DQNTrainer, Relay, {"updates_per_replay": 2}),
        (SACTrainer, "Pendulum-v1", {"prioritized_replay": True, "rollout_fragment_length": 8}),
        (DQNTrainer, "CartPole-v1", {"num_atoms": 5, "noisy": True}),
        (DQNTrainer, "CartPole-v1", {"model": MEMORY, "burn_in": 3}),
        (DQNTrainer, Relay, {"model": MEMORY, "noisy": True, "updates_per_replay": 2}),
        (DQNTrainer, BitFlippingEnv, {"hindsight": True, "env_config": {"bits": 4}}),
        (SACTrainer, "Pendulum-v1", {"model": MEMORY, "burn_in": 2, "rollout_fragment_length": 8}),
        (TD3Trainer, "Pendulum-v1", {"policy_delay": 3, "random_timesteps": 230, **EIGHT}),
        (DDPGTrainer, "Pendulum-v1", {"random_timesteps": 0, "prioritized_replay": True, **EIGHT}),
        pytest.param(DQNTrainer, "CartPole-v1", {"num_workers": 2}, marks=SLOW),
        pytest.param(DQNTrainer, "CartPole-v1", {"compile": True}, marks=SLOW),
    ],
)
def test_a_run_with_prioritised_replay_resumes_bit_for_bit(trainer_class, env, changes, tmp_path):
    small = {"buffer_size": 150, "target_network_update_freq": 30, "beta_annealing_batches": 99}
    config = {**QUICK, **NARROW, **small, **changes}

    def go_on(trainer):
        results = [trainer.train() for _ in range(4)]
        return trainer.get_weights(), [(r["timesteps_total"], r["info"]) for r in results]

    with trainer_class(config, env) as trainer:
        halfway = go_on(trainer)
        trainer.save(tmp_path)
        expected = go_on(trainer)
    with trainer_class(config, env) as trainer:
        trainer.restore(tmp_path)
        assert_same(go_on(trainer), expected)
    assert_same(load_policy(tmp_path).get_weights(), halfway[0]["default_policy"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_dqn_learns_to_match(framework):
    config = {**QUICK, "framework": framework, "lr": 0.02, "epsilon_timesteps": 200}
    with DQNTrainer({**config, "compile": framework == "tf2"}, MatchingEnv) as trainer:
        for _ in range(10):
            trainer.train()
        assert trainer.evaluate(40)["evaluation"]["episode_reward_mean"] == 1


def test_dqn_keeps_to_its_training_intensity():
    with DQNTrainer({**QUICK, **NARROW, "training_intensity": 2.5}, "CartPole-v1") as trainer:
        for _ in range(5):
            info = trainer.train()["info"]
            assert abs(info["num_steps_trained"] - 2.5 * (info["num_steps_sampled"] - 48)) <= 16


def test_replay_goes_on_with_a_policy_frozen_and_with_first_priorities(tmp_path):
    agents = {"policies": ["a", "b"], "policy_mapping_fn": lambda agent_id: agent_id}
    with DQNTrainer({**QUICK, "multiagent": agents}, Relay) as trainer:
        trainer.train()
        trainer.save(tmp_path)
    changes = {
        "multiagent": {**agents, "policies_to_train": ["a"]},
        "worker_side_prioritization": True,
    }
    with DQNTrainer(QUICK | changes, Relay) as trainer:
        trainer.restore(tmp_path)
        before, _, after = trainer.get_weights(), trainer.train(), trainer.get_weights()
    assert_same(after["b"], before["b"])
    assert (flat(after["a"]) != flat(before["a"])).any()


def test_soft_targets_keep_their_pace_when_updates_are_grouped():
    config = {**QUICK, **NARROW, "updates_per_replay": 3, "lr": 0, "tau": 0.1}
    with SACTrainer({**config, "timesteps_per_iteration": 0}, "Pendulum-v1") as trainer:
        policy = trainer.get_policy()
        policy.set_weights(
            {n: 0 * w + (n[:7] != "target.") for n, w in policy.get_weights().items()}
        )
        trainer.train()
        assert flat(policy.get_weights(), "target.") == pytest.approx(1 - 0.9**3)


@pytest.mark.parametrize(
    ("trainer_class", "config", "message"),
    [
        (DQNTrainer, {"normalize_rewards": True}, "many scales"),
        (DQNTrainer, {"noisy": True, "final_epsilon": 0.1}, "With 'noisy' the rate"),
        (DQNTrainer, {"v_min": 10}, "must be below 'v_max'"),
        (DQNTrainer, {"hindsight": True}, "needs a Dict of observations with 'achieved_goal'"),
        (TD3Trainer, {}, "needs a Box of actions"),
        (DQNTrainer, {"multiagent": {"policies_to_train": []}}, "No policy is trained"),
        (DQNTrainer, {"multiagent": {"policies": {"p": PPOPolicy}}}, "cannot learn from replay"),
        (PPOTrainer, {"multiagent": {"policies": {"p": DQNPolicy}}}, "learns from replay"),
        (ApexTrainer, {"final_epsilon": 0.1}, "rate of random actions is fixed"),
    ],
)
def test_what_would_be_ignored_or_go_wrong_is_refused(trainer_class, config, message):
    with pytest.raises(ConfigError, match=message):
        trainer_class(config, Relay)


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ConfigError, match=r"needs about [\d,.]+ GiB.*Lower 'buffer_size'"):
        DQNTrainer({"buffer_size": 10**8}, "ALE/Pong-v5")


def test_apex_keeps_to_its_intensity_sends_priorities_and_restores_its_shards(
    ray_cluster, tmp_path
):
    sizes = {"num_envs_per_worker": 2, "rollout_fragment_length": 8, "max_weight_sync_delay": 32}
    sizes["updates_per_replay"] = 1
    config = {**QUICK, **NARROW, **sizes, "num_workers": 0, "training_intensity": 3}
    config |= {"worker_side_prioritization": False, "target_network_update_freq": 160}
    with ApexTrainer(config, "CartPole-v1") as trainer:
        first, *_, last = [trainer.train()["info"] for _ in range(30)]
        sampled, trained = (last[k] - first[k] for k in ("num_steps_sampled", "num_steps_trained"))
        assert trained / sampled == pytest.approx(3, rel=0.1)
        assert last["num_weight_syncs"] > 10 < last["num_target_updates"]
        trainer.save(tmp_path)

        def shards():
            return [
                s["pages"]["default_policy"][-1]
                for s in trainer.plan.get_state()["stages"]["Replay"]
            ]

        saved = [rows["added"] for rows, _ in shards()]
        notices = trainer.plan.get_state()["unsaved"]
        waiting = 16 * any("StoreToReplayBuffer" in notice for notice in notices)  # One fragment.
        assert sum(saved) + waiting == last["num_steps_sampled"]
        assert all(len(set(chooser["priorities"])) > 50 for _, chooser in shards())
        trainer.train()
        trainer.restore(tmp_path)
        assert [rows["added"] for rows, _ in shards()] == saved
        assert trainer.train()["timesteps_total"] > last["num_steps_sampled"]
    assert not [thread for thread in threading.enumerate() if "rollflow" in thread.name]


def test_the_continuous_trainer_publishes_on_intervals_and_at_the_end(ray_cluster, tmp_path):
    intervals = {"publish_interval": 10, "lr_decay_interval": 10, "checkpoint_interval": 2}
    config = {**NARROW, **intervals, "num_workers": 0, "training_steps": 25, "seed": 0}

    def saved_iteration():
        return json.loads((tmp_path / "checkpoint.json").read_text())["training_iteration"]

    with LookaheadTrainer({**config, "checkpoint_dir": str(tmp_path)}, SparseGridEnv) as trainer:
        first, weights = trainer.train(), trainer.get_policy().get_weights()
        assert first["episodes_total"] >= 6
        assert_same(flat(weights, "target.dynamics"), flat(weights, "dynamics"))
        assert not list(tmp_path.iterdir())
        second = trainer.train()
        assert saved_iteration() == 2
        last = trainer.train()
        assert [(r["info"]["training_step"], r["done"]) for r in (first, second, last)] == [
            (10, False),
            (20, False),
            (25, True),
        ]
        statistics = last["info"]["learner"]["default_policy"]["learner_stats"]
        assert statistics["cur_forward_lr"] == pytest.approx(3e-3 * 0.9025)
        assert saved_iteration() == 3
        saved = load_policy(tmp_path)
        assert_same(saved.get_weights(), trainer.get_policy().get_weights())
        assert saved.weights_version == 25
    with LookaheadTrainer({**config, "checkpoint_dir": str(tmp_path)}, SparseGridEnv) as trainer:
        with pytest.raises(ConfigError, match="another run's checkpoint"):
            trainer.train()
        trainer.restore(tmp_path)
        again = trainer.train()
        assert (again["info"]["training_step"], again["done"]) == (25, True)


def test_a_stop_request_ends_the_wait_for_the_first_episodes(ray_cluster, tmp_path):
    config = {"num_workers": 0, "learning_starts_episodes": 10**9, "checkpoint_dir": str(tmp_path)}
    with LookaheadTrainer(config, "CartPole-v1") as trainer:
        threading.Timer(0.3, trainer.request_stop).start()
        result = trainer.train()
    assert (result["done"], result["info"]["training_step"]) == (True, 0)
    assert (tmp_path / "checkpoint.json").exists()
