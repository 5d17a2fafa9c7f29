"""A user's loss gives the same updates compiled as eager, or runs eagerly and says why."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import distributions, nn
from torch.nn import functional as F

from rollflow import SampleBatch
from rollflow.backends.torch.native import kernels
from rollflow.policies import A2CPolicy, pure
from rollflow.policies.torch import TorchModel
from tests.helpers import assert_same


class Parts(TorchModel):
    def __init__(self, *arguments, shares_memory=False):
        super().__init__(*arguments)
        self.first, self.head, self.value = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
        self.norm, self.layer_norm = nn.BatchNorm1d(8), nn.LayerNorm(8)
        self.lstm, self.gru, self.embedding = nn.LSTM(8, 8), nn.GRU(8, 8), nn.Embedding(2, 8)
        self.register_buffer("gapped", torch.randn(8, 8)[:, :4])
        self.register_buffer("total", torch.zeros(2, 8))
        self.register_buffer("row", self.total[0] if shares_memory else torch.ones(8))

    def forward(self, batch):
        self.hidden = self.first(batch["obs"])
        return self.head(self.hidden), []

    def value_function(self):
        return self.value(self.hidden)[:, 0]


def policy_with(term, compile, **model_config):
    class Own(A2CPolicy):
        @pure
        def loss(self, model, dist_class, batch):
            outputs = model(batch)[0]
            own = term(self, model, model.hidden, batch)
            return outputs.square().mean() + (own - 0.3).square().mean()

    model = {"custom_model": Parts, "custom_model_config": model_config}
    config = {"compile": compile, "seed": 0, "lr": 0.01, "model": model}
    policy = Own(Box(-9, 9, (4,)), Discrete(2), config)
    policy.target = policy.copy_of_model()
    return policy


def train(policy, steps=range(5), between=None):
    """Returns each step's loss and gradient norm."""
    figures = []
    for step in steps:
        rng = np.random.default_rng(step)
        obs = (1 + step) * rng.normal(size=(16, 4)).astype(np.float32)
        torch.manual_seed(step)
        policy.hyper["entropy_coeff"] = step
        info = policy.learn_on_batch(SampleBatch(obs=obs, actions=rng.integers(2, size=16)))
        figures.append([info["learner_stats"][name] for name in ("total_loss", "grad_gnorm")])
        if between:
            between(policy)
    return figures


def assert_alike(term, between=None, **model_config):
    eager, compiled = (policy_with(term, compile, **model_config) for compile in (False, True))
    expected = train(eager, between=between)
    np.testing.assert_allclose(train(compiled, between=between), expected, rtol=1e-3)
    return compiled


def gradient_penalty(policy, model, hidden, batch):
    [slope] = torch.autograd.grad(hidden.tanh().square().sum(), hidden, create_graph=True)
    return slope.norm(dim=1)


def of_target(policy, model, hidden, batch):
    return policy.target(batch)[0].detach() - model.head(hidden)


TERMS = {
    "batch norm in training": lambda _, m, h, b: m.train().norm(h),
    "layers": lambda _, m, h, b: F.gelu(m.layer_norm(h)) + m.embedding(b["actions"]),
    "random slopes": lambda _, m, h, b: F.rrelu(h, training=True),
    "lstm": lambda _, m, h, b: m.lstm(h.view(4, 4, 8))[0],
    "gru": lambda _, m, h, b: m.gru(h.view(4, 4, 8))[0],
    "buffer with gaps": lambda _, m, h, b: h @ m.gapped,
    "normal": lambda _, m, h, b: distributions.Normal(h, h.exp()).log_prob(b["obs"][:, :1]) / 100,
    "categorical": lambda _, m, h, b: distributions.Categorical(logits=h).log_prob(b["actions"]),
    "gradient penalty": gradient_penalty,
}


@pytest.mark.parametrize("name", TERMS)
def test_it_stays_compiled_and_agrees(name, caplog):
    assert assert_alike(TERMS[name]).learner.compilations == 1
    assert "eagerly" not in caplog.text


def test_a_tensor_made_of_tensors_is_not_frozen_and_its_line_is_named(caplog):
    assert_alike(lambda p, m, h, b: h * torch.tensor([p.hyper["entropy_coeff"]]))
    assert "a tensor's values, through tensor" in caplog.text and __file__ in caplog.text


def test_buffers_that_share_memory_still_do(caplog):
    def term(policy, model, hidden, batch):
        model.total.add_(1)
        return hidden * model.row.clone()

    assert_alike(term, shares_memory=True)
    assert "share memory" in caplog.text


def copy_to_target(policy):
    for weight in policy.target.parameters():
        weight.data.copy_(weight.data + 0.1)


def assign_to_target(policy):
    for weight in policy.target.parameters():
        weight.data = weight.data + 0.1


@pytest.mark.parametrize("move", [copy_to_target, assign_to_target])
def test_a_target_network_moves_however_it_is_written(move, caplog):
    assert_alike(of_target, move)
    assert ("`data` is assigned" in caplog.text) == (move is assign_to_target)


def test_a_learner_that_went_back_to_eager_resumes_there():
    first, resumed = (policy_with(of_target, True) for _ in range(2))
    train(first, range(3), assign_to_target)
    resumed.set_state(first.get_state())
    resumed.target.load_state_dict(first.target.state_dict())
    for policy in (first, resumed):
        train(policy, range(3, 6), assign_to_target)
    assert_same(resumed.get_weights(), first.get_weights())
    assert (first.learner.compilations, resumed.learner.compilations) == (1, 0)


def test_a_step_that_disagrees_with_pytorch_is_not_used(monkeypatch, caplog):
    monkeypatch.setitem(kernels._OF_SINGLES, "exp", "{self}")
    assert_alike(lambda _, m, h, b: h.exp())
    assert "does not give what PyTorch gives" in caplog.text
