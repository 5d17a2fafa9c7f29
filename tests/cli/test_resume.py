import errno
import json

import pytest
from typer.testing import CliRunner

from rollflow import Callbacks, load_policy
from rollflow.cli import training_run
from rollflow.cli.commands import app
from rollflow.cli.documents import format_yaml, parse_yaml
from rollflow.cli.run_folder import RunFolder
from rollflow.training.checkpoints import files, storage
from tests.cli.test_train import FLAGS, results, train
from tests.helpers import assert_same

CONFIG = {"train_batch_size": 128, "seed": 0}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def until(iteration):
    return "--stop", json.dumps({"training_iteration": iteration})


def start(out, iterations, *flags, **config):
    return train(
        *FLAGS, "--config", json.dumps(CONFIG | config), *until(iterations), "--out", out, *flags
    )


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_resuming_needs_only_the_folder_and_equals_one_run(tmp_path):
    start("straight", 4)
    start("resumed", 2)
    assert "after iteration 2" in train("--resume", "--out", "resumed", *until(4)).stdout
    assert_same(*(load_policy(out).get_weights() for out in ("straight", "resumed")))
    assert "reached 4" in train("--resume", "--out", "resumed").stdout
    assert [result["training_iteration"] for result in results(tmp_path / "resumed")] == [
        1,
        2,
        3,
        4,
    ]
    train("--resume", "--out", "resumed", "--config", '{"lr": 0}', *until(5))
    assert_same(*(load_policy(out).get_weights() for out in ("straight", "resumed")))


class Crashing(Callbacks):
    at = 6

    def on_train_result(self, *, trainer):
        assert trainer.iteration != self.at


@pytest.mark.parametrize(("flags", "saved"), [(["--checkpoint-freq", "3"], 3), ([], 5)])
def test_after_a_crash_results_past_the_checkpoint_are_set_aside(
    tmp_path, monkeypatch, flags, saved
):
    monkeypatch.setattr(training_run, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(
        training_run.TrainingRun, "_save_after_failure", lambda _: None
    )  # As if killed.
    with pytest.raises(AssertionError):
        start("out", 7, *flags, callbacks=f"{__name__}:Crashing")
    with open("out/result.json", "a") as file:
        file.write('{"half a li')
    monkeypatch.setattr(Crashing, "at", None)
    assert f"after iteration {saved}" in train("--resume", "--out", "out").stdout
    assert [result["training_iteration"] for result in results(tmp_path / "out")] == [*range(1, 8)]
    assert len((tmp_path / "out/result.superseded.json").read_text().splitlines()) == 6 - saved


def test_a_run_that_failed_before_any_result_does_not_block_its_retry(monkeypatch):
    monkeypatch.setattr(Crashing, "at", 1)
    with pytest.raises(AssertionError):
        start("out", 1, callbacks=f"{__name__}:Crashing")
    assert start("out", 1).exit_code == 0


def test_a_resume_that_is_refused_changes_nothing(tmp_path):
    start("out", 1)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for arguments, message in [
        ([], "needs --out"),
        (["--out", "elsewhere"], "holds no run"),
        (["--out", "out", "--env", "Acrobot-v1"], "observation_space"),
    ]:
        done = train("--resume", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    holder = RunFolder(tmp_path / "out", resume=True)
    assert "still going" in train("--resume", "--out", "out").stderr
    holder.close()
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_the_saved_experiment_reads_back_the_same():
    data = {"a": ["1e3", "None", "010", "no", 1e-4, 1e22, float("inf"), None, {1: "é\n"}]}
    assert parse_yaml(format_yaml(data), "text") == data


def test_evaluate_prints_json():
    callbacks = "tests.training.test_resume:Counting"
    start("out", 1, env_config={"max_episode_steps": 5}, callbacks=callbacks)
    measured = json.loads(command("evaluate", "out", "--episodes", "3").stdout)
    assert (measured["episodes_this_iter"], measured["episode_reward_mean"]) == (3, 5)
    assert measured["custom_metrics"]["steps_mean"] == 5
    for arguments in (["nowhere"], ["out", "--env", "Acrobot-v1"], ["out", "--episodes", "0"]):
        assert command("evaluate", *arguments).exit_code == 2


def test_explain_prints_the_plan():
    assert "ppo.py" in command("explain", *FLAGS).stdout
    assert command("explain", *FLAGS, "--format", "dot").stdout.startswith("digraph")
    assert command("explain", *FLAGS, "--format", "svg").exit_code == 2


def test_a_new_stop_replaces_the_one_that_was_met(tmp_path):
    start("out", 1)
    train("--resume", "--out", "out", "--stop", '{"timesteps_total": 384}')
    assert len(results(tmp_path / "out")) == 3


def test_a_full_disk_does_not_end_a_run_early_and_is_named_at_its_end(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    start("out", 1)
    monkeypatch.setattr(storage, "write_file", full)
    done = train("--resume", "--out", "out", "--checkpoint-freq", "1", *until(3))
    assert (done.exit_code, len(results(tmp_path / "out"))) == (1, 3)
    assert done.output.count("No space left") == 3
    assert files.manifest_in(storage.folder_at("out/checkpoint"))["training_iteration"] == 1
