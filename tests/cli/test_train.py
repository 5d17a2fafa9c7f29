import json
import os
import pty
import signal
import struct
import subprocess
import sys
import time

import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event
from typer.testing import CliRunner

from rollflow.cli.commands import app
from rollflow.workers import worker_set
from tests.helpers import child_environment, run_python

FLAGS = ["--run", "pPo", "--env", "CartPole-v1"]
QUICK = [*FLAGS, "--config", '{"train_batch_size": 256}', "--stop", '{"training_iteration": 2}']


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)


def results(folder):
    def refuse(constant):
        raise ValueError(constant)

    lines = (folder / "result.json").read_text().splitlines(keepends=True)
    assert all(line.endswith("\n") for line in lines)
    return [json.loads(line, parse_constant=refuse) for line in lines]


def events(folder):
    [file] = folder.glob("events.out.tfevents.*")
    data = file.read_bytes()
    while data:
        [size] = struct.unpack("<Q", data[:8])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_a_run_writes_results_params_and_events(tmp_path):
    done = train(*QUICK)
    [folder] = (tmp_path / "runs").iterdir()
    assert done.exit_code == 0
    assert "iteration 2  steps 512" in done.stdout and "\x1b" not in done.stdout
    assert [result["timesteps_total"] for result in results(folder)] == [256, 512]
    assert json.loads((folder / "params.json").read_text())["config"]["gamma"] == 0.99
    logged = {e.step: {v.tag: v.simple_value for v in e.summary.value} for e in events(folder)}
    assert logged[512]["episode_reward_mean"] == pytest.approx(
        results(folder)[1]["episode_reward_mean"]
    )


def test_nan_is_written_as_null(tmp_path):
    train("--run", "PPO", "--env", "Pendulum-v1", *QUICK[4:], "--out", "out")
    assert results(tmp_path / "out")[0]["episode_reward_mean"] is None


def test_a_run_is_never_overwritten(tmp_path):
    train(*QUICK, "--out", "out")
    before = {file: file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()}
    done = train(*QUICK, "--out", "out")
    assert (done.exit_code, "already holds a run" in done.stderr) == (2, True)
    assert {f: f.read_bytes() for f in (tmp_path / "out").rglob("*") if f.is_file()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--run", "PP0"], "Did you mean 'PPO'"),
        (["--env", "Cartpole-v1"], "Did you mean 'CartPole-v1'"),
        (["--config", '{"num_workers": 2, "lr_shedule": 1}'], "Did you mean 'lr_schedule'"),
        (["--config", '{"num_workers": 2, "train_batch_size": 1e13}'], "GiB"),
        (["--config", '{"num_workers": 2, "model": {"conv_filters": [[1, 1, 1]]}}'], "no image"),
        (["--config", '{"lr": '], "--config, line 1"),
        (["--config", "[1]"], "must be a dictionary"),
        (["--stop", '{"episode_return_mean": 1}'], "Did you mean 'episode_reward_mean'"),
        (["--stop", '{"timesteps_total": "soon"}'], "needs a number"),
        (["--out", "/dev/null/out"], "Cannot write"),
        (["--out", "s3://bucket/run"], "it is an address"),
        (["missing.yaml"], "Cannot read missing.yaml"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_set, "reserve", None)
    done = train(*FLAGS, *arguments)
    [line] = done.stderr.splitlines()
    assert (done.exit_code, message in line) == (2, True), line
    assert list(tmp_path.iterdir()) == []


def test_a_stop_key_that_the_plan_never_gives_ends_the_run():
    done = train(*FLAGS, "--stop", '{"info/learner/default_policy/learner_stats/entropi": 1}')
    assert (done.exit_code, "learner_stats/entropy'?" in done.stderr) == (2, True)


def test_experiments_are_all_checked_and_their_names_stay_text(tmp_path):
    entry = {"run": "A2C", "env": "CartPole-v1", "stop": {"timesteps_total": 1}}
    file = tmp_path / "two.json"
    file.write_text(json.dumps({"a": entry, "b": entry | {"env": "Nope-v0"}}))
    assert train(file, "--out", "out").exit_code == 2
    assert not (tmp_path / "out").exists()
    file.write_text(json.dumps({"a": entry, "../[red]\x1b[2J": entry}))
    assert "../[red]\\x1b[2J" in train(file, "--out", "out").stdout
    assert sorted(folder.name for folder in (tmp_path / "out").iterdir()) == ["_red_2J", "a"]


def start(*arguments, **options):
    command = [sys.executable, "-m", "rollflow", "train", *arguments]
    return subprocess.Popen(command, env=child_environment(TERM="xterm"), **options)


def test_a_terminal_gets_the_live_panel():
    ours, theirs = pty.openpty()
    with start(*QUICK, stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096) or os.read(-1, 1)
    os.close(ours)
    assert process.returncode == 0
    assert "pPo-CartPole-v1 ─" in shown.decode() and "━" in shown.decode()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_whole_lines_a_checkpoint_and_no_process(tmp_path, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [*FLAGS, "--config", '{"num_workers": 2}', "--out", "out"]
    with start(*arguments, start_new_session=True, **pipes) as process:
        next(line for line in process.stdout if line.startswith("iteration 2"))
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (128 + number, False), errors
    saved = json.loads((tmp_path / "out/checkpoint/checkpoint.json").read_text())
    assert len(results(tmp_path / "out")) == saved["training_iteration"] >= 2
    assert len(children) > 2
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_an_interrupt_while_ray_starts_is_as_clean(tmp_path):
    arguments = [*FLAGS, "--config", '{"num_workers": 1}', "--out", "out"]
    with start(*arguments, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        while not psutil.Process(process.pid).children():
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert (tmp_path / "out/checkpoint/checkpoint.json").exists()


def test_help_imports_no_framework():
    printed = run_python("""
        import sys
        from rollflow.cli.commands import app
        app(["train", "--help"], standalone_mode=False)
        print({"ray", "torch"} & sys.modules.keys())
    """)
    assert "--stop" in printed and printed.endswith("set()\n")
