import json
import math
import os
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.utils import flatten_dict
from typer.testing import CliRunner

from rollflow import Callbacks, ConfigError, load_policy
from rollflow.algorithms import A2CTrainer, PPOTrainer
from rollflow.cli.commands import app
from rollflow.cli.stopping import StopCriteria
from rollflow.envs import CountingEnv
from rollflow.results.runs import find_runs, grouped
from rollflow.training.result_keys import awaited_groups
from rollflow.training.tune_results import for_tune
from rollflow.training.tuning import settings_digest
from tests.helpers import assert_same

SMALL = {"env": CountingEnv, "seed": 0, "compile": False, "train_batch_size": 16}
SMALL |= {"num_envs_per_worker": 1}
SCORE = "evaluation/episode_reward_mean"


def iteration_of(checkpoint):
    return json.loads(Path(checkpoint.path, "checkpoint.json").read_text())["training_iteration"]


class Logging(PPOTrainer):
    def log_result(self, result):
        result["logged_evaluation"] = "evaluation" in result


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 1])
def test_tunes_best_checkpoint_is_one_that_was_evaluated(ray_cluster, tmp_path, keep):
    keeping = {"num_to_keep": keep, "checkpoint_score_attribute": SCORE} if keep else {}
    results = tune.Tuner(
        Logging,
        param_space=SMALL | {"evaluation_interval": 2, "evaluation_duration": 1},
        tune_config=tune.TuneConfig(metric=SCORE, mode="max", scheduler=ASHAScheduler()),
        run_config=tune.RunConfig(
            stop={"training_iteration": 3},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, **keeping),
            storage_path=str(tmp_path),
            verbose=0,
        ),
    ).fit()
    [result], analysis = results, results._experiment_analysis
    for mode in ("max", "min"):
        assert iteration_of(result.get_best_checkpoint(SCORE, mode)) == 2
        assert iteration_of(analysis.get_best_checkpoint(analysis.trials[0], SCORE, mode)) == 2
        assert analysis.trials[0].metric_analysis[SCORE][mode] == 6
    assert math.isnan(result.metrics["evaluation"]["episode_reward_mean"])
    assert result.metrics["latest_evaluation"]["training_iteration"] == 2
    assert result.metrics["logged_evaluation"]


class Success(Callbacks):
    def on_episode_end(self, *, episode):
        episode.custom_metrics["success"] = 1.0


def sweep(tmp_path, metric, length, trainer=PPOTrainer, **options):
    config = SMALL | {"callbacks": Success, "env_config": {"length": length}}
    options |= {"metric": metric, "mode": "max", "storage_path": str(tmp_path), "verbose": 0}
    return tune.run(trainer, config=config, **options)


@pytest.mark.slow
def test_tune_waits_for_a_custom_metric_and_exports(ray_cluster, tmp_path):
    metric = "custom_metrics/success_mean"
    options = {"stop": {metric: 1}, "scheduler": ASHAScheduler(), "export_formats": ["checkpoint"]}
    analysis = sweep(tmp_path, metric, 40, **options)
    assert analysis.best_result["training_iteration"] == 3
    assert analysis.best_dataframe[metric].isna().tolist() == [True, True, False]


@pytest.mark.slow
def test_a_mistyped_metric_ends_the_sweep_once_enough_episodes_have(ray_cluster, tmp_path):
    with pytest.raises(Exception, match="did not include the specified metric"):
        sweep(tmp_path, "custom_metrics/sucess_mean", 1)


def test_a_custom_metric_stays_when_no_recent_episode_has_it():
    class Once(Callbacks):
        def on_episode_end(self, *, episode):
            if episode.last_obs[0] == 0:
                episode.custom_metrics["first"] = 1.0

    config = SMALL | {"callbacks": Once, "metrics_num_episodes_for_smoothing": 1}
    with PPOTrainer(config) as trainer:
        first, second = (trainer.train()["custom_metrics"]["first_mean"] for _ in range(2))
    assert first == 1 and math.isnan(second)


@pytest.mark.slow
def test_trials_share_a_line_only_if_they_differ_in_their_seeds(ray_cluster, tmp_path):
    options = {"stop": {"training_iteration": 1}, "storage_path": str(tmp_path), "verbose": 0}
    options |= {"trial_dirname_creator": lambda trial: trial.trial_id, "reuse_actors": True}
    options |= {"max_concurrent_trials": 1}
    config = SMALL | {"seed": tune.grid_search([0, 1])}
    for trainer in (PPOTrainer, A2CTrainer):
        tune.run(trainer, config=config, **options)
    groups = grouped(find_runs([tmp_path], ["episode_reward_mean"]))
    lines = sorted((label.partition(",")[0], len(runs)) for label, runs in groups)
    assert lines == [("A2CTrainer", 2), ("PPOTrainer", 2)]


def test_the_digest_goes_by_code_and_not_by_seeds():
    def of(scale, seed=0):
        return settings_digest({"seed": seed, "env": lambda config: scale, "model": {"k": [1]}})

    assert of(1) == of(1, seed=5) != of(2)


def test_what_is_inherited_works_outside_tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Logging(SMALL | {"evaluation_interval": 1, "evaluation_duration": 1}) as trainer:
        fresh = trainer.get_weights()
        results = trainer.train_buffered(math.inf, max_buffer_length=2)
        assert [result["logged_evaluation"] for result in results] == [True, True]
        state = trainer.get_state()
        assert (state["iteration"], state["timesteps_total"], state["episodes_total"]) == (
            2,
            32,
            10,
        )
        assert trainer.get_current_ip_pid() == ("127.0.0.1", os.getpid())
        assert trainer.get_auto_filled_metrics()["iterations_since_restore"] == 2
        assert (trainer.training_iteration, trainer.get_config()) == (2, trainer.config)
        assert (trainer.trial_id, trainer.trial_name) == ("default", "default")
        assert (trainer.logdir, trainer.trial_resources, trainer.is_actor()) == (None, None, False)
        with pytest.raises(RuntimeError, match="set up already"):
            trainer.setup(SMALL)
        with pytest.raises(ConfigError, match="export_dir"):
            trainer.export_model("checkpoint")
        with pytest.raises(ConfigError, match="'h5'"):
            trainer.export_model("h5", tmp_path)
        assert not list(tmp_path.iterdir())
        written = trainer.export_model(["checkpoint", "onnx"], tmp_path)
        assert Path(written["onnx"], "default_policy.onnx").is_file()
        assert_same(
            load_policy(written["checkpoint"]).get_weights(), trainer.get_policy().get_weights()
        )
        assert trainer.reset(SMALL)
        assert_same(trainer.get_weights(), fresh)
        assert trainer.train()["training_iteration"] == 1


def test_every_public_member_of_trainable_has_been_looked_at():
    known = """cleanup default_resource_request export_model get_auto_filled_metrics get_config
        get_current_ip_pid get_state is_actor iteration load_checkpoint log_result logdir reset
        reset_config resource_help restore save save_checkpoint setup step stop train
        train_buffered training_iteration trial_id trial_name trial_resources"""
    assert [name for name in dir(tune.Trainable) if name[0] != "_"] == known.split()


class Late(Callbacks):
    def on_train_result(self, *, result):
        if result["training_iteration"] >= 3:
            result["mine"] = 1


@pytest.mark.parametrize(
    ("callbacks", "key"), [("Late", "mine"), ("Success", "custom_metrics/success_mean")]
)
def test_a_late_key_stops_a_run_and_is_logged_and_plotted(callbacks, key, tmp_path):
    config = SMALL | {"env": "rollflow.envs:CountingEnv", "env_config": {"length": 40}}
    config["callbacks"] = f"{__name__}:{callbacks}"
    flags = ["--run", "PPO", "--stop", json.dumps({key: 0})]
    flags += ["--config", json.dumps(config), "--out", str(tmp_path)]
    done = CliRunner().invoke(app, ["train", *flags], catch_exceptions=False)
    assert f"{key} reached" in done.stdout
    [found] = find_runs([tmp_path], [key])
    assert [result[key] is None for result in found.results] == [True, True, False]
    assert key.encode() in next(tmp_path.glob("events.out.*")).read_bytes()


def test_a_stop_key_that_never_comes_ends_only_a_run_that_nothing_else_would():
    def results_until_refused(goals):
        criteria = StopCriteria(goals, has_own_keys=True)
        for number in range(1, 200):
            try:
                criteria.met_by({"training_iteration": number, "episodes_total": number}, [])
            except ConfigError:
                return number
        return None

    assert results_until_refused({"mine": 1}) == 100
    assert results_until_refused({"custom_metrics/sucess_mean": 1}) == 100
    assert results_until_refused({"episode_reward_men": 1}) == 1
    assert results_until_refused({"mine": 1, "training_iteration": 1000}) is None


def test_a_learners_key_is_awaited_until_its_policy_has_learned():
    result = {"episodes_total": 100, "info": {"learner": {"a": {}}}}
    flat = flatten_dict(for_tune(result, awaited_groups(result, ["a", "b"])))
    assert math.isnan(flat["info/learner/b/loss"])
    assert "info/learner/a/loss" not in flat
