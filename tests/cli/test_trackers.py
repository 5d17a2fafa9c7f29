import json
import struct

import pytest

from rollflow.core import stop_ray
from tests.cli.commands import results_in, rollflow

pytestmark = pytest.mark.slow
PPO = "--run", "PPO", "--env", "CartPole-v1", "--set", "train_batch_size=256"
Y = "episode_reward_mean"


@pytest.fixture(autouse=True)
def _kept_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    # After 7 bytes of its own, the file is LevelDB's log: blocks of 32 KiB with records in chunks.
    for file in sorted(folder.rglob("offline-run-*/*.wandb")):
        data, at, record = file.read_bytes(), 7, b""
        while at < len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # A whole record, or its last chunk.
                yield Record.FromString(record)
                record = b""


def logged(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_is_one_run_in_both_trackers(tmp_path):
    from mlflow import MlflowClient

    flags = "--track", "mlflow", "--track", "wandb", "--stop", "{training_iteration: 2}"
    assert rollflow("train", *PPO, *flags, "--out", "run").exit_code == 0
    flags = "--resume", "--stop", "{training_iteration: 3}", "--set", "lr=0.5"
    assert rollflow("train", *flags, "--out", "run").exit_code == 0
    written = [(result["timesteps_total"], result[Y]) for result in results_in(tmp_path / "run")]
    assert len(written) == 3

    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("PPO-CartPole-v1").experiment_id])
    assert (run.info.status, run.data.params["train_batch_size"]) == ("FINISHED", "256")
    assert (
        sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, Y)) == written
    )
    assert "info/learner/default_policy/learner_stats/kl" in run.data.metrics

    records = list(wandb_records(tmp_path / "run"))
    history = [logged(record.history.item) for record in records if record.HasField("history")]
    assert [(row["timesteps_total"], row[Y]) for row in history] == written
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert any(logged(record.config.update).get("lr") == 0.5 for record in records)


def test_an_outage_costs_only_the_trackers_results(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    log = MlflowClient.log_batch
    monkeypatch.setattr(
        MlflowClient, "log_batch", lambda *a, **params: log(*a, **params) if params else 1 / 0
    )
    done = rollflow(
        "train", *PPO, "--track", "mlflow", "--stop", "{training_iteration: 2}", "--out", "r"
    )
    assert (done.exit_code, len(results_in(tmp_path / "r"))) == (0, 2)
    assert "mlflow is missing some results" in done.stderr
    assert "Did you mean 'wandb'" in rollflow("train", *PPO, "--track", "wanb").stderr


def test_tunes_own_callbacks_log_a_trial(tmp_path, request):
    from mlflow import MlflowClient
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.air.integrations.wandb import WandbLoggerCallback

    from rollflow.algorithms import PPOTrainer

    stop_ray()  # W&B logs from an actor, which must have this test's variables.
    request.addfinalizer(stop_ray)
    uri = f"sqlite:///{tmp_path}/tune.db"
    analysis = tune.run(
        PPOTrainer,
        config={"env": "CartPole-v1", "train_batch_size": 256},
        stop={"training_iteration": 2},
        callbacks=[
            MLflowLoggerCallback(uri, experiment_name="ppo"),
            WandbLoggerCallback(project="ppo", mode="offline", dir=str(tmp_path)),
        ],
        storage_path=str(tmp_path),
    )
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("ppo").experiment_id])
    assert run.data.metrics[Y] == analysis.trials[0].last_result[Y]
    history = [
        logged(one.history.item) for one in wandb_records(tmp_path) if one.HasField("history")
    ]
    assert history[-1][Y] == run.data.metrics[Y]
