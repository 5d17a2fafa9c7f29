import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter, deque

import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load_file

from rollflow import CheckpointError, SampleBatch, load_policy
from rollflow.algorithms import A2CTrainer, PPOTrainer
from rollflow.core import pickling
from rollflow.core.pickling import Pickled
from rollflow.core.trust import Trust
from rollflow.envs import MatchingEnv
from rollflow.execution import ParallelRollouts, StandardMetricsReporting
from rollflow.policies import Categorical, PPOPolicy
from rollflow.training.checkpoints import descriptions, encoding
from rollflow.workers import PolicySpec
from tests.helpers import ROOT, assert_same, child_environment, run_python
from tests.policies.test_models import SPACES, Small, pixels

CONFIG = {
    "env": "CartPole-v1",
    "seed": 0,
    "train_batch_size": 64,
    "observation_filter": "MeanStdFilter",
}


@pytest.fixture
def trainer():
    with PPOTrainer(CONFIG) as trainer:
        trainer.train()
        yield trainer


def file_of(folder, pattern):
    [file] = folder.glob(pattern)
    return file


def truncate(pattern):
    return lambda folder: os.truncate(file_of(folder, pattern), 100)


def flip_last_byte(folder):
    data = (file := file_of(folder, "weights*")).read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(**changes):
    def apply(folder):
        manifest = json.loads((folder / "checkpoint.json").read_text())
        (folder / "checkpoint.json").write_text(json.dumps(manifest | changes))

    return apply


def saved_by(trainer_class, **changes):
    def apply(folder):
        with trainer_class(CONFIG | changes) as other:
            other.save(folder)

    return apply


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (truncate("checkpoint.json"), "truncated"),
        (truncate("weights*"), "weights-0.* is truncated"),
        (truncate("state*.json"), "truncated"),
        (truncate("state-0*.safetensors"), "truncated"),
        (flip_last_byte, "altered"),
        (edit(training_iteration=99), "altered"),
        (edit(version=99), "version, 99, is newer"),
        (edit(format="other"), "not a Rollflow checkpoint"),
        (lambda folder: (folder / "checkpoint.json").unlink(), "not a Rollflow checkpoint"),
        (lambda folder: file_of(folder, "weights*").unlink(), "cannot be read"),
        (shutil.rmtree, "no such folder"),
        (saved_by(PPOTrainer, env="Acrobot-v1"), r"observation_space is Box.*\(6,\).*\(4,\)"),
        (saved_by(PPOTrainer, model={"fcnet_hiddens": [8, 8]}), r"has shape \(8, 4\)"),
        (saved_by(PPOTrainer, observation_filter="NoFilter"), "normalizer.obs.rows is missing"),
        (saved_by(A2CTrainer), "holds a A2CPolicy"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_trainer_stays_as_it_was(
    trainer, tmp_path, spoil, reason
):
    trainer.save(tmp_path / "bad")
    spoil(tmp_path / "bad")
    trainer.train()
    before = trainer.get_policy().get_state(), trainer.iteration, repr(trainer.plan.get_state())
    with pytest.raises(CheckpointError, match=reason):
        trainer.restore(tmp_path / "bad")
    assert_same(
        (trainer.get_policy().get_state(), trainer.iteration, repr(trainer.plan.get_state())),
        before,
    )


def test_a_stage_that_refuses_its_state_undoes_the_whole_restore(tmp_path):
    class Fussy:
        """Hands out its live state, as `state_dict()` does."""

        calls = np.zeros(1)

        def __call__(self, batch):
            self.calls += 1

        def get_state(self):
            return self.calls

        def set_state(self, calls):
            self.calls[:] = calls
            if calls == 1:
                raise ValueError("not that one")

    def plan(workers, config):
        return StandardMetricsReporting(
            ParallelRollouts(workers).for_each(Fussy()), workers, config
        )

    with PPOTrainer.with_updates(execution_plan=plan)(CONFIG) as trainer:
        trainer.train()
        trainer.save(tmp_path)
        trainer.train()
        before = trainer.get_policy().get_state()
        with pytest.raises(CheckpointError, match=r"not that one.*for_each\(Fussy\)"):
            trainer.restore(tmp_path)
        assert_same(trainer.get_policy().get_state(), before)
        assert (Fussy.calls[0], trainer.train()["timesteps_total"]) == (2, 192)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_full_disk_at_any_point_leaves_the_previous_checkpoint(trainer, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    trainer.save(tmp_path)
    before, replace = contents(tmp_path), os.replace
    trainer.train()
    for failing in range(len(before) - 2):
        calls = iter(range(99))

        def fail(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "replace", fail)
            trainer.save(tmp_path)
        assert contents(tmp_path) == before
    trainer.save(tmp_path)
    assert len(contents(tmp_path)) == len(before) and contents(tmp_path).keys() & before.keys() == {
        "notes.txt",
        "checkpoint.json",
        "checkpoint.lock",
    }


KILLED_WHILE_SAVING = """
import itertools, os, signal, sys
from rollflow.algorithms import PPOTrainer

trainer = PPOTrainer(eval(sys.argv[2]))
for moment in range(12):
    trainer.save(f"{sys.argv[1]}/{moment}")
trainer.train()
for moment in range(12):
    if os.fork() == 0:
        calls = itertools.count()
        os.fsync = lambda _: next(calls) == moment and os.kill(os.getpid(), signal.SIGKILL)
        trainer.save(f"{sys.argv[1]}/{moment}")
        os._exit(0)
    print(os.wait()[1])
"""


def test_a_kill_at_any_point_leaves_one_whole_checkpoint(trainer, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path, repr(CONFIG)]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    kills = done.stdout.split().count(str(signal.SIGKILL.value))
    assert 5 < kills < 12, done.stderr
    iterations, files = [], len(os.listdir(trainer.save(tmp_path / "clean")))
    for moment in range(kills):
        trainer.restore(tmp_path / str(moment))
        iterations.append(trainer.iteration)
        trainer.train()
        assert len(os.listdir(trainer.save(tmp_path / str(moment)))) == files
    assert iterations == [0] * (kills - 1) + [1]


def test_weights_are_plain_safetensors_and_what_save_returns_restores(trainer, tmp_path):
    saved = trainer.save(tmp_path)
    assert_same(load_file(file_of(tmp_path, "weights*")), trainer.get_policy().get_weights())
    assert saved == saved.checkpoint.path == str(tmp_path)
    trainer.train()
    trainer.restore(saved.checkpoint)
    assert trainer.iteration == 1
    assert_same(load_policy(saved.checkpoint).get_weights(), trainer.get_policy().get_weights())


def test_load_policy_needs_no_ray_unpickles_nothing_and_normalises(trainer, tmp_path):
    obs = [[0.1, 1, 0.05, -1]]
    printed = run_python(
        f"""
        import sys
        sys.modules["ray"] = None
        import rollflow, torch

        def forbid(event, arguments):
            assert event != "pickle.find_class"

        sys.addaudithook(forbid)
        print(rollflow.load_policy(sys.argv[1]).compute_actions({obs})[2]["vf_preds"].tolist())
        """,
        trainer.save(tmp_path),
    )
    policy = trainer.get_policy()
    raw = policy.model.network(policy.model.arrays(), np.float32(obs))[1]
    assert json.loads(printed) == policy.compute_values(obs).tolist() != raw.tolist()


def test_load_policy_finds_a_model_by_path_and_a_scripts_policy_by_its_base(tmp_path):
    source = """
        import sys
        from rollflow.algorithms import PPOTrainer
        from rollflow.policies import PPOPolicy

        class Mixin:
            def compute_actions(self, *arguments):
                return super().compute_actions(*arguments)

        class Stubborn(Mixin, PPOPolicy):
            pass

        config = {"model": {"custom_model": "tests.policies.test_models:Small"}}
        OtherLoss = PPOPolicy.with_updates(loss_fn=lambda *arguments: 0)
        for name, policy in [("loss", OtherLoss), ("acts", Stubborn)]:
            with PPOTrainer.with_updates(default_policy=policy)(config, "CartPole-v1") as trainer:
                trainer.save(f"{sys.argv[1]}/{name}")
    """
    run_python(source, tmp_path)
    found = load_policy(tmp_path / "loss")
    assert type(found.model) is Small
    with pytest.raises(
        CheckpointError, match="__main__:Stubborn, cannot be imported.*policy_class"
    ):
        load_policy(tmp_path / "acts")
    assert load_policy(tmp_path / "acts", policy_class=type(found)).model.obs_flat_size == 4


@pytest.mark.parametrize(
    "space",
    [*SPACES, pixels(8, 8, 3), spaces.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf]))],
    ids=str,
)
def test_a_space_survives_being_described(space):
    described = json.loads(json.dumps(descriptions.describe_space(space), allow_nan=False))
    assert descriptions.space_from(described) == space


def test_state_survives_being_encoded_and_only_foreign_objects_are_pickled():
    worker, batch = (
        object(),
        SampleBatch(obs=[1, 2], segment_end=[False, True], final_obs=np.array([3])),
    )
    plain = [{1: (2, {3}), "$": b"x"}, deque([np.float32(0.5)], 3), float("-inf"), 2**100, worker]
    files = {}
    encoding.Encoder("state", files.__setitem__, [worker]).save(
        [plain, batch.as_multi_agent(), Counter("aab")]
    )
    decoder, text = (
        encoding.Decoder("state", files.get, Trust(), [worker]),
        files["state.json"].decode(),
    )
    decoded, many, counter = decoder.decode(json.loads(text, parse_constant=pytest.fail))
    assert (repr(decoded), counter, text.count("pickle")) == (repr(plain), Counter("aab"), 1)
    assert many["default_policy"]["new_obs"].tolist() == [2, 3]


def test_format_version_1_opens_whole(caplog):
    """Never regenerate this fixture: it stands for the checkpoints that users have."""
    folder = ROOT / "tests/fixtures/checkpoint-v1"
    expected = json.loads((folder / "expected.json").read_text())
    values = load_policy(folder).compute_values(expected["obs"])
    assert values == pytest.approx(expected["values"], rel=1e-5)
    with PPOTrainer(expected["config"]) as trainer:
        trainer.restore(folder)
        result = trainer.train()
    statistics = result["info"]["learner"]["default_policy"]["learner_stats"]
    for key, value in expected["next_result"].items():
        assert {**result, **statistics}[key] == pytest.approx(value, rel=1e-3), key
    assert [record.message for record in caplog.records if record.name == "rollflow"] == []


class Habitual(PPOPolicy):
    """Acts on a habit of its own, once a scheduled scalar has fallen to 0."""

    habit = None

    def compute_actions(self, obs, *arguments):
        actions, *rest = super().compute_actions(obs, *arguments)
        if self.habit is not None and not self.hyper.value("entropy_coeff"):
            actions[:] = self.habit
        return actions, *rest

    def get_state(self):
        return {**super().get_state(), "habit": self.habit}

    def set_state(self, state):
        super().set_state(state)
        self.habit = state["habit"]


def test_loading_and_evaluating_keep_a_policys_schedule_and_own_state(tmp_path, caplog):
    config = CONFIG | {"entropy_coeff_schedule": [[0, 1], [64, 0]], "env": MatchingEnv}
    config |= {"observation_filter": "NoFilter", "env_config": {"space": spaces.Discrete(2)}}
    with PPOTrainer.with_updates(default_policy=Habitual)(config) as trainer:
        trainer.train()
        trainer.get_policy().habit = 7
        with pytest.raises(ValueError, match="action 7 is outside"):
            trainer.evaluate()
        assert load_policy(trainer.save(tmp_path)).compute_single_action(0)[0] == 7
        trainer.get_policy().habit = Counter("a")
        assert load_policy(trainer.save(tmp_path)).habit == Counter("a")
        trainer.get_policy().habit = (x for x in "a")
        assert load_policy(trainer.save(tmp_path)).habit is None
    assert "starts without its saved 'habit'" in caplog.text


def test_rollflows_classes_are_saved_under_their_public_names(trainer, tmp_path):
    trainer.save(tmp_path)
    saved = json.loads(file_of(tmp_path, "policy-0.*.json").read_text())
    assert saved["class"] == saved["acts_like"] == "rollflow.policies:PPOPolicy"
    classes = [Categorical, MatchingEnv, PolicySpec(), SampleBatch]
    data = pickling.dumps(classes)
    assert Pickled(data, Trust()).load() == classes
    assert b"rollflow.policies:Categorical" in data and b"rollflow.envs:MatchingEnv" in data
