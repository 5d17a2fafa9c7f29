"""A framework that has renamed a private name costs speed or is refused, and says so once."""

import sys

import numpy as np
import pytest
import torch

from rollflow import ConfigError
from rollflow.backends.torch import compat
from rollflow.backends.torch.peers import Peers
from rollflow.policies import DQNPolicy, PPOPolicy
from tests import stateful_models
from tests.helpers import assert_same, make_worker
from tests.policies.test_recording import is_replayed, model_with
from tests.policies.test_towers import Shared

PROBES = compat.has_tables, compat.has_hook_tables, compat.dispatch_mode, compat.has_foreach


@pytest.fixture
def hide(monkeypatch):
    """Calls a method of `monkeypatch`, and has every probe run anew."""

    def forget():
        for probe in PROBES:
            probe.cache_clear()

    def change(how, *arguments):
        getattr(monkeypatch, how)(*arguments)
        forget()

    yield change
    forget()


def only_notice(caplog):
    [notice] = [record.message for record in caplog.records if record.name == "rollflow"]
    return notice


def trained(**config):
    worker, policy = make_worker(**config | {"compile": False}), make_worker(**config).get_policy()
    for _ in range(3):
        policy.learn_on_batch(worker.sample())
        if isinstance(policy, DQNPolicy):
            policy.update_target()
    return policy.get_weights()


@pytest.mark.parametrize(
    "name",
    [
        "torch._inductor.compile",
        "torch._inductor.cpp_builder.get_cpp_compiler",
        "torch.fx.experimental.proxy_tensor.make_fx",
    ],
)
def test_without_the_compiler_updates_are_eager(name, hide, caplog):
    towers = {"num_gpus": 2, "_fake_gpus": True}  # One tower's steps would not use Inductor.
    expected = trained(compile=False, **towers)
    hide("delattr", name)
    assert_same(trained(compile=True, **towers), expected)
    assert "runs eagerly" in only_notice(caplog)


def test_without_the_dispatch_mode_small_updates_are_eager(hide, caplog):
    expected = trained(compile=False)
    hide("setitem", sys.modules, "torch.utils._python_dispatch", None)
    assert_same(trained(compile=True), expected)
    assert "runs eagerly" in caplog.text


def test_without_the_dispatch_mode_a_model_acts_in_pytorch(hide, caplog):
    hide("setitem", sys.modules, "torch.utils._python_dispatch", None)
    for _ in range(2):
        assert not is_replayed(make_worker(model=model_with(torch.nn.Tanh())))
    assert "act in PyTorch" in only_notice(caplog)


def test_without_the_hook_tables_a_model_acts_and_learns_eagerly(hide, caplog):
    hide("setattr", compat, "FORWARD_HOOKS", ("_renamed",))
    hide("setattr", compat, "_GRADIENT_HOOKS", "_renamed")
    worker = make_worker(model=model_with(torch.nn.Tanh()), compile=True)
    assert not is_replayed(worker)
    worker.learn_on_batch(worker.sample())
    assert worker.get_policy().learner.compilations == 0
    assert "eagerly" in only_notice(caplog)


@pytest.mark.parametrize("tau", [1, 0.3])
def test_without_foreach_a_target_network_moves_alike(tau, hide, caplog):
    expected = trained(policy=DQNPolicy, tau=tau)
    hide("delattr", torch, "_foreach_lerp_")
    assert_same(trained(policy=DQNPolicy, tau=tau), expected)
    assert "one weight at a time" in only_notice(caplog)


@pytest.mark.parametrize("towers", [0, 2])
@pytest.mark.parametrize("policy", [PPOPolicy, DQNPolicy])
@pytest.mark.parametrize(
    "model", [None, Shared, stateful_models.RunningStatistics, stateful_models.Buffers]
)
def test_without_the_module_tables_training_is_the_same(model, policy, towers, hide, caplog):
    config = {"model": {"custom_model": model}, "num_gpus": towers, "_fake_gpus": True}
    expected = trained(policy=policy, **config)
    hide("setattr", compat, "TABLES", dict.fromkeys(compat.TABLES, "_renamed"))
    hide("setattr", compat, "_UNSAVED_BUFFERS", "_renamed")
    assert_same(trained(policy=policy, **config), expected)
    assert "public accessors" in only_notice(caplog)


def test_without_gloos_options_ddppo_is_refused(hide):
    hide("delattr", torch.distributed.ProcessGroupGloo, "_Options")
    with pytest.raises(ConfigError, match="DD-PPO cannot"):
        Peers(0, 1, None, {}.__setitem__, {}.__getitem__, torch.device("cpu"), 1)


def test_keras_without_a_private_name_is_refused(monkeypatch):
    from rollflow.backends.tf2.compat import check_keras

    check_keras.cache_clear()
    monkeypatch.delattr("keras.src.layers.Layer._clear_losses")
    with pytest.raises(ConfigError, match="_clear_losses.*tested with Keras"):
        make_worker(framework="tf2")


def test_tensorflow_without_its_context_still_saves_and_restores(monkeypatch, caplog):
    backend = make_worker(framework="tf2").get_policy().backend
    caplog.clear()
    monkeypatch.delattr(sys.modules["tensorflow.python.eager.context"], "global_seed")
    backend.set_random_state(state := backend.get_random_state())
    np.testing.assert_equal(backend.get_random_state(), state)
    assert "miss the state of tf.random" in only_notice(caplog)


def test_tensorflow_without_its_unchecked_call_trains_alike(monkeypatch, caplog):
    expected = trained(framework="tf2", compile=True)
    caplog.clear()
    module = sys.modules["tensorflow.python.eager.polymorphic_function.concrete_function"]
    monkeypatch.delattr(module.ConcreteFunction, "inference_fn")
    assert_same(trained(framework="tf2", compile=True), expected)
    assert "small updates are slower" in only_notice(caplog)
