import pytest
import torch

from rollflow.policies import PPOPolicy, SACPolicy, ppo_loss
from tests.helpers import FRAMEWORKS, assert_same, flat, make_worker, relative_error
from tests.policies.test_models import Small

FAKE_GPUS = {"num_gpus": 2, "_fake_gpus": True, "compile": False}


def gradients(**config):
    worker = make_worker(**config)
    return worker.get_policy().compute_gradients(worker.sample())[0]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model": {"custom_model": Small}},
        {"model": {"use_lstm": True}},
        {"model": {"use_attention": True}},
        {"env": "Pendulum-v1", "policy": SACPolicy},
    ],
)
def test_gradients_are_near_those_of_single_precision(config):
    exact, rough = (gradients(**config, **FAKE_GPUS, precision=p) for p in ("float32", "bfloat16"))
    assert 1e-5 < relative_error(flat(rough), flat(exact)) < 0.05


def test_the_default_networks_outputs_and_values_stay_single():
    class Checking(PPOPolicy):
        def loss(self, model, dist_class, batch):
            self.dtypes = {model(batch)[0].dtype, model.value_function().dtype}
            return ppo_loss(self, model, dist_class, batch)

    worker = make_worker(policy=Checking, precision="bfloat16", **FAKE_GPUS)
    worker.learn_on_batch(worker.sample())
    assert worker.get_policy().dtypes == {torch.float32}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_elsewhere_it_learns_in_single_precision_with_one_notice(framework, said):
    config = {"framework": framework, **(FAKE_GPUS if framework == "tf2" else {})}
    assert_same(gradients(precision="bfloat16", **config), gradients(**config))
    [notice] = said
    assert "uses float32" in notice
