"""However a run ends, it saves what it learned, in a folder of its own that others cannot read."""

import errno
import functools
import json
import os
import pathlib
import signal
import subprocess
import time

import gymnasium
import pytest

from rollflow.cli import run_folder
from tests.cli.test_train import FLAGS, QUICK, results, start, train

pytestmark = pytest.mark.slow

SMALL = {"train_batch_size": 64, "num_sgd_iter": 1, "compile": False}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_and_had():
    manifest = json.loads(pathlib.Path("out/checkpoint/checkpoint.json").read_text())
    return manifest["training_iteration"], len(results(pathlib.Path("out")))


def await_results(process, count):
    file = pathlib.Path("out/result.json")
    while not (file.exists() and file.read_text().count("\n") >= count):
        assert process.poll() is None
        time.sleep(0.05)


class Faulty(gymnasium.Wrapper):
    """One worker's copy raises or hangs after some steps."""

    def __init__(self, env_config):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.settings, self.steps = env_config, 0

    def step(self, action):
        self.steps += 1
        if self.settings.worker_index == self.settings["worker"] and self.steps > 20:
            if self.settings["fault"] == "raise":
                raise ZeroDivisionError("in the simulator")
            time.sleep(300)
        return self.env.step(action)


def faulty(run, fault, worker, **config):
    config |= {"env_config": {"fault": fault, "worker": worker}, "compile": False}
    return (
        "--run",
        run,
        "--env",
        f"{__name__}:Faulty",
        "--config",
        json.dumps(config),
        "--out",
        "out",
    )


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGHUP, 1), (signal.SIGUSR1, 0)])
def test_a_closed_terminal_or_a_schedulers_signal_saves_the_last_iteration(number, workers):
    arguments = [*FLAGS, "--config", json.dumps(SMALL | {"num_workers": workers}), "--out", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)  # As nohup would ignore it.
    with start(*arguments, start_new_session=True, preexec_fn=heed, **pipes) as process:
        await_results(process, 3)
        process.stdout.close()
        await_results(process, saved_and_had()[1] + 3)
        os.killpg(process.pid, number)
    saved, had = saved_and_had()
    assert (process.returncode, saved) == (128 + number, had)
    state = json.loads(next(pathlib.Path("out/checkpoint").glob("state.*.json")).read_text())
    assert state["workers"][-1]["sampler"] is not None


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_that_raises_leaves_a_checkpoint_of_the_last_iteration(workers):
    with start(
        *faulty("PPO", "raise", workers, num_workers=workers, **SMALL), stderr=subprocess.PIPE
    ) as process:
        assert b"in the simulator" in process.communicate()[1]
    assert (process.returncode, saved_and_had()) == (1, (2, 2))


@pytest.mark.parametrize(
    "arguments",
    [
        faulty("PPO", "hang", 0, **SMALL),
        faulty("PPO", "hang", 1, num_workers=1, **SMALL),
        faulty("IMPALA", "hang", 1, num_workers=2, train_batch_size=64, rollout_fragment_length=8),
    ],
    ids=["the driver", "a synchronous worker", "one of two"],
)
def test_one_ctrl_c_saves_although_an_environment_hangs(arguments):
    with start(*arguments, stdout=subprocess.DEVNULL) as process:
        try:
            await_results(process, 2)
            process.send_signal(signal.SIGINT)
            assert process.wait(200) == 130  # The environment sleeps for longer.
        finally:
            process.kill()
    saved, had = saved_and_had()
    assert saved == had >= 2


def test_results_that_cannot_be_written_end_the_run_with_a_checkpoint(monkeypatch):
    def full(self, result):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(run_folder.RunFolder, "write", full)
    done = train(*QUICK, "--out", "out")
    assert (done.exit_code, "No space left" in done.output, saved_and_had()) == (1, True, (1, 0))


def test_runs_that_start_in_one_second_get_folders_of_their_own(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "now")
    assert len({run_folder.new_default_folder("a") for _ in range(3)}) == 3


def test_a_name_of_ninety_chinese_characters_runs(tmp_path):
    experiment = {"run": "PPO", "env": "CartPole-v1", "stop": {"training_iteration": 1}}
    (tmp_path / "e.json").write_text(json.dumps({"实" * 90: experiment | {"config": SMALL}}))
    assert train("e.json").exit_code == 0
    assert len(results(*(tmp_path / "runs").iterdir())) == 1


def test_no_other_user_can_read_a_file_that_holds_the_env_config(tmp_path):
    key = 987_654_321
    config = json.dumps(SMALL | {"env_config": {"max_episode_steps": key}})
    train(*FLAGS, "--config", config, "--stop", '{"training_iteration": 1}', "--out", "out")
    holding = [f for f in tmp_path.rglob("*") if f.is_file() and b"%d" % key in f.read_bytes()]
    assert len(holding) >= 3 and {file.stat().st_mode & 0o777 for file in holding} == {0o600}
