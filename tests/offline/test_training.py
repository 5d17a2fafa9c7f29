"""Trainers and plans on logged data, and estimates from it."""

import math
from collections import Counter

import numpy as np
import pytest

from rollflow import NonFiniteError, build_trainer, load_policy
from rollflow.algorithms import (
    BCTrainer,
    CQLTrainer,
    DiscreteCQLTrainer,
    DQNTrainer,
    IMPALATrainer,
    IQLTrainer,
    MARWILTrainer,
    PPOTrainer,
)
from rollflow.batches import MultiAgentReplayBuffer
from rollflow.envs import CountingEnv, MatchingEnv
from rollflow.execution import (
    Concurrently,
    ParallelRollouts,
    ReadDataset,
    Replay,
    StandardMetricsReporting,
    StoreToReplayBuffer,
    TrainOneStep,
    WriteDataset,
)
from rollflow.offline import estimate_return, importance_sampling, read_episodes
from rollflow.offline.reading import Dataset, Reader
from rollflow.policies import DQNPolicy, MARWILPolicy, SACPolicy
from tests.helpers import FRAMEWORKS, assert_same, make_worker
from tests.offline.test_files import datasets, line, logged  # noqa: F401
from tests.training.test_resume import comparable

SMALL = {"seed": 0, "train_batch_size": 16, "model": {"fcnet_hiddens": [8]}, "compile": False}
REPLAY = SMALL | {"learning_starts": 50, "timesteps_per_iteration": 90, "buffer_size": 300}
REPLAY |= {"rollout_fragment_length": 30, "training_intensity": 1}
MEMORY = {"model": {"use_gru": True, "max_seq_len": 4, "lstm_cell_size": 4, "fcnet_hiddens": [8]}}


@pytest.mark.parametrize(
    ("trainer_class", "env", "place", "config"),
    [
        (BCTrainer, "CartPole-v1", "folder", REPLAY | MEMORY),
        (MARWILTrainer, "CartPole-v1", "minari:a-v0", REPLAY | {"framework": "tf2"}),
        (DiscreteCQLTrainer, "CartPole-v1", "folder", REPLAY),
        (CQLTrainer, "Pendulum-v1", "minari:a-v0", REPLAY | {"bc_iters": 12, "lagrangian": True}),
        (IQLTrainer, "Pendulum-v1", "folder", REPLAY | {"observation_filter": "MeanStdFilter"}),
        (DQNTrainer, "CartPole-v1", {"folder": 1, "sampler": 1}, REPLAY),
        (
            PPOTrainer,
            "Pendulum-v1",
            {"folder": 1, "sampler": 1},
            SMALL | {"rollout_fragment_length": 1},
        ),
        (PPOTrainer, "CartPole-v1", {"folder": 1, "sampler": 1}, SMALL | MEMORY),
    ],
)
def test_a_run_on_logged_data_resumes_bit_for_bit(trainer_class, env, place, config):
    logged(place if isinstance(place, str) else "folder", env, 6, output_max_file_size=20_000)

    def go_on(trainer):
        return [comparable(trainer.train()) for _ in range(4)], trainer.get_weights()

    with trainer_class(config | {"input": place}, env) as trainer:
        go_on(trainer)
        trainer.save("saved")
        expected = go_on(trainer)
    with trainer_class(config | {"input": place}, env) as trainer:
        trainer.restore("saved")
        assert_same(go_on(trainer), expected)
        assert trainer.evaluate(1)["evaluation"]["episodes_this_iter"] == 1
    assert "input" not in load_policy("saved").config


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("trainer_class", [MARWILTrainer, CQLTrainer, IQLTrainer])
def test_each_compiles(trainer_class, framework):
    logged("folder", fragments=1)
    config = REPLAY | {"input": "folder", "compile": True, "framework": framework}
    with trainer_class(config, "Pendulum-v1") as trainer:
        trainer.train()
        assert trainer.get_policy().learner.compilations == (
            3 if trainer_class is IQLTrainer else 1
        )


def test_returns_run_over_whole_episodes_that_were_written_in_pieces():
    worker = make_worker(
        CountingEnv, length=2, num_envs=3, output="folder", env_config={"length": 5}
    )
    for _ in range(5):
        worker.sample()
    read = make_worker(CountingEnv, MARWILPolicy, 3, 1, input="folder", gamma=1)
    returns = np.concatenate([read.sample()["value_targets"] for _ in range(5)])
    assert returns == pytest.approx([15, 14, 12, 9, 5] * 3)


@pytest.mark.parametrize("files", [1, 2, 7])
def test_readers_share_each_pass_among_themselves(files, tmp_path):
    for number in range(files):
        lines = (line(rewards=[number, row]) for row in range(6))
        (tmp_path / f"{number}.json").write_text("\n".join(lines))
    seen = Counter()
    for share in range(3):
        reader = Reader(Dataset(tmp_path), 0, share, 3)
        while (rewards := tuple(reader.next().rows["rewards"])) and reader._passes < 2:
            seen[rewards] += 1
        reader.close()
    assert len(seen) == 6 * files and set(seen.values()) == {2}


def test_one_plan_mixes_logged_and_fresh_data_and_writes_the_fresh():
    def plan(workers, config):
        buffer = MultiAgentReplayBuffer(learning_starts=0, replay_batch_size=64)
        fresh = ParallelRollouts(workers).for_each(WriteDataset(workers, "fresh"))
        storing = fresh.union(ReadDataset(workers, "old", 24), deterministic=True)
        learning = Replay(local_buffer=buffer).for_each(note).for_each(TrainOneStep(workers))
        branches = [storing.for_each(StoreToReplayBuffer(local_buffer=buffer)), learning]
        return StandardMetricsReporting(Concurrently(branches, output_indexes=[1]), workers, config)

    def note(batch):
        is_logged.extend(batch["default_policy"]["eps_id"] >= 2**62)
        return batch

    logged("old", fragments=1)
    is_logged, config = [], SMALL | {"train_batch_size": 8, "timesteps_per_iteration": 80}
    with build_trainer("Mixing", default_policy=SACPolicy, execution_plan=plan)(
        config, "Pendulum-v1"
    ) as trainer:
        result = trainer.train()
    assert (result["timesteps_total"], result["info"]["num_steps_read"]) == (80, 9 * 24)
    assert np.mean(is_logged) == pytest.approx(0.7, abs=0.1)
    assert sum(episode.count for episode in read_episodes("fresh")) == 80


def test_ppo_says_so_if_the_data_has_no_probabilities():
    logged("folder", "CartPole-v1", 1, policy=DQNPolicy)
    trainer = PPOTrainer(SMALL | {"input": "folder"}, "CartPole-v1")
    with trainer, pytest.raises(NonFiniteError, match="logged data without action probabilities"):
        trainer.train()


@pytest.mark.slow
def test_remote_workers_write_one_dataset_and_read_it_in_shares(ray_cluster):
    config = {"env": "CartPole-v1", "num_workers": 2, "timesteps_per_iteration": 1000}
    with IMPALATrainer(config | {"output": "minari:both-v0"}) as trainer:
        steps = trainer.train()["timesteps_total"]
        trainer.reset(config | {"input": "minari:both-v0"})
        assert trainer.train()["info"]["num_steps_trained"] > 0
    assert steps <= sum(episode.count for episode in read_episodes("minari:both-v0")) < steps + 3000


def test_importance_sampling_on_worked_numbers():
    one = importance_sampling([np.log([2, 0.5])], [[1, 1]], 0.9)
    assert one == pytest.approx({"logged": 1.9, "is": 2.9, "wis": 1.9, "effective_episodes": 1})
    # The short episode keeps its weight of 3 in the second step's mean.
    two = importance_sampling([np.log([2, 0.5]), np.log([3])], [[1, 1], [-1]], 0.9)
    assert (two["is"], two["wis"]) == pytest.approx(((2.9 - 3) / 2, (2 - 3) / 5 + 0.9 / 4))
    assert importance_sampling([[900, 900], [0, -math.inf]], [[1, 1], [5, 5]], 1)["wis"] == 2


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_estimates_find_the_return_of_another_policy(framework):
    logged("folder", MatchingEnv, 20)
    config = {"input": "folder", "input_evaluation": ["is", "wis"], "framework": framework, "lr": 0}
    config |= REPLAY | {"input_evaluation_episodes": 2000, "model": {"fcnet_hiddens": []}}
    with BCTrainer(config, MatchingEnv) as trainer:
        mostly_right = {
            "policy.head.weight": math.log(7) * np.eye(4),
            "policy.head.bias": np.zeros(4),
        }
        trainer.get_policy().set_weights(mostly_right)
        found = trainer.train()["off_policy_estimator"]
    assert found["is"]["V_prev"] == pytest.approx(0.25, abs=0.03)
    assert [found["is"]["V_step_IS"], found["wis"]["V_step_WIS"]] == pytest.approx(
        [0.7] * 2, abs=0.07
    )
    greedy = make_worker(MatchingEnv, DQNPolicy, model={"fcnet_hiddens": []}).get_policy()
    greedy.set_weights(greedy.get_weights() | mostly_right)
    assert estimate_return(greedy, "folder")["wis"] == pytest.approx(1)
