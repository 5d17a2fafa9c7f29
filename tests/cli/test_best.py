import json

import gymnasium
import numpy as np
import pytest

from rollflow import Callbacks, ConfigError, load_policy
from rollflow.algorithms import DQNTrainer, PPOTrainer
from rollflow.training import KeptCheckpoints, best_checkpoint
from tests.cli.commands import results_in, rollflow
from tests.helpers import assert_same

SCORE = "evaluation/episode_reward_mean"
SMALL = {"env": "CartPole-v1", "train_batch_size": 128, "seed": 0}
slow = pytest.mark.slow


def kept(folder, kind):
    index = json.loads((folder / "checkpoints/index.json").read_text())
    return [entry["iteration"] for entry in index[kind]]


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("PPO", {"observation_filter": "MeanStdFilter"}),
        ("PPO", {"evaluation_config": {"explore": True}, "model": {"use_lstm": True}}),
        pytest.param("IMPALA", {"num_workers": 1, "min_time_s_per_reporting": 0}, marks=slow),
        pytest.param(
            "PPO",
            {"evaluation_num_workers": 2, "evaluation_parallel_to_training": True},
            marks=slow,
        ),
    ],
)
def test_the_best_checkpoint_gives_the_score_that_made_it_the_best(tmp_path, run, config):
    config = {"env": "Pendulum-v1", "train_batch_size": 256, "seed": 0, **config}
    config |= {"evaluation_interval": 1, "evaluation_seed": 7, "evaluation_duration": 3}
    flags = "--config", json.dumps(config), "--stop", "{training_iteration: 4}", "--best-by", SCORE
    assert rollflow("train", "--run", run, *flags, "--out", tmp_path).exit_code == 0
    scores = [result["evaluation"]["episode_reward_mean"] for result in results_in(tmp_path)]
    again = json.loads(rollflow("evaluate", tmp_path, "--best").stdout)
    assert len(set(scores)) > 1
    assert again["episode_reward_mean"] == max(scores)
    assert np.mean(again["episode_rewards"]) == pytest.approx(max(scores))
    assert again["episode_lengths"] == [200] * 3


def test_the_best_and_the_last_few_are_kept_through_a_resume(tmp_path):
    flags = "--run", "PPO", "--config", json.dumps(SMALL), "--checkpoint-freq", 1, "--out", tmp_path
    ranking = "--best-by", "timesteps_total", "--best-mode", "min", "--keep-best", 2
    rollflow("train", *flags, *ranking, "--keep-last", 2, "--stop", "{training_iteration: 3}")
    rollflow("train", "--resume", "--out", tmp_path, "--stop", "{training_iteration: 6}")
    assert (kept(tmp_path, "best"), kept(tmp_path, "last")) == ([1, 2], [6, 5])
    assert len(list(tmp_path.glob("checkpoints/0*"))) == 4
    best = load_policy(tmp_path, best=True).get_weights()
    assert_same(best, load_policy(tmp_path / "checkpoints/000001").get_weights())
    with PPOTrainer(SMALL) as trainer:
        trainer.restore(best_checkpoint(tmp_path))
        assert trainer.iteration == 1
    done = rollflow("train", "--resume", "--out", tmp_path, "--best-mode", "max")
    assert done.exit_code == 2 and "has kept its best by the min" in done.stderr


@slow
def test_the_best_is_exported_into_the_runs_folder(tmp_path):
    import onnxruntime

    flags = "--run", "PPO", "--config", json.dumps(SMALL), "--stop", "{training_iteration: 8}"
    rollflow(
        "train", *flags, "--best-by", "timesteps_total", "--best-mode", "min", "--out", tmp_path
    )
    assert rollflow("export", tmp_path, "--best").exit_code == 0
    obs = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    exported = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})[0]
    best, last = (
        load_policy(tmp_path, best=b).compute_actions(obs, explore=False)[0] for b in (1, 0)
    )
    assert (exported == best).all() and (exported != last).any()


def test_nan_ties_and_repeated_iterations_do_not_displace_the_best(tmp_path):
    keeper = KeptCheckpoints(tmp_path, "score", keep_best=2)
    with PPOTrainer(SMALL) as trainer:
        for score in (np.nan, 5, 3, 3, None):
            trainer.train()
            keeper.keep_if_best(trainer, {"score": score})
        assert kept(tmp_path, "best") == [2, 3]
        trainer.restore(best_checkpoint(tmp_path))
        keeper.keep_if_best(trainer, {"score": 5})
        assert kept(tmp_path, "best") == [2, 3]
        keeper.keep_if_best(trainer, {"score": 4})
    assert sorted(one.name for one in tmp_path.glob("checkpoints/0*")) == ["000002", "000002-1"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--best-by", "episode_reward"], "Did you mean 'episode_reward_m"),
        (["--best-by", SCORE], "needs 'evaluation_interval'"),
        (["--keep-best", 2], "'best_by' must name"),
        (["--best-by", "timesteps_total", "--best-mode", "low"], "Choose from: max, min"),
    ],
)
def test_a_ranking_that_cannot_work_is_refused(tmp_path, flags, cause):
    done = rollflow(
        "train", "--run", "PPO", "--env", "CartPole-v1", *flags, "--out", tmp_path / "r"
    )
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "r").exists()


def test_a_run_that_ends_without_a_best_says_so(tmp_path):
    flags = "--config", json.dumps(SMALL | {"evaluation_interval": 5}), "--best-by", SCORE
    done = rollflow(
        "train", "--run", "PPO", *flags, "--stop", "{timesteps_total: 1}", "--out", tmp_path
    )
    assert "has no best checkpoint: no result has had a number" in done.stderr


def test_an_index_names_only_folders_beside_it(tmp_path):
    with pytest.raises(ConfigError, match="trained with --best-by"):
        load_policy(tmp_path, best=True)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/index.json").write_text('{"last": [{"folder": "..", "iteration": 1}]}')
    with pytest.raises(ConfigError, match="Cannot read"):
        KeptCheckpoints(tmp_path, keep_last=1)


class Draws(gymnasium.Env):
    """Pays its starting number at once. A policy's actions then use up more or fewer numbers."""

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.np_random.random() + np.random.random()
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), {}

    def step(self, action):
        self.np_random.random(action), np.random.random(action)
        return np.zeros(4, np.float32), self.start, True, False, {}


def draws_in_threes(_):
    return gymnasium.vector.SyncVectorEnv([Draws] * 3)


@pytest.mark.parametrize("env", [Draws, draws_in_threes])
def test_each_episode_starts_alike_for_any_policy_and_iteration(env):
    def starts(trainer_class, **config):
        with trainer_class({"env": env, "train_batch_size": 48, **config}) as trainer:
            before = trainer.evaluate(7)["evaluation"]["episode_rewards"]
            trainer.train()
            return before, trainer.evaluate(7)["evaluation"]["episode_rewards"]

    first, later = starts(PPOTrainer, seed=1, evaluation_seed=0)
    assert first == later and len(set(first)) == 7
    assert starts(DQNTrainer, evaluation_seed=0) == (first, first)
    assert not set(starts(PPOTrainer, evaluation_seed=1)[0]) & set(first)
    assert not set.intersection(*map(set, starts(PPOTrainer, seed=1)))


def test_envpool_too_starts_each_episode_alike():
    config = {"env": "envpool/Pendulum-v1", "evaluation_seed": 0, "train_batch_size": 64}
    with PPOTrainer(config) as trainer:
        first, second = (trainer.evaluate(3)["evaluation"]["episode_rewards"] for _ in range(2))
    assert first == second and len(set(first)) == 3


class Notes(Callbacks):
    def on_episode_end(self, *, worker):
        (worker.run_folder / f"worker-{worker.worker_index}").touch()

    def on_train_result(self, *, trainer):
        (trainer.run_folder / "trainer").touch()


def test_callbacks_know_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = json.dumps(SMALL | {"callbacks": f"{__name__}:Notes", "evaluation_interval": 1})
    rollflow("train", "--run", "PPO", "--config", config, "--stop", "{training_iteration: 1}")
    [folder] = tmp_path.glob("runs/*")
    assert {"worker-0", "trainer", "result.json"} <= {one.name for one in folder.iterdir()}


@slow
def test_under_tune_the_folder_is_the_trials_on_every_worker(tmp_path, ray_cluster):
    from ray import tune

    config = SMALL | {"callbacks": Notes, "num_workers": 1}
    tune.run(PPOTrainer, config=config, stop={"training_iteration": 1}, storage_path=str(tmp_path))
    [results] = tmp_path.rglob("result.json")
    assert {"worker-1", "trainer"} <= {one.name for one in results.parent.iterdir()}
