"""The checkpoints that Rollflow 0.1.0 wrote open whole, act as they did, and go on training."""

import json

import pytest

from rollflow import load_policy
from tests.fixtures import measures
from tests.fixtures.kinds import KINDS
from tests.helpers import ROOT

FOLDER = ROOT / "tests/fixtures/format-1"
OF_SAMPLING = ("episode", "policy_reward_mean", "timesteps", "agent_timesteps")


def expected_of(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def assert_has(actual, expected, rel=1e-3, abs=1e-4):
    """A later version may report more than the release did."""
    assert {key: actual.get(key) for key in expected} == pytest.approx(expected, rel=rel, abs=abs)


def notices(caplog):
    said = [record.message for record in caplog.records if record.name == "rollflow"]
    # How many threads TensorFlow has depends on the tests that ran before.
    return [message for message in said if "TensorFlow has already started" not in message]


def test_every_checkpoint_has_a_kind():
    assert {path.name for path in FOLDER.iterdir()} == KINDS.keys()


@pytest.mark.parametrize("name", KINDS)
def test_a_loaded_policy_acts_as_it_did(name, caplog):
    expected = expected_of(name)
    for policy_id, outputs in expected["acting"].items():
        policy = load_policy(FOLDER / name, policy_id, trust=["tests.fixtures"])
        assert_has(measures.of_acting(policy, expected["observations"]), outputs, 1e-4, 1e-5)
    assert notices(caplog) == []


@pytest.mark.parametrize("name", KINDS)
def test_a_run_opens_whole_and_goes_on(name, caplog, request):
    kind, expected = KINDS[name], expected_of(name)
    if kind.trainer_class.resolve_config(kind.config)["num_workers"]:
        request.getfixturevalue("ray_cluster")
    with kind.trainer_class(kind.config) as trainer:
        trainer.restore(FOLDER / name)
        assert_has(measures.of_trainer(trainer), expected["restored"], 1e-6, 1e-9)
        assert notices(caplog) == []
        before = measures.of_weights(trainer)
        result = measures.of_result(trainer.train())
        after = measures.of_weights(trainer)

    restored = expected["restored"]
    assert result["training_iteration"] == restored["iteration"] + 1
    assert result["timesteps_total"] >= restored["counters/num_steps_sampled"]
    assert result["info/num_steps_trained"] > restored["counters/num_steps_trained"]
    assert after != before
    if kind.repeats == "sampling":
        sampled = {k: v for k, v in expected["next_result"].items() if k.startswith(OF_SAMPLING)}
        if name == "many-agents-normalized":  # An agent's last row now waits for late rewards.
            sampled["agent_timesteps_total"] -= kind.config["num_envs_per_worker"]
        assert_has(result, sampled)
    elif kind.repeats == "everything":
        known = expected["next_result"]
        norm = "info/learner/default_policy/learner_stats/{}grad_gnorm".format
        if any(key.endswith("_grad_gnorm") for key in known):  # It was that of the other weights.
            rest = known.pop(norm(""))
            known |= {norm("ungrouped_"): rest} if rest else {}
        assert_has(result, known)
        assert_has(after, expected["next_weights"])
