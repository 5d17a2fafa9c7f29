"""A user's PyTorch model chooses actions in NumPy, unless that could give anything else."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rollflow import Callbacks
from rollflow.policies import PPOPolicy
from rollflow.policies.torch import TorchModel
from tests.helpers import make_worker

calls, outside = [], {"bias": 0.0}


def model_with(middle):
    class Model(TorchModel):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.first, self.head = nn.Linear(self.obs_flat_size, 8), nn.Linear(8, self.num_outputs)
            self.part = copy.deepcopy(middle) if isinstance(middle, nn.Module) else None
            self.register_buffer("shift", torch.rand(8))
            self.steps = 0

        def forward(self, batch):
            calls.append(len(x := self.first(batch["obs_flat"])))
            self.hidden = middle(self, x) if self.part is None else self.part(x)
            return self.head(self.hidden), []

        def value_function(self):
            return self.hidden.sum(1)

    return {"custom_model": Model}


def is_replayed(worker):
    """Also checks a fragment against the model."""
    calls.clear()
    batch = worker.sample()
    runs = len(calls)
    outputs, values = worker.get_policy().compute_outputs(batch)
    np.testing.assert_allclose(batch["action_dist_inputs"], outputs, 1e-4, 1e-5)
    np.testing.assert_allclose(batch["vf_preds"], values, 1e-4, 1e-5)
    return runs < 8


@pytest.mark.parametrize(
    "middle",
    [
        *(nn.Tanh(), nn.ReLU(), nn.ReLU(inplace=True), nn.ELU(3), nn.SiLU(), nn.Sigmoid()),
        *(nn.LeakyReLU(0.3), nn.Softplus(2), nn.LayerNorm(8), nn.Dropout()),
        lambda m, x: torch.cat(x.chunk(2, -1)[::-1], 1) - m.shift.expand(len(x), -1) / 3,
        lambda m, x: (-x).exp().clamp(max=1.1) * x[:, 2].unsqueeze(1) + x[:, 1:2].clone().detach(),
        lambda m, x: x.view(-1, 2, 4).transpose(1, 2).permute(0, 2, 1).reshape(-1, 8, 1).squeeze(2),
    ],
)
def test_it_gives_the_models_outputs_with_the_weights_of_now(middle):
    worker = make_worker(model=model_with(middle), lr=0.1, observation_filter="MeanStdFilter")
    assert is_replayed(worker)
    worker.learn_on_batch(worker.sample())
    assert is_replayed(worker)


def test_masks_and_categories_are_replayed_too():
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1), action_mask=spaces.MultiBinary(2))
    policy = PPOPolicy(space, spaces.Discrete(2), {"model": model_with(nn.Tanh())})
    obs = {
        "a": np.arange(3),
        "b": np.ones((3, 1)),
        "action_mask": np.int8([[0, 1], [1, 0], [1, 1]]),
    }
    actor = policy.action_sampler(explore=True)
    actor.step(obs)
    calls.clear()
    actions, extras = actor.step(obs)
    assert (calls, actions[:2].tolist()) == ([], [1, 0])
    wanted = policy.compute_actions(obs)[2]["action_dist_inputs"]
    np.testing.assert_allclose(extras["action_dist_inputs"], wanted, 1e-5, 1e-6)


def test_a_replaced_layer_or_weight_is_followed():
    worker = make_worker(model=model_with(nn.Tanh()))
    assert is_replayed(worker)
    worker.get_policy().model.head = nn.Linear(8, 2)
    assert is_replayed(worker)
    worker.get_policy().model.first.weight.data = torch.rand(8, 4)
    assert is_replayed(worker)
    worker.learn_on_batch(worker.sample())
    assert is_replayed(worker)


def counting(model, x):
    model.steps += 1
    return x


@pytest.mark.parametrize(
    ("middle", "config"),
    [
        (nn.GELU(), {}),
        (counting, {}),
        (lambda m, x: torch.add(x, x, alpha=2), {}),
        (lambda m, x: x if x.abs().sum() > 0 else -x, {}),
        (lambda m, x: torch.from_numpy(x.detach().numpy() * 2), {}),
        (nn.Tanh(), {"compile": False}),
        (nn.Tanh(), {"callbacks": Callbacks}),
    ],
)
def test_anything_else_runs_at_every_step(middle, config):
    assert not is_replayed(make_worker(model=model_with(middle), **config))


def test_a_users_hook_is_called_at_every_step():
    worker = make_worker(model=model_with(nn.Tanh()))
    assert is_replayed(worker)
    worker.get_policy().model.head.register_forward_hook(lambda *_: None)
    assert not is_replayed(worker)


def test_a_value_from_outside_the_model_is_followed_from_fragment_to_fragment(monkeypatch):
    worker = make_worker(model=model_with(lambda m, x: x + outside["bias"]))
    assert is_replayed(worker)
    monkeypatch.setitem(outside, "bias", 1.0)
    assert is_replayed(worker)


def test_one_that_changes_within_a_fragment_has_that_fragment_discarded(caplog):
    worker = make_worker(model=model_with(lambda m, x: x + len(calls)))
    batch = worker.sample()
    assert len(np.unique(batch["vf_preds"].round())) >= 32  # The model was run at each step.
    assert "depend on more than its weights" in caplog.text
    calls.clear()
    worker.sample()
    assert len(calls) >= 32


def replacing_a_buffer(model, x):
    model.shift = model.shift + 1
    return x


@pytest.mark.parametrize("middle", [counting, replacing_a_buffer])
def test_trying_to_record_leaves_no_trace(middle):
    def after_sampling(**config):
        (worker := make_worker(model=model_with(middle), **config)).sample()
        return worker.get_policy().model.steps, worker.get_policy().model.shift.tolist()

    assert after_sampling() == after_sampling(compile=False)
