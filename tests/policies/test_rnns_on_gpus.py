"""A user's `nn.LSTM` or `nn.GRU` under what cuDNN does, imitated on the CPU."""

import pytest
import torch
from torch import nn

from rollflow.policies import PPOPolicy
from tests.helpers import flat, make_worker, relative_error
from tests.policies.pretend_gpus import pretend_gpus
from tests.policies.test_learner import WithTorchAdam
from tests.stateful_models import with_an_rnn


@torch.no_grad()
def move_to_one_buffer(rnn):
    """As `torch._cudnn_rnn_flatten_weight` does."""
    weights = [getattr(rnn, name) for name, _ in rnn.named_parameters()]
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight))


def learned(model, **config):
    worker = make_worker(model=model, length=16, **config)
    policy = worker.get_policy()
    start = flat(policy.get_weights(), "rnn")
    for _ in range(3):
        policy.load_batch_into_buffer(worker.sample())
        policy.learn_epochs(2, 16)
    return flat(policy.get_weights(), "rnn") - start


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize(
    ("policy", "towers", "compile"),
    [(PPOPolicy, 1, False), (PPOPolicy, 2, False), (WithTorchAdam, 2, False), (PPOPolicy, 1, True)],
)
def test_it_learns_the_same_when_its_weights_are_moved(
    kind, flattens, policy, towers, compile, monkeypatch
):
    config = {"policy": policy, "num_gpus": towers, "_fake_gpus": True}
    expected = learned(with_an_rnn(kind, flattens), **config, compile=False)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", move_to_one_buffer)
    moved = learned(with_an_rnn(kind, flattens), **config, compile=compile)
    assert abs(expected).mean() > 1e-3
    assert relative_error(moved, expected) < 1e-3


def test_on_a_gpu_it_is_in_training_mode_for_its_gradient_but_drops_nothing(monkeypatch):
    class Strict(nn.GRU):
        def forward(self, *arguments):
            assert self.training or not torch.is_grad_enabled(), "cuDNN has no backward pass here"
            return super().forward(*arguments)

    expected = learned(with_an_rnn(nn.GRU, num_layers=2, dropout=0.5), compile=False)
    with pretend_gpus(monkeypatch, 1):
        on_gpu = learned(with_an_rnn(Strict, num_layers=2, dropout=0.5), compile=False, num_gpus=1)
    assert relative_error(on_gpu, expected) < 1e-3
