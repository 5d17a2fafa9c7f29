import functools

import numpy as np
import pytest
import torch
from torch import nn

from rollflow import NonFiniteError
from rollflow.learning import compile_schedule
from rollflow.policies import A2CPolicy, PPOPolicy, ppo_loss, pure
from tests.helpers import assert_same, flat, make_worker, relative_error, run_python
from tests.policies.test_models import Small, observing, pixels

pytestmark = pytest.mark.slow

SETTINGS = {"kl_coeff": 0.2, "entropy_coeff": 0.01, "vf_clip_param": 0.05}


def eager_and_compiled(**arguments):
    """Both have moved on from the weights that sampled the batch, so that every term is at work."""
    eager, compiled = (make_worker(compile=c, **SETTINGS, **arguments) for c in (False, True))
    batch = eager.sample()
    batch["vf_preds"][::2] = batch["value_targets"][::2]  # Or the value clip would stop every row.
    for _ in range(20):
        eager.learn_on_batch(batch)
    compiled.get_policy().set_state(eager.get_policy().get_state())
    return eager.get_policy(), compiled.get_policy(), batch


def gradient_of_step(policy, batch):
    """The clipped gradient that the fused step used, read from the change in Adam's mean."""
    state = policy.get_state()
    means = state["learner"]["optimizer"]["mean"]
    state["learner"]["optimizer"]["mean"] = {name: 0 * mean for name, mean in means.items()}
    policy.set_state(state)
    policy.learn_on_batch(batch)
    return policy.get_state()["learner"]["optimizer"]["mean"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"env": "Pendulum-v1"},
        {"policy": A2CPolicy},
        {
            "env": observing(pixels(8, 8, 3)),
            "model": {"vf_share_layers": False, "fcnet_hiddens": [8]},
        },
    ],
    ids=["discrete", "continuous", "a2c", "images"],
)
def test_the_compiled_step_has_the_eager_gradient(arguments):
    eager, compiled, batch = eager_and_compiled(**arguments)
    expected, actual = gradient_of_step(eager, batch), gradient_of_step(compiled, batch)
    assert (eager.learner.compilations, compiled.learner.compilations) == (0, 1)
    for network in ("policy", "value"):
        error = relative_error(flat(actual, network), flat(expected, network))
        print(f"{network}: relative error {error:.1e}")
        assert error < 1e-5


def test_compiled_gradients_alone_and_their_statistics():
    eager, compiled, batch = eager_and_compiled()
    (expected, known), (actual, info) = (p.compute_gradients(batch) for p in (eager, compiled))
    assert compiled.learner.compilations == 1
    assert relative_error(flat(actual), flat(expected)) < 1e-5
    assert info["learner_stats"] == pytest.approx(known["learner_stats"], rel=1e-4)


@pytest.mark.parametrize(("name", "value"), [("lr", 1e-2), ("clip_param", 0.01), ("kl_coeff", 50)])
def test_a_changed_setting_takes_effect_without_recompiling(name, value):
    eager, compiled, batch = eager_and_compiled()
    start = eager.get_state()

    def movement(policy, **changes):
        policy.set_state(start)
        for key, changed in changes.items():
            policy.hyper[key] = changed
        policy.learn_on_batch(batch)
        return flat(policy.get_weights(), "policy") - flat(start["weights"], "policy")

    unchanged, changed = movement(compiled), movement(compiled, **{name: value})
    assert relative_error(changed, unchanged) > 0.02
    assert relative_error(changed, movement(eager, **{name: value})) < 1e-3
    assert compiled.learner.compilations == 1


def test_a_varying_number_of_rows_needs_no_recompiling():
    _, compiled, batch = eager_and_compiled(length=64)
    for rows in (100, 128, 70, 64):
        compiled.load_batch_into_buffer(batch[:rows])
        compiled.learn_epochs(1, 64)
    assert compiled.learner.compilations == 1


def test_a_nan_leaves_the_compiled_learner_as_it_was():
    _, compiled, batch = eager_and_compiled()
    before = compiled.get_weights(), compiled.get_state()["learner"]["optimizer"]
    batch["obs"][3, 0] = np.nan
    with pytest.raises(NonFiniteError, match="'obs'"):
        compiled.learn_on_batch(batch)
    assert compiled.learner.compilations == 1
    assert_same((compiled.get_weights(), compiled.get_state()["learner"]["optimizer"]), before)


def test_auto_compiles_after_a_fixed_number_of_steps(monkeypatch):
    monkeypatch.setitem(compile_schedule.EAGER_STEPS, "native", 3)
    worker = make_worker(**SETTINGS)
    batch, counts = worker.sample(), []
    for _ in range(5):
        worker.learn_on_batch(batch)
        counts.append(worker.get_policy().learner.compilations)
    assert counts == [0, 0, 0, 1, 1]


class Normalised(Small):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.body.insert(0, nn.BatchNorm1d(self.obs_flat_size))
        self.unused = nn.Parameter(torch.ones(2))
        self.logits.bias.requires_grad = False


class Anchored(PPOPolicy):
    """Pulled towards a tensor that lives outside the model."""

    anchor = torch.zeros(())

    @pure
    def loss(self, model, dist_class, batch):
        loss, statistics = ppo_loss(self, model, dist_class, batch)
        errors = model.value_function() - self.anchor
        return loss + (errors**2).mean(), statistics | {"td_error": errors}


def test_a_users_model_and_loss_compile_with_buffers_and_outside_tensors():
    eager, compiled, batch = eager_and_compiled(policy=Anchored, model={"custom_model": Normalised})
    for anchor in (0, 500):
        Anchored.anchor.fill_(anchor)
        known, info = (policy.learn_on_batch(batch) for policy in (eager, compiled))
        np.testing.assert_allclose(info["td_error"], known["td_error"], rtol=1e-4, atol=1e-5)
    assert compiled.learner.compilations == 1
    assert relative_error(flat(compiled.get_weights()), flat(eager.get_weights())) < 1e-5
    assert compiled.get_weights()["body.0.num_batches_tracked"] == 22


class Unmarked(PPOPolicy):
    @functools.wraps(ppo_loss)
    def loss(self, *arguments):
        return ppo_loss(self, *arguments)


class Branching(PPOPolicy):
    @pure
    def loss(self, *arguments):
        loss, _ = ppo_loss(self, *arguments)
        return loss if loss > 0 else -loss


class ReadsTheNumber(PPOPolicy):
    @pure
    def loss(self, *arguments):
        return ppo_loss(self, *arguments)[0] * self.hyper.value("kl_coeff")


class KeepsAWeight(PPOPolicy):
    def make_model(self):
        model = super().make_model()
        self.kept = model.value.head.weight
        return model

    @pure
    def loss(self, *arguments):
        return ppo_loss(self, *arguments)[0] + (self.kept**2).sum()


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Unmarked, "not marked @pure"),
        (Branching, "compiling failed"),
        (ReadsTheNumber, "would be frozen"),
        (KeepsAWeight, "reference kept outside"),
    ],
)
def test_what_cannot_be_traced_runs_eagerly_and_says_so_once(policy, reason, caplog):
    eager, fallen_back, batch = eager_and_compiled(policy=policy)
    for _ in range(3):
        eager.learn_on_batch(batch)
        fallen_back.learn_on_batch(batch)
    assert_same(fallen_back.get_weights(), eager.get_weights())
    [notice] = [record.message for record in caplog.records if record.name == "rollflow"]
    assert "eagerly" in notice and reason in notice


def test_without_a_compiler_it_runs_eagerly_and_says_so_once():
    printed = run_python(
        """
        import sys
        from rollflow.algorithms import PPOTrainer

        sys.stderr = sys.stdout
        with PPOTrainer({"env": "CartPole-v1", "compile": True}) as trainer:
            print([trainer.train()["training_iteration"] for _ in range(2)])
        """,
        CC="/no/such/compiler",
    )
    assert printed.count("no C compiler") == 1
    assert printed.endswith("[1, 2]\n")


class Tempered(Small):
    temperature = 1.0

    def forward(self, batch):
        return super().forward(batch)[0] / self.temperature, []


def test_a_python_value_that_changes_on_a_model_is_not_left_frozen(caplog):
    eager, compiled, batch = eager_and_compiled(model={"custom_model": Tempered})
    for policy in (eager, compiled):
        policy.learn_on_batch(batch)
        policy.model.temperature = 0.1
    known, actual = (p.learn_on_batch(batch)["learner_stats"]["kl"] for p in (eager, compiled))
    assert actual == pytest.approx(known, rel=1e-3)
    assert compiled.learner.compilations == 1 and "temperature changes" in caplog.text
