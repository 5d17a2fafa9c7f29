import json
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from rollflow import Callbacks, ConfigError, build_trainer, load_policy, register_env
from rollflow.algorithms import PPOTrainer
from rollflow.envs import CountingEnv
from rollflow.execution import ParallelRollouts, StandardMetricsReporting, TrainOneStep
from rollflow.policies import PPOPolicy, register_model
from tests.helpers import child_environment, flat
from tests.policies.test_models import Small

SMALL = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 128, "num_sgd_iter": 1}


def run(trainer, tmp_path, **options):
    return tune.run(trainer, storage_path=str(tmp_path), verbose=0, **options)


def statistic(result, name):
    return result["info"]["learner"]["default_policy"]["learner_stats"][name]


@pytest.mark.slow
def test_a_grid_of_four_trials_of_a_custom_plan_with_workers_on_two_cpus(ray_cluster, tmp_path):
    def plan(workers, config):
        train_op = ParallelRollouts(workers).for_each(TrainOneStep(workers, None, config["epochs"]))
        return StandardMetricsReporting(train_op, workers, config)

    register_env("only-on-the-driver", lambda config: gymnasium.make("CartPole-v1"))
    register_model("also-only-there", Small)
    Mine = build_trainer(
        "Mine", default_policy=PPOPolicy, execution_plan=plan, default_config={"epochs": 1}
    )
    config = SMALL | {"env": "only-on-the-driver", "model": {"custom_model": "also-only-there"}}
    grid = {"lr": tune.grid_search([0.1, 0.2]), "epochs": tune.grid_search([1, 2])}
    analysis = run(
        Mine,
        tmp_path,
        config=config | grid | {"num_workers": 2},
        stop={"training_iteration": 2},
        checkpoint_freq=1,
    )
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * 4
    for trial in analysis.trials:
        result = trial.last_result
        assert (result["timesteps_total"], result["num_healthy_workers"]) == (256, 2)
        assert statistic(result, "cur_lr") == trial.config["lr"]
    assert type(load_policy(trial.checkpoint.path).model) is Small


def test_a_trial_declares_its_workers_and_one_that_cannot_fit_is_refused(ray_cluster):
    def bundles(**config):
        request = PPOTrainer.default_resource_request(config)
        return request and (request.head_bundle_is_empty, request.required_resources["CPU"])

    assert bundles() is bundles(num_workers=tune.choice([1, 2])) is None
    assert bundles(num_workers=1) == bundles(num_workers=4, num_cpus_per_worker=0.25) == (False, 2)
    assert bundles(num_workers=2) == (True, 2)
    with pytest.raises(ConfigError, match="3 workers, which needs 3 CPUs.*wait for ever"):
        bundles(num_workers=3)


@pytest.mark.slow
def test_workers_that_a_trials_own_resources_leave_out_fail_instead_of_hanging(
    ray_cluster, tmp_path
):
    cramped = tune.with_resources(PPOTrainer, {"cpu": 1})
    analysis = run(
        cramped, tmp_path, config=SMALL | {"num_workers": 1}, raise_on_failed_trial=False
    )
    assert "would wait for ever in a trial" in analysis.trials[0].get_error()


class Scoring(Callbacks):
    """Scores a trial by its learning rate, and notes how far each update moved the weights."""

    def on_learn_on_batch(self, *, policy):
        self.before = flat(policy.get_weights())

    def on_train_result(self, *, trainer, result):
        result["score"] = trainer.config["lr"]
        result["start"] = float(np.abs(self.before).sum())
        result["moved"] = float(
            np.abs(flat(trainer.get_policy().get_weights()) - self.before).max()
        )


@pytest.mark.slow
def test_a_tuner_with_random_search_and_asha_on_reused_actors(ray_cluster, tmp_path):
    gymnasium.register("DriversOwn-v0", lambda: CountingEnv())
    rates = iter([5e-3, 4e-3, 1e-5, 2e-5, 3e-5])
    space = {"lr": tune.sample_from(lambda _: next(rates)), "gamma": tune.uniform(0.9, 1)}
    scheduler = ASHAScheduler(max_t=4, grace_period=1, reduction_factor=2)
    results = tune.Tuner(
        PPOTrainer,
        param_space=SMALL | space | {"env": "DriversOwn-v0", "callbacks": Scoring},
        tune_config=tune.TuneConfig(
            metric="score", mode="max", scheduler=scheduler, num_samples=4, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert results.num_errors == 0
    lengths = [result.metrics["training_iteration"] for result in results]
    assert lengths[0] == 4 and max(lengths[2:]) < 4
    firsts = [result.metrics_dataframe.iloc[0] for result in results]
    assert len({first["pid"] for first in firsts}) < 4
    assert {(first["start"], first["timesteps_total"]) for first in firsts} == {
        (firsts[0]["start"], 128)
    }
    with PPOTrainer(results[0].config) as trainer:
        trainer.restore(results[0])
        assert trainer.iteration == 4


@pytest.mark.slow
def test_under_pbt_a_mutated_value_changes_the_next_update(ray_cluster, tmp_path):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: config | {"lr": config["lr"] / 2},
        synch=True,
    )
    config = SMALL | {"lr": tune.grid_search([0.0, 0.01]), "callbacks": Scoring}
    options = {"metric": "score", "mode": "max", "scheduler": scheduler, "reuse_actors": True}
    analysis = run(PPOTrainer, tmp_path, config=config, stop={"training_iteration": 3}, **options)
    worse, better = (trial.last_result for trial in analysis.trials)
    assert (statistic(worse, "cur_lr"), statistic(better, "cur_lr")) == (0.005, 0.01)
    assert (worse["start"], worse["timesteps_total"]) == (better["start"], 384)
    assert worse["moved"] == pytest.approx(better["moved"] / 2, rel=1e-3)


EXPERIMENT = """
import json, os, sys, time
import rollflow
from ray import tune
from rollflow.algorithms import PPOTrainer

folder, resuming = sys.argv[1], sys.argv[3] == "resume"

class Pausing(rollflow.Callbacks):
    def on_train_result(self, *, trainer):
        if trainer.iteration == 4 and not os.path.exists(folder + "/paused"):
            open(folder + "/paused", "w").close()
            time.sleep(300)

rollflow.start_ray()
analysis = tune.run(
    PPOTrainer, name="mine", config=json.loads(sys.argv[2]) | {"callbacks": Pausing},
    stop={"training_iteration": 6}, checkpoint_freq=1, storage_path=folder,
    resume=resuming, verbose=0,
)
if resuming:
    [trial] = analysis.trials
    print(trial.last_result["iterations_since_restore"], trial.checkpoint.path)
"""


@pytest.mark.slow
def test_an_interrupted_experiment_resumes_to_the_same_weights(tmp_path):
    command = [sys.executable, "-c", EXPERIMENT, tmp_path, json.dumps(SMALL)]
    with subprocess.Popen([*command, "start"], env=child_environment()) as process:
        while not (tmp_path / "paused").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    done = subprocess.run(
        [*command, "resume"], env=child_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    since_restore, checkpoint = done.stdout.splitlines()[-1].split()
    with PPOTrainer(SMALL) as straight:
        for _ in range(6):
            straight.train()
        expected = flat(straight.get_policy().get_weights())
    assert since_restore == "3"
    assert np.array_equal(flat(load_policy(checkpoint).get_weights()), expected)


def test_a_trial_reserves_real_gpus_and_no_fake_ones(ray_cluster, monkeypatch):
    def bundles(**config):
        return PPOTrainer.default_resource_request(config).bundles

    monkeypatch.setattr("rollflow.workers.cluster.nodes", lambda: [{"CPU": 8, "GPU": 2}])
    assert bundles(num_gpus=0.25) == [{"CPU": 1, "GPU": 0.25}]
    assert bundles(num_workers=2, num_gpus_per_worker=1)[1:] == [{"CPU": 1, "GPU": 1}] * 2
    assert bundles(num_workers=1, num_gpus=4, _fake_gpus=True) == [{"CPU": 1}] * 2
    with pytest.raises(ConfigError, match="3 GPUs.* with 1 node of 8 CPUs, 2 GPUs"):
        bundles(num_gpus=3)
