import numpy as np
import pytest

from rollflow.algorithms import (
    A2CTrainer,
    A3CTrainer,
    ApexTrainer,
    APPOTrainer,
    ASPTrainer,
    DDPPOTrainer,
    DQNTrainer,
    EASGDTrainer,
    IMPALATrainer,
    LookaheadTrainer,
    PPOTrainer,
    SACTrainer,
    TD3Trainer,
)
from rollflow.cli.experiments import read_experiments, trainer_class
from rollflow.envs import BitFlippingEnv, CartPoleWithoutVelocities, SparseGridEnv
from rollflow.envs.torch import TensorCartPole
from tests.helpers import FRAMEWORKS, ROOT, assert_same

SEEDS = [0, 1, 2]


def steps_to_reach(goal, budget, trainer):
    with trainer:
        while (result := trainer.train())["timesteps_total"] <= budget:
            if result["episode_reward_mean"] >= goal:
                print(f" reached {goal} in {result['timesteps_total']:,} steps")
                return result["timesteps_total"]
    return float("inf")


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("trainer", [PPOTrainer, A2CTrainer])
def test_each_algorithm_gets_well_beyond_random_play(trainer, framework):
    config = {"seed": 0, "framework": framework}
    assert steps_to_reach(100, 60_000, trainer(config, "CartPole-v1")) <= 60_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_ppos_defaults_solve_cartpole(num_workers, seed):
    trainer = PPOTrainer({"seed": seed, "num_workers": num_workers}, "CartPole-v1")
    assert steps_to_reach(450, 150_000, trainer) <= 150_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("framework", "towers"), [("tf2", 0), ("tf2", 2), ("torch", 2)])
def test_ppo_solves_cartpole_on_tensorflow_and_on_towers(framework, towers, seed):
    config = {"seed": seed, "framework": framework, "num_gpus": towers, "_fake_gpus": True}
    assert steps_to_reach(450, 150_000, PPOTrainer(config, "CartPole-v1")) <= 150_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trainer", [A3CTrainer, IMPALATrainer, APPOTrainer])
def test_each_asynchronous_algorithms_defaults_reach_400(trainer, seed):
    assert steps_to_reach(400, 400_000, trainer({"seed": seed}, "CartPole-v1")) <= 400_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trainer_class", [EASGDTrainer, ASPTrainer])
def test_the_drivers_policy_reaches_400_when_workers_train_locally(trainer_class, seed):
    with trainer_class({"seed": seed, "evaluation_interval": 1}, "CartPole-v1") as trainer:
        while (result := trainer.train())["evaluation"]["episode_reward_mean"] < 400:
            assert result["timesteps_total"] <= 400_000
    print(f" reached 400 in {result['timesteps_total']:,} steps")
    assert result["timesteps_total"] <= 400_000
    if trainer_class is ASPTrainer:
        share = result["info"]["num_bytes_sent"] / result["info"]["num_bytes_if_dense"]
        print(f" with {share:.3f} of the bytes of dense exchange")
        assert share <= 0.2


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trainer", [DQNTrainer, ApexTrainer])
def test_with_replay_q_learning_reaches_400(trainer, seed):
    assert steps_to_reach(400, 400_000, trainer({"seed": seed}, "CartPole-v1")) <= 400_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trainer", [SACTrainer, TD3Trainer])
def test_with_replay_a_pendulum_swings_up_within_20_000_steps(trainer, seed):
    config = {"seed": seed, "metrics_num_episodes_for_smoothing": 20, "num_threads": 1}
    assert steps_to_reach(-200, 20_000, trainer(config, "Pendulum-v1")) <= 20_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_with_replay_c51_with_noisy_layers_reaches_400(seed):
    config = {"seed": seed, "num_atoms": 51, "v_min": 0, "v_max": 100, "noisy": True}
    assert steps_to_reach(400, 400_000, DQNTrainer(config, "CartPole-v1")) <= 400_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_with_replay_only_a_memory_balances_without_velocities(seed):
    def steps(**model):
        config = {"seed": seed, "train_batch_size": 128, "model": model}
        config |= {"rollout_fragment_length": 16, "training_intensity": 8}
        return steps_to_reach(150, 100_000, DQNTrainer(config, CartPoleWithoutVelocities))

    assert steps(use_gru=True, max_seq_len=8) <= 100_000 < steps()


def reaches_the_goal(trainer, seed):
    env, arrived, is_cut = BitFlippingEnv(), False, False
    obs = env.reset(seed=seed)[0]
    while not (arrived or is_cut):
        obs, _, arrived, is_cut, _ = env.step(trainer.compute_single_action(obs, explore=False))
    return arrived


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_with_replay_only_hindsight_flips_20_bits(seed):
    def share_solved(hindsight):
        config = {"seed": seed, "hindsight": hindsight, "n_step": 1, "gamma": 0.9, "lr": 1e-3}
        config |= {"model": {"fcnet_hiddens": [256], "fcnet_activation": "relu"}}
        config |= {"train_batch_size": 128, "rollout_fragment_length": 20, "training_intensity": 8}
        config |= {"prioritized_replay": False, "timesteps_per_iteration": 10_000}
        with DQNTrainer(config, BitFlippingEnv) as trainer:
            while True:
                result = trainer.train()
                share = np.mean([reaches_the_goal(trainer, start) for start in range(100)])
                if share >= 0.95 or result["timesteps_total"] >= 200_000:
                    break
        print(f" hindsight={hindsight}: {share:.2f} solved at {result['timesteps_total']:,} steps")
        return share

    assert share_solved(True) >= 0.95
    assert share_solved(False) < 0.05


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_with_replay_lookahead_solves_the_sparse_grid_beside_dqn_and_ppo(seed):
    alike = {
        "gamma": 0.95,
        "epsilon_timesteps": 4000,
        "learning_starts": 300,
        "train_batch_size": 32,
        "timesteps_per_iteration": 500,
    }
    scores = {}
    for kind, config in (
        (LookaheadTrainer, {}),
        (DQNTrainer, {**alike, "training_intensity": 16, "target_network_update_freq": 200}),
        (PPOTrainer, {"gamma": 0.95, "train_batch_size": 500, "num_envs_per_worker": 1}),
    ):
        config = {**config, "seed": seed, "metrics_num_episodes_for_smoothing": 20}
        with kind(config, SparseGridEnv) as trainer:
            results = [trainer.train()]
            while results[-1]["timesteps_total"] < 5000:
                results.append(trainer.train())
        steps, means = ([r[k] for r in results] for k in ("timesteps_total", "episode_reward_mean"))
        scores[kind], at = means[-1], np.interp([1500, 2500, 5000], steps, means)
        print(f" {kind.__name__}, at 1,500, 2,500 and 5,000 steps: {at.round(2)}")
    assert scores[LookaheadTrainer] >= 0.9


class WatchedDDPPO(DDPPOTrainer):
    def step(self):
        result = super().step()
        first, *others = self.workers.foreach_worker(lambda worker: worker.get_weights())
        assert_same(others, [first, first])
        return result


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_ddppo_solves_cartpole_and_its_workers_stay_identical(seed):
    assert steps_to_reach(450, 150_000, WatchedDDPPO({"seed": seed}, "CartPole-v1")) <= 150_000


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/*.yaml")), ids=lambda f: f.stem)
def test_each_shipped_experiment_reaches_its_goal(file, seed):
    [experiment] = read_experiments(file, None, None, f'{{"seed": {seed}}}', None)
    goal, budget = experiment.stop["episode_reward_mean"], experiment.stop["timesteps_total"]
    assert steps_to_reach(goal, budget, trainer_class(experiment.run)(experiment.config)) <= budget


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("towers", [0, 1])
@pytest.mark.parametrize(("trainer", "goal"), [(PPOTrainer, 450), (DQNTrainer, 400)])
def test_the_defaults_solve_the_tensor_cartpole(trainer, goal, towers, seed):
    config = {"seed": seed, "num_gpus": towers, "_fake_gpus": True}
    assert steps_to_reach(goal, 400_000, trainer(config, TensorCartPole)) <= 400_000
