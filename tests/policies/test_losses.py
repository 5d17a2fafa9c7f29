import numpy as np
import pytest
import torch

from rollflow.losses.actor_critic import clipped_surrogate
from rollflow.losses.values import clipped_squared_error, explained_variance, squared_error
from rollflow.policies import A2CPolicy
from tests.helpers import make_worker


def test_the_surrogate_clips_gains_but_not_losses():
    ratios, advantages = np.array([1.5, 1.5, 0.5, 0.5]), np.array([1, -1, 1, -1])
    assert clipped_surrogate(ratios, advantages, 0.2) == pytest.approx([-1.2, 1.5, -0.5, 0.8])


def test_the_value_clip_limits_movement_and_not_the_error():
    values = torch.tensor([0.0, 5.0, -5.0], requires_grad=True)
    errors = clipped_squared_error(values, torch.zeros(3), torch.full((3,), 100.0), 1.0)
    errors.sum().backward()
    assert errors.tolist() == [100**2, 99**2, 105**2]
    assert values.grad.tolist() == [-200, 0, -210]


def test_explained_variance_at_its_landmarks():
    targets = np.array([1.0, 2, 3])
    spanning = [explained_variance(v, targets) for v in (targets, 0 * targets, -9 * targets)]
    explained = [merge([parts], [1.0]) for merge, parts in spanning]
    assert explained == pytest.approx([1, 0, -1], abs=1e-6)


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"\[rows\]"):
        squared_error(np.zeros((3, 1)), np.zeros(3))


def statistics(worker, batch):
    return worker.get_policy().compute_gradients(batch)[1]["learner_stats"]


def test_ppos_loss_from_plain_arithmetic():
    worker = make_worker(kl_coeff=0.3, entropy_coeff=0.1, vf_loss_coeff=0.7, vf_clip_param=0.5)
    batch = worker.sample()
    probs = torch.softmax(torch.tensor(batch["action_dist_inputs"]), 1).numpy()
    values, old = batch["vf_preds"], np.array([0.8, 0.2])
    batch["action_dist_inputs"] = np.tile(np.log(old), (batch.count, 1))
    batch["action_logp"] = np.log(old)[batch["actions"]]
    batch["vf_preds"] = values - 2
    batch["advantages"] = advantages = np.linspace(-1, 2, batch.count)
    ratios = (probs / old)[np.arange(batch.count), batch["actions"]]
    surrogate = -np.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages).mean()
    errors = np.maximum(*((v - batch["value_targets"]) ** 2 for v in (values, values - 1.5))).mean()
    entropy, kl = -(probs * np.log(probs)).sum(1).mean(), (old * np.log(old / probs)).sum(1).mean()
    expected = {"policy_loss": surrogate, "vf_loss": errors, "entropy": entropy, "kl": kl}
    expected["total_loss"] = surrogate + 0.7 * errors - 0.1 * entropy + 0.3 * kl
    actual = statistics(worker, batch)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a2cs_loss_from_plain_arithmetic():
    worker = make_worker(policy=A2CPolicy, vf_loss_coeff=0.5, entropy_coeff=0)
    batch = worker.sample()
    expected = (
        -batch["action_logp"] * batch["advantages"] + 0.25 * batch["advantages"] ** 2
    ).mean()
    assert statistics(worker, batch)["total_loss"] == pytest.approx(expected, rel=1e-4)
