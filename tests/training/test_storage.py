"""A folder always holds one whole checkpoint, wherever it is and whoever else uses it."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest

from rollflow import CheckpointError, ConfigError, load_policy
from rollflow.algorithms import ContinuousTrainer, PPOTrainer
from rollflow.training.checkpoints import files, storage
from tests.helpers import assert_same, run_python

CONFIG = {"env": "CartPole-v1", "seed": 0, "train_batch_size": 16, "num_sgd_iter": 1}
CONFIG |= {"num_envs_per_worker": 1, "model": {"fcnet_hiddens": [4]}}

SHARING = """
    import contextlib, os, random, signal, sys, time
    import numpy as np
    from rollflow import load_policy
    from rollflow.algorithms import PPOTrainer
    from rollflow.training.checkpoints import storage

    folder, rounds, rng = sys.argv[1], int(sys.argv[3]), random.Random(0)
    if sys.argv[4] == "no locks":
        storage.LocalFolder.locked = lambda self, to_write: contextlib.nullcontext(False)
    trainer = PPOTrainer(eval(sys.argv[2]))
    policy = trainer.get_policy()

    def save(mark):
        policy.set_weights({n: np.full_like(w, mark) for n, w in policy.get_weights().items()})
        policy.hyper["lr"] = mark
        trainer.save(folder)

    def saver(mark):
        if pid := os.fork():
            return pid
        try:
            for mark in range(mark, mark + 1000):
                save(mark)
                time.sleep(0.02)
        finally:
            os._exit(1)

    save(0)
    marks, savers = set(), [saver(1), saver(1001)]
    for number in range(2, rounds + 2):
        time.sleep(rng.uniform(0, 0.03))
        os.kill(victim := savers.pop(rng.randrange(2)), signal.SIGKILL)
        assert os.waitpid(victim, 0)[1] == signal.SIGKILL, "a save raised"
        savers.append(saver(1000 * number))
        if number % 2:
            trainer.restore(folder)
        read = policy if number % 2 else load_policy(folder)
        [mark] = {read.hyper.value("lr"), *(w.flat[0] for w in read.get_weights().values())}
        marks.add(mark)
    for pid in savers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    save(0)
    print(len(marks))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("locks", "rounds"), [("locks", 500), ("no locks", 100)])
def test_two_savers_that_are_killed_and_a_reader_share_a_folder(locks, rounds, tmp_path):
    different = int(run_python(SHARING, tmp_path, CONFIG, rounds, locks))
    assert different > rounds / 10
    if locks == "locks":
        listed = files._names(files.manifest_in(storage.folder_at(tmp_path)))
        assert set(os.listdir(tmp_path)) == {*listed, files.MANIFEST, storage.LOCK}


@pytest.fixture(scope="module")
def s3():
    """The query of an address on a local S3 server. With it, no other host is asked anything."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            patch.setenv(name, "true")
        while server.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
        server.kill()


def test_an_address_is_reached_or_the_save_fails(s3, tmp_path, monkeypatch):
    from pyarrow.fs import FileSystem

    monkeypatch.chdir(tmp_path)
    address = f"s3://bucket/run{s3}"
    with PPOTrainer(CONFIG) as trainer:
        with pytest.raises(OSError, match="bucket"):
            trainer.save(address)
        with pytest.raises(CheckpointError, match="Cannot reach nowhere://x"):
            trainer.save("nowhere://x")
        FileSystem.from_uri(f"{address}&allow_bucket_creation=true")[0].create_dir("bucket")
        for _ in range(2):
            trainer.train()
            saved, weights = trainer.save(address), trainer.get_policy().get_weights()
        trainer.train()
        trainer.restore(saved)
        assert trainer.iteration == 2
    assert_same(load_policy(address).get_weights(), weights)
    folder = storage.folder_at(address)
    assert folder.ages().keys() == {files.MANIFEST, *files._names(files.manifest_in(folder))}
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_run_with_workers_resumes_from_an_address_in_a_new_process(s3, tmp_path, ray_cluster):
    from pyarrow.fs import FileSystem

    address, config = f"s3://resumed/run{s3}", CONFIG | {"num_workers": 1}
    FileSystem.from_uri(f"{address}&allow_bucket_creation=true")[0].create_dir("resumed")
    with PPOTrainer(config) as trainer:
        trainer.train()
        trainer.save(address)
        trainer.train()
        uninterrupted = trainer.get_policy().get_weights()
    resuming = """
        import sys
        from rollflow.algorithms import PPOTrainer

        with PPOTrainer(eval(sys.argv[1])) as trainer:
            trainer.restore(sys.argv[2])
            trainer.train()
            trainer.save(sys.argv[2])
    """
    run_python(resuming, config, address, cwd=tmp_path)
    assert_same(load_policy(address).get_weights(), uninterrupted)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_continuous_run_never_replaces_another_runs_checkpoint(tmp_path, ray_cluster):
    def trainer_in(folder):
        config = {"env": "CartPole-v1", "learning_starts_episodes": 1, "publish_interval": 1}
        return ContinuousTrainer(
            config | {"num_workers": 0, "checkpoint_dir": str(tmp_path / folder)}
        )

    with trainer_in("a") as first, trainer_in("b") as second:
        first.train()
        first.save(tmp_path / "early")
        first.train()
        second.train()
    before = (tmp_path / "a/checkpoint.json").read_text()
    with trainer_in("a") as trainer:
        trainer.restore(tmp_path / "b")
        with pytest.raises(ConfigError, match="another run's checkpoint"):
            trainer.train()
    assert (tmp_path / "a/checkpoint.json").read_text() == before
    with trainer_in("a") as trainer:
        trainer.restore(tmp_path / "early")
        assert trainer.train()["training_iteration"] == 2

    with trainer_in("c") as first:
        (second := trainer_in("c")).train()
        first.train()
    with pytest.raises(ConfigError, match="another run's checkpoint"):
        second.stop()
